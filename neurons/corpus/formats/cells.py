"""Lines of a table into rows of cells, by the standard `csv` module."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from neurons.corpus.files import MAX_LINE_CHARS

ONE_COLUMN = "\uffff"  # as the separator of a table that has none: no text holds it


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter


class TableRow(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells that a spreadsheet leaves at the end."""
        cells = self.cells
        return next((len(cells) - at for at, cell in enumerate(reversed(cells)) if cell.strip()), 0)

    def fits(self, header: "TableRow") -> bool:
        return len(self.cells) >= header.width and self.width <= len(header.cells)


class BadRow(Exception):
    """A row that the `csv` module refuses."""

    def __init__(self, line: int, error: csv.Error) -> None:
        super().__init__(error)
        self.line, self.is_too_long = line, "field limit" in str(error)


def read_rows(
    lines: Iterable[tuple[int, str]], dialect: Dialect, *, strict: bool = True
) -> Iterator[TableRow]:
    """The rows that are not blank."""
    first = last = 0  # of the row being read; `first` is 0 between rows

    def feed() -> Iterator[str]:
        nonlocal first, last
        for last, line in lines:
            if first or not line.isspace():
                first = first or last
                yield line

    csv.field_size_limit(MAX_LINE_CHARS)
    reader = csv.reader(
        feed(),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.padded,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=strict,
    )
    try:
        for cells in reader:
            row, first = TableRow(first, last, cells), 0
            if row.width:
                yield row
    except csv.Error as error:
        raise BadRow(first, error) from None
