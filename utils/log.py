"""Logs go to stderr, as text or JSON Lines, and never carry a peer's control characters."""

import json
import sys
import threading
import traceback
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from loguru import logger

if TYPE_CHECKING:
    from loguru import Message

CONTROLS = {"Cc", "Cf", "Cs", "Co", "Zl", "Zp"}  # Unicode's categories
SPELLING_MARKS = "\u200c\u200d\u200e\u200f\u061c"  # joiners and direction marks, part of ordinary words


def printable(text: str) -> str:
    """The text with every character spelled out that a terminal would obey or hide, rather than show."""
    return "".join(ascii(char)[1:-1] if _is_control(char) else char for char in text)


def _is_control(char: str) -> bool:
    return unicodedata.category(char) in CONTROLS and char not in SPELLING_MARKS


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """As "a, b and c". Past `most`, the last place counts the rest."""
    shown = [*names[: most - 1], f"{len(names) - most + 1:,} more"] if len(names) > most else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{int(seconds // length)} {unit}"
    return f"{int(seconds)} s"


def configure(*, debug: bool = False, as_json: bool = False) -> None:
    logger.remove()
    logger.add(_write_json if as_json else _write_text, level="DEBUG" if debug else "INFO")
    threading.excepthook = _log_thread_failure


def _log_thread_failure(failure: threading.ExceptHookArgs) -> None:
    logger.opt(exception=failure.exc_value).error("The thread {} has died", threading.current_thread().name)


def _traceback(message: "Message") -> str:
    failure = message.record["exception"]
    return "".join(traceback.format_exception(failure.value)) if failure else ""


def _write_text(message: "Message") -> None:
    record = message.record
    lines = [f"{record['time']:%H:%M:%S} {record['level'].name:<7} {record['message']}"]
    lines += _traceback(message).splitlines()
    # sys.stderr is looked up each time, since a live table replaces it to keep logs above itself.
    sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))
    sys.stderr.flush()


def _write_json(message: "Message") -> None:
    record = message.record
    entry = {"time": record["time"].isoformat(), "level": record["level"].name, "message": record["message"]}
    if trace := _traceback(message):
        entry["exception"] = trace
    sys.stderr.write(json.dumps(record["extra"] | entry, default=str) + "\n")
    sys.stderr.flush()
