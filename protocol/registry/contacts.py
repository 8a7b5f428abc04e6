"""The DHT peers that this machine has met, kept so that it can rejoin with the bootstrap peer gone."""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

from protocol.errors import InputError
from protocol.storage import write_atomic

FORMAT = 1
MAX_CONTACTS = 64
URL = re.compile(r"/(ip[46]|dns[46]?)/(?P<host>[^/]+)/tcp/[0-9]{1,5}/p2p/[1-9A-HJ-NP-Za-km-z]{46,64}")


def recall(path: str) -> list[str]:
    """Nothing if the file is missing or damaged: it only ever saves a trip to the bootstrap peer."""
    try:
        saved = json.loads(Path(path).read_bytes())
        if saved["format"] > FORMAT:
            raise InputError(f"{path} has format {saved['format']}. Upgrade logitnet to read it.")
        return [url for url in saved["peers"] if URL.fullmatch(url)][:MAX_CONTACTS]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def remember(path: str, fresh: Iterable[str], known: Iterable[str]) -> list[str]:
    """Save and return the contacts. Half the places are kept for old ones, so a crowd cannot oust all."""
    old = list(dict.fromkeys([*known, *recall(path)]))  # other neurons on this machine write here too
    new = [url for url in fresh if URL.fullmatch(url)][: MAX_CONTACTS // 2]
    contacts = list(dict.fromkeys([*new, *old]))[:MAX_CONTACTS]
    with contextlib.suppress(OSError):
        write_atomic(Path(path), json.dumps({"format": FORMAT, "peers": contacts}).encode())
    return contacts
