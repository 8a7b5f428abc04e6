"""JSON Lines, and JSON of any size."""

import json
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import chain, count, islice, starmap, takewhile
from pathlib import Path
from typing import Any

import ijson

from neurons.corpus.dialogue import as_turns
from neurons.corpus.fields import TEXT, USUAL_NAMES
from neurons.corpus.record import Record, as_rows, field_name, make_record
from neurons.corpus.text import MAX_LINE_CHARS, read_lines, read_text, too_long
from protocol.errors import InputError

MAX_NESTING = 64
WRAPPERS = ("data", "documents", "records", "rows", "items", "texts", "examples", "questions", "train")
VISIBLE = re.compile(r"[^\s\ufeff]")
LINE = re.compile(rb"\s*\n|.+\n?")  # or a run of blank lines
DECODER = json.JSONDecoder(strict=False)

Event = tuple[str, Any]


def read_json_lines(path: Path, encoding: str | None) -> Iterator[Record]:
    where = ""
    for number, line in read_lines(path, encoding):
        if start := VISIBLE.search(line):
            if start.group() == "[" and not where and not as_turns("", line):
                yield from read_json(path, encoding)  # one array, whatever the file's name says
                return
            where = f"{path}, line {number}"
            try:
                value = DECODER.decode(line[start.start() :])
            except (ValueError, RecursionError) as error:
                raise _broken(where, error) from None
            yield _record(value, where)


def read_json(path: Path, encoding: str | None, names: Collection[str] = ()) -> Iterator[Record]:
    """An array of records, one under a key such as "data", or records one after another."""
    parser = _Parser(path, encoding)
    texts = {*TEXT, *(set(names) - USUAL_NAMES)}  # an object with one of these is itself a record
    for number, event in enumerate(parser.events):
        if event[0] == "start_array":
            yield from starmap(_record, parser.items())
        elif event[0] == "start_map" and not number:
            yield from _unwrapped(parser, texts)
        else:
            yield _record(*parser.value(event))


def _unwrapped(parser: "_Parser", texts: set[str]) -> Iterator[Record]:
    """The records that the file's first object keeps under a usual key, or else that object."""
    fields: dict[str, Any] = {}
    where, wraps, has_text = parser.where, False, False
    while (key := next(parser.events)[1]) is not None:
        event = next(parser.events)
        if event[0] == "start_array" and key.lower() in WRAPPERS and not has_text:
            if wraps:
                raise InputError(f"{parser.where}: a second list of records, {key!r}. Keep one to a file.")
            items = parser.items()
            head = list(islice(items, 1))
            if head and isinstance(head[0][0], dict | str):
                wraps = True
                yield from starmap(_record, chain(head, items))
            fields[key] = [value for value, _ in chain(head, items)]
            continue
        fields[key] = parser.value(event)[0]
        has_text |= field_name(key) in texts and isinstance(fields[key], str)
        if wraps and has_text:
            raise InputError(
                f"{parser.where}: the text field {key!r} follows a list of records. If the object is one "
                "document, put it in an array."
            )
    if not wraps:
        rows = _as_table(fields)
        places = (f"{where}, row {at}" for at in count(1)) if rows else [where]
        yield from map(_record, rows or [fields], places)


def _as_table(fields: dict[str, Any]) -> list[Any] | None:
    """The rows of a table that is one object, as pandas writes it: split, by columns or by index."""
    values = list(fields.values())
    match fields:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if all(map(str.isdigit, values[0])) or not USUAL_NAMES.isdisjoint(map(field_name, fields)):
            return [{name: column[key] for name, column in fields.items()} for key in values[0]]
        return values
    if all(map(str.isdigit, fields)):  # a Series
        return values
    by_lists = as_rows(fields)
    return by_lists if by_lists is not fields and any(isinstance(each[0], str) for each in values) else None


class _Parser:
    """ijson, fed a line at a time so that a record's place is known."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._line, self._held = path, 1, 0  # `_held` is the size of the value being built
        self.events = self._events(read_text(path, encoding))

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def items(self) -> Iterator[tuple[Any, str]]:
        return map(self.value, takewhile(lambda event: event[0] != "end_array", self.events))

    def value(self, first: Event) -> tuple[Any, str]:
        """The value that begins with this event, and where it stands."""
        builder, where, depth, self._held = ijson.ObjectBuilder(), self.where, 0, 0
        for event, value in chain([first], self.events):
            builder.event(event, float(value) if isinstance(value, Decimal) else value)
            depth += event.startswith("start_") - event.startswith("end_")
            if depth > MAX_NESTING:
                raise _broken(where, RecursionError())
            if not depth:
                break
        return builder.value, where

    def _events(self, chunks: Iterator[str]) -> Iterator[Event]:
        found, begun = ijson.sendable_list(), False
        parser = ijson.basic_parse_coro(found, multiple_values=True)
        try:
            for chunk in chunks:
                for line in LINE.findall(chunk.encode()):
                    parser.send(line)
                    yield from found
                    found.clear()
                    self._line, self._held = self._line + line.count(b"\n"), self._held + len(line)
                if self._held > MAX_LINE_CHARS:
                    raise too_long(self.where)
                begun |= bool(VISIBLE.search(chunk))
            if begun:
                parser.close()
            yield from found
        except (ijson.JSONError, ValueError) as error:
            raise _broken(self.where, error) from None


def _record(value: Any, where: str) -> Record:
    if isinstance(value, str):
        return Record({"text": value}, where)
    if isinstance(value, list) and as_turns("", value):
        value = {"messages": value}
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
    said = str(getattr(error, "msg", error)).partition("\n")[0].removesuffix(" starting at").rstrip(".")
    problem = "it is cut short" if "premature EOF" in said else said[:1].lower() + said[1:80]
    advice = (
        "Write NaN as null, or save the file as JSON Lines" if "NaN" in str(error) else "Fix or remove it"
    )
    return InputError(f"{where}: this is not valid JSON ({problem}). {advice}.")
