"""CSV and TSV."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from pathlib import Path

from neurons.corpus.files import read_lines, too_long
from neurons.corpus.formats.cells import ONE_COLUMN, BadRow, TableRow, read_rows
from neurons.corpus.formats.header import Layout, find_layout, numbers_columns
from neurons.corpus.record import Record, repeated
from protocol.errors import InputError

SAMPLE_LINES = 200
SAMPLE_CHARS = 1 << 20
QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
NEEDLESSLY_QUOTED = re.compile(r'"[^",;]+"')


@dataclass
class _Marks:
    """What the quotation marks in a file's cells are like."""

    first_line: int = 0  # where one first begins a cell
    doubled: bool = False  # inside a quoted cell
    unlike_a_writer: bool = False  # a program that quotes would not have left them so


def read_delimited(
    path: Path, encoding: str | None, asked: Collection[str], quotes: bool | None
) -> Iterator[Record]:
    if not (layout := read_layout(path, encoding, asked, quotes)):
        return
    if not layout.header and not numbers_columns(asked):
        raise InputError(
            f"{path} has no header, since line {layout.top.first_line} reads like data. If it is data, "
            f"choose a column by its place, as in --dataset.field column_{layout.top.width}. "
            "If it is the header, give its column's name."
        )

    def rows(quoted: bool) -> Iterator[TableRow]:
        lines = dropwhile(lambda line: line[0] < layout.first_data_line, read_lines(path, encoding))
        return read_rows(lines, replace(layout.dialect, quoted=quoted))

    try:
        yield from _records(path, layout, rows(_is_quoted(path, layout, rows) if quotes is None else quotes))
    except BadRow as bad:
        if bad.is_too_long:
            raise too_long(f"{path}, line {bad.line}") from None
        raise InputError(
            f'{path}, line {bad.line}: a quoted cell is not closed properly. Write a " inside one as "", '
            "or give --dataset.quotes false if quotation marks are only text."
        ) from None


def read_layout(
    path: Path, encoding: str | None, asked: Collection[str], quotes: bool | None
) -> Layout | None:
    """None if the file is blank."""
    lines = dropwhile(lambda line: not line[1].strip(",;|\t\n "), read_lines(path, encoding))
    sample, size = [], 0
    for number, line in islice(lines, SAMPLE_LINES):
        sample.append((number, line))
        if (size := size + len(line)) > SAMPLE_CHARS:
            break
    try:
        return find_layout(sample, asked, quotes)
    except BadRow as bad:
        raise too_long(f"{path}, line {bad.line}") from None


def _records(path: Path, layout: Layout, rows: Iterator[TableRow]) -> Iterator[Record]:
    names, width = layout.names, layout.top.width
    twice = {name: repeated(name) for name, count in Counter(names).items() if name and count > 1}
    for row in rows:
        where = f"{path}, line {row.first_line}"
        if len(row.cells) < width or row.width > len(names):
            raise InputError(
                f"{where}: the row has {len(row.cells)} columns and the header {width}. "
                f"Put quotes round a cell that holds {layout.dialect.delimiter!r} or a line break."
            )
        if layout.header and width > 1 and _is_same(row, layout.top):
            continue  # the header again, in files joined by `cat`
        yield Record(
            {name: cell for name, cell in zip(names, row.cells, strict=False) if name} | twice, where
        )


def _is_same(row: TableRow, header: TableRow) -> bool:
    return row.cells[0].removeprefix("\ufeff") == header.cells[0] and row.cells[1:] == header.cells[1:]


def _is_quoted(path: Path, layout: Layout, rows: Callable[[bool], Iterator[TableRow]]) -> bool:
    """CSV is. Many programs write TSV, or one column, with no quoting: so the whole file has to tell."""
    if layout.dialect.delimiter not in ("\t", ONE_COLUMN):
        return True
    marks = _quotation_marks(rows(False), layout)
    if marks is None:
        return True
    if not marks.first_line:
        return False
    if not _all_fit(rows(True), layout):
        if not marks.doubled:
            return False
    elif len(layout.top.cells) == 1 or not marks.unlike_a_writer:
        return True
    raise InputError(
        f'{path}, line {marks.first_line}: cannot tell whether the quotation mark " is text or encloses '
        "a cell. Give --dataset.quotes false if it is text, or true if not."
    )


def _quotation_marks(rows: Iterator[TableRow], layout: Layout) -> _Marks | None:
    """None if the rows, read with no quoting, do not fit the header."""
    marks, bare, needless = _Marks(), set[int](), set[int]()  # the last two hold columns
    for row in rows:
        if not row.fits(layout.top):
            return None
        for column, cell in enumerate(row.cells):
            if cell.startswith('"'):
                marks.first_line = marks.first_line or row.first_line
            if QUOTED.fullmatch(cell):
                marks.doubled |= '""' in cell[1:-1]
                needless.update([column] if NEEDLESSLY_QUOTED.fullmatch(cell) else [])
            elif cell:
                marks.unlike_a_writer |= '"' in cell
                bare.add(column)
    marks.unlike_a_writer |= not bare.isdisjoint(needless)
    return marks


def _all_fit(rows: Iterator[TableRow], layout: Layout) -> bool:
    try:
        return all(row.fits(layout.top) for row in rows)
    except BadRow as bad:
        if bad.is_too_long:
            raise
        return False
