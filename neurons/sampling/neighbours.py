"""Other validators of this home that have drawn on the same text."""

import contextlib
import sqlite3
from collections.abc import Iterator, Set
from pathlib import Path

from neurons.sampling.place import PLAN
from neurons.sampling.sampler import STATE_FILE


def sharing_text(state_folder: Path, digests: Set[str]) -> list[str]:
    """The names of the folders beside this one whose validators have sent text from these files."""
    others = (path for path in state_folder.parent.glob(f"*/{STATE_FILE}") if path.parent != state_folder)
    return sorted(path.parent.name for path in others if not digests.isdisjoint(_digests(path)))


def _digests(path: Path) -> Iterator[str]:
    """None, if the file cannot be read: mending it is its own validator's job."""
    with (
        contextlib.suppress(sqlite3.Error, ValueError),
        contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database,
    ):
        for (plan,) in database.execute("SELECT json FROM state WHERE name LIKE '%plan'").fetchall():
            yield from PLAN.validate_json(plan).digests
