"""JSON Lines, and JSON of any size."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from neurons.corpus.fields import TEXT, USUAL_NAMES
from neurons.corpus.files import MAX_LINE_CHARS, read_lines, read_text, too_long
from neurons.corpus.record import Record, field_name, make_record
from protocol.errors import InputError

MAX_NESTING = 64
WRAPPERS = ("data", "documents", "records", "rows", "items", "texts", "examples", "questions", "train")
MAX_WRAPPER_TRIES = 20
VISIBLE = re.compile(r"[^\s\ufeff]")
DECODER = json.JSONDecoder(strict=False)


def read_json_lines(path: Path, encoding: str | None) -> Iterator[Record]:
    where = ""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if start := VISIBLE.search(line):
            if start.group() == "[" and not where:  # one array, whatever the file's name says
                yield from read_json(path, encoding)
                return
            where = f"{path}, line {number}"
            try:
                value = DECODER.decode(line[start.start() :])
            except (ValueError, RecursionError) as error:
                raise _broken(where, error) from None
            yield _record(value, where)


def read_json(path: Path, encoding: str | None, names: Collection[str] = ()) -> Iterator[Record]:
    """An array of records, one under a key such as "data", or records one after another."""
    scanner = _Scanner(path, encoding)
    texts = {*TEXT, *(set(names) - USUAL_NAMES)}  # an object with one of these is itself a record
    while first := scanner.peek():
        if first == "[" or scanner.enter_wrapper(texts):
            yield from _array(scanner)
            if first != "[":
                scanner.leave_wrapper(texts)
        else:
            where = scanner.where
            yield _record(scanner.value(), where)


def _array(scanner: "_Scanner") -> Iterator[Record]:
    scanner.expect("[")
    while scanner.peek() != "]":
        where = scanner.where
        yield _record(scanner.value(), where)
        if scanner.peek() != "]":
            scanner.expect(",")
    scanner.expect("]")


class _Scanner:
    """Steps through JSON text a value at a time, holding little more than that value."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._chunks = path, read_text(path, encoding)
        self._text, self._at, self._line = "", 0, 1
        self._values = 0

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Move to the next visible character and return it; nothing at the end."""
        while not (found := VISIBLE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read():
                return ""
        self._move(found.start())
        return found.group()

    def expect(self, char: str) -> None:
        if (found := self.peek()) != char:
            problem = f"expecting {char!r}" if found else "it is cut short"
            raise InputError(f"{self.where}: this is not valid JSON ({problem}). Fix or remove it.")
        self._move(self._at + 1)

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # Only a fault in the last token can be mended by more text.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut and self._read()):
                    self._move(error.pos)
                    raise _broken(self.where, error) from None
            except (ValueError, RecursionError) as error:
                raise _broken(self.where, error) from None
            else:
                if end < len(self._text) or not self._read():  # a number may go on
                    self._move(end)
                    self._values += 1
                    return value

    def enter_wrapper(self, texts: set[str]) -> bool:
        """If the file opens with an object that keeps its records under a usual key, move to their array."""
        if self._values or self.peek() != "{":
            return False
        keys = "|".join(WRAPPERS)
        openings = re.finditer(rf'"(?:{keys})"\s*:\s*(?=\[\s*[{{"])', self._text, re.IGNORECASE)
        for found in islice(openings, MAX_WRAPPER_TRIES):
            try:
                before = DECODER.decode(self._text[self._at : found.end()] + "0}")
            except json.JSONDecodeError as error:
                if error.msg == "Extra data":
                    break
                continue  # the key belongs to an inner object
            except (ValueError, RecursionError):
                break
            if any(field_name(key) in texts and isinstance(value, str) for key, value in before.items()):
                break
            self._move(found.end())
            return True
        return False

    def leave_wrapper(self, texts: set[str]) -> None:
        while self.peek() == ",":
            self.expect(",")
            key = str(self.value())
            self.expect(":")
            if self.peek() == "[" and key.lower() in WRAPPERS:
                raise InputError(f"{self.where}: a second list of records, {key!r}. Keep one to a file.")
            if isinstance(self.value(), str) and field_name(key) in texts:
                raise InputError(
                    f"{self.where}: the text field {key!r} follows a list of records. If the object is one "
                    "document, put it in an array."
                )
        self.expect("}")

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        if len(self._text) - self._at > MAX_LINE_CHARS:
            raise too_long(self.where)
        if (more := next(filter(None, self._chunks), None)) is not None:
            self._text, self._at = self._text[self._at :] + more, 0
        return more is not None


def _record(value: Any, where: str) -> Record:
    if isinstance(value, str):
        return Record({"text": value}, where)
    if not isinstance(value, dict):
        raise InputError(f'{where}: a record must be an object such as {{"text": "…"}}, or a string.')
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return make_record(value, where)
    raise _broken(where, RecursionError())


def _broken(where: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{where}: the record is nested over the cap of {MAX_NESTING} levels.")
    problem = (
        error.msg.removesuffix(" starting at") if isinstance(error, json.JSONDecodeError) else "a huge number"
    )
    return InputError(
        f"{where}: this is not valid JSON ({problem[0].lower()}{problem[1:]}). Fix or remove it."
    )
