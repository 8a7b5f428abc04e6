"""Logs go to stderr, as text or JSON Lines, and never carry a peer's control characters."""

import json
import sys
import traceback
from typing import TYPE_CHECKING

from loguru import logger

if TYPE_CHECKING:
    from loguru import Message


def printable(text: str) -> str:
    """Spell out every character that a terminal would obey rather than show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{int(seconds // length)} {unit}"
    return f"{int(seconds)} s"


def configure(*, debug: bool = False, as_json: bool = False) -> None:
    logger.remove()
    logger.add(_write_json if as_json else _write_text, level="DEBUG" if debug else "INFO")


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
