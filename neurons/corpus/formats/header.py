"""A table's separator and header, from its first lines.

The separator is the one that gives the rows the same columns. The header is the first row that is not a
title, if it reads as names. A row of data is never taken for it because of one cell.
"""

import re
import statistics
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from neurons.corpus.fields import MISSING, NUMBER, USUAL_NAMES
from neurons.corpus.formats.cells import ONE_COLUMN, Dialect, TableRow, read_rows
from neurons.corpus.record import field_name

DELIMITERS = "\t;|,"  # of two that fit equally, the one that is rarer in text
MAX_TITLE_ROWS = 20
MAX_LONE_TITLE_ROWS = 3  # above a single column, where a title looks like any row
MAX_NAME_WORDS = 6
LONE_NAME = re.compile(r"\w[\w.-]*( [\w-]+)?(?<!\.)")
WORD = re.compile(r"\s*[\w.-]+\s*")
YEAR = re.compile(r"(19|20)\d\d")
NUMBERED = re.compile(r"column_\d+")  # how a column is asked for where there is no header

Header = Literal["sure", "likely"] | None  # sure by a known name, or by a word above numbers


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    top: TableRow  # the header, or else the first row of data
    header: Header
    fit: float  # the share of the rows below that have its several columns

    @property
    def names(self) -> list[str]:
        if self.header:
            return [field_name(cell) for cell in self.top.cells]
        return [f"column_{at + 1}" for at in range(len(self.top.cells))]

    @property
    def first_data_line(self) -> int:
        return self.top.last_line + 1 if self.header else self.top.first_line


def numbers_columns(asked: Collection[str]) -> bool:
    return bool(asked) and all(map(NUMBERED.fullmatch, asked))


def find_layout(sample: list[tuple[int, str]], asked: Collection[str], quotes: bool | None) -> Layout | None:
    """None if the sample is blank."""
    dialects = [Dialect(delimiter, quotes is not False) for delimiter in DELIMITERS]
    dialects += [Dialect("\t", quoted=False)] if quotes is None else []
    layouts = [layout for dialect in dialects if (layout := _layout(sample, dialect, asked))]
    tables = [layout for layout in layouts if len(layout.top.cells) > 1]
    table = max(tables, key=_rank, default=None)
    column = _layout(sample, Dialect(ONE_COLUMN, quotes is not False), asked)
    if table and column:
        return table if _is_table(table, column, asked) else column
    return table or column


def _rank(table: Layout) -> tuple[float, ...]:
    return table.fit, table.dialect.quoted, -table.top.first_line, table.header == "sure"


def _is_table(table: Layout, column: Layout, asked: Collection[str]) -> bool:
    """Whether the file has several columns, and is not one of sentences with a comma in each."""
    if table.header == "sure":
        return table.fit >= 0.5 or table.top.first_line == column.top.first_line
    if column.header == "sure":
        return table.fit == 1 and table.top.first_line < column.top.first_line
    return table.fit >= 0.5 and bool(table.header or _has_number(table.top) or numbers_columns(asked))


def _layout(sample: list[tuple[int, str]], dialect: Dialect, asked: Collection[str]) -> Layout | None:
    rows = list(read_rows(sample, dialect, strict=False))  # the sample may end inside a cell
    if not rows:
        return None
    at = _after_titles(rows, asked)
    top, below = rows[at], rows[at + 1 :]
    header = _header(top, below, asked)
    is_padded = header and len(top.cells) > 1 and all(cell.startswith(" ") for cell in top.cells[1:])
    if is_padded and not dialect.padded:
        return _layout(sample, Dialect(dialect.delimiter, dialect.quoted, padded=True), asked)
    fitting = sum(row.fits(top) and len(row.cells) > 1 for row in below)
    return Layout(dialect, top, header, fitting / len(below) if below else float(at == 0))


def _after_titles(rows: list[TableRow], asked: Collection[str]) -> int:
    """The first row as wide as most are, unless one with a known name has only titles above it."""
    # A header names every column, but a row of data may end in empty cells.
    sizes = [len(row.cells) if numbers_columns(asked) else row.width for row in rows]
    usual = statistics.median_high(sizes)
    full = next(at for at, size in enumerate(sizes) if size >= usual)
    known = [at for at, row in enumerate(rows[:MAX_TITLE_ROWS]) if _has_known_name(row, asked)]
    if usual > 1 and _header(rows[full], rows[full + 1 :], asked):
        known = [at for at in known if sizes[at] > 1]  # the others are titles, such as "Messages"
    return next((at for at in known if at == 0 or asked or _is_under_titles(rows, at)), full)


def _is_under_titles(rows: list[TableRow], at: int) -> bool:
    """A title has other columns than the header. One that has the same needs another sign."""
    above, header, below = rows[:at], rows[at], rows[at + 1 :]
    if not below:
        return False
    alike = [row for row in above if len(row.cells) == len(header.cells) and row.width >= header.width]
    is_dated = all(map(_has_number, alike)) and not _has_number(header)
    is_set_off = above[-1].last_line + 1 < header.first_line and header.last_line + 1 == below[0].first_line
    are_phrases = not any(WORD.fullmatch(row.cells[0]) for row in above)
    is_lone = header.width == 1 and at <= MAX_LONE_TITLE_ROWS and are_phrases
    heads_numbers = len(below) > len(above) and _heads_numbers(header, below)
    return not alike or is_dated or is_set_off or is_lone or heads_numbers


def _header(top: TableRow, below: list[TableRow], asked: Collection[str]) -> Header:
    if numbers_columns(asked) and not _has_known_name(top, asked):
        return None
    if _has_known_name(top, asked) or _heads_numbers(top, below):
        return "sure"
    if top.width == 1 and below and below[0].first_line > top.last_line + 1 and _reads_as_names(below[0]):
        return None  # it may be a title
    return "likely" if _reads_as_names(top) else None


def _has_known_name(row: TableRow, asked: Collection[str]) -> bool:
    """One that was asked for, or else a usual one. In a row that begins with an id, such a word is data."""
    is_data = _is_number(row.cells[0]) and not YEAR.fullmatch(row.cells[0]) and not _reads_as_names(row)
    return not is_data and not (set(asked) or USUAL_NAMES).isdisjoint(map(field_name, row.cells))


def _heads_numbers(top: TableRow, below: list[TableRow]) -> bool:
    """Whether it has a word above a column of numbers."""
    columns = zip(top.cells, *(row.cells for row in below if len(row.cells) >= top.width), strict=False)
    return any(
        cells and field_name(name) not in MISSING and not _is_number(name) and all(map(_is_number, cells))
        for name, *cells in columns
    )


def _reads_as_names(row: TableRow) -> bool:
    names = [cell.strip() for cell in row.cells if cell.strip()]
    if names == [str(at) for at in range(len(names))]:  # as pandas names columns that have no name
        return True
    if len(row.cells) == 1:
        return bool(LONE_NAME.fullmatch(names[0])) and not _has_number(row)
    return not _has_number(row) and all(len(name.split()) <= MAX_NAME_WORDS for name in names)


def _has_number(row: TableRow) -> bool:
    return any(map(_is_number, row.cells))


def _is_number(cell: str) -> bool:
    """Or a date."""
    return bool(NUMBER.fullmatch(cell)) and any(map(str.isdigit, cell))
