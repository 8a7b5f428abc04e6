"""A table's header, and the separator and quoting of a CSV or TSV."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path
from statistics import fmean, median_high
from typing import Any

from neurons.corpus.fields import NUMBER, USUAL_NAMES
from neurons.corpus.record import Record, field_name, repeated
from neurons.corpus.text import MAX_LINE_CHARS, read_lines, too_long
from protocol.errors import InputError

ONE_COLUMN = "\uffff"  # as the separator of a table that has none: no text holds it
SAMPLE_ROWS, MAX_TITLES = 100, 3  # the second is of titles as wide as the table
COMMON = "id|title|label|name|url|source|date|review|comment|description|note|sentence|message|summary"
COMMON_NAME = re.compile(rf"(\w+_)*({COMMON}|text)")
QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')


class Cells:
    def __init__(self, line: int, cells: list[str]) -> None:
        """A row. Its `width` is without the empty cells that a spreadsheet leaves at the end."""
        self.line, self.cells = line, cells
        self.width = next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)

    def fits(self, header: "Cells") -> bool:
        return len(self.cells) >= header.width and self.width <= len(header.cells)


def find_header(rows: list[Cells], asked: Collection[str]) -> tuple[Cells, float]:
    """The row below any titles, and how much shows that it is a header: 0 if nothing does."""
    sizes = [len(row.cells) if _by_place(asked) else row.width for row in rows]
    usual = median_high(sizes)
    first = next(at for at, size in enumerate(sizes) if size >= usual)
    full = [at for at, size in enumerate(sizes[: first + MAX_TITLES + 1]) if size >= (usual if at else 2)]

    def signs(at: int) -> float:
        names = [field_name(cell) for cell in rows[at].cells if cell.strip()]
        if (is_asked := any(name in asked for name in names)) or _by_place(asked):
            return 100 * is_asked
        if any(NUMBER.fullmatch(name) and not re.fullmatch(r"(19|20)\d\d", name) for name in names):
            return at == first and names == list(map(str, range(len(names))))  # as pandas names columns
        if any(len(name.split()) > 3 for name in names):
            return at == first and not USUAL_NAMES.isdisjoint(names)
        columns = zip(*(row.cells for row in rows[at:] if row.fits(rows[at])), strict=False)
        heads = at == first and any(
            top and rest and all(map(NUMBER.fullmatch, rest)) for top, *rest in columns
        )
        return sum(name in USUAL_NAMES or bool(COMMON_NAME.fullmatch(name)) for name in names) + heads / 2

    best = max(sorted({*full, first}), key=signs)
    return (rows[best], signs(best)) if signs(best) else (rows[first], 0)


def _by_place(asked: Collection[str]) -> bool:
    return bool(asked) and all(re.fullmatch(r"column_\d+", name) for name in asked)


def table_records(where: str, rows: Iterator[Cells], asked: Collection[str]) -> Iterator[Record]:
    """`where` lacks only a row's number, as in "FILE, line"."""
    sample = list(islice(rows, SAMPLE_ROWS))
    top, signs = find_header(sample, asked)
    if not signs and not _by_place(asked):
        raise InputError(
            f"{where} {top.line}: cannot tell whether {', '.join(top.cells)[:80]!r} is a header. If it is, "
            f"name the text's column with --dataset.field; if not, give its place, as column_{top.width}."
        )
    names = [field_name(cell) if signs else f"column_{at}" for at, cell in enumerate(top.cells, 1)]
    twice = {name: repeated(name) for name, count in Counter(names).items() if name and count > 1}
    for row in chain(sample[sample.index(top) + bool(signs) :], rows):
        if not row.fits(top):
            raise InputError(
                f"{where} {row.line}: the row has {len(row.cells)} columns and the header {top.width}. "
                "Put quotes round a cell that holds the separator or a line break."
            )
        if not signs or top.width == 1 or [row.cells[0].removeprefix("\ufeff"), *row.cells[1:]] != top.cells:
            cells = {name: cell for name, cell in zip(names, row.cells, strict=False) if name}
            yield Record(cells | twice, f"{where} {row.line}")  # but not the header again, as `cat` leaves it


def read_delimited(
    path: Path, encoding: str | None, asked: Collection[str], quotes: bool | None
) -> Iterator[Record]:
    def rows(separator: str, start: int, quoted: bool, **dialect: bool) -> Iterator[Cells]:
        lines = dropwhile(lambda at: at[0] < start or not at[1].strip(",;|\t\n "), read_lines(path, encoding))
        return _rows(path, lines, delimiter=separator, quotechar='"' if quoted else None, **dialect)

    ranks = []
    for separator in "\t;|," + ONE_COLUMN:  # of two that fit equally, the one that is rarer in text
        if not (sample := list(islice(rows(separator, 0, quotes is not False), SAMPLE_ROWS))):
            continue
        top, signs = find_header(sample, asked)
        below, several = sample[sample.index(top) + 1 :], len(top.cells) > 1
        fit = fmean([row.fits(top) for row in below] or [top is sample[0]])
        is_prose = top.cells[-1].startswith(" ") and signs < 1  # with a comma in it
        if separator == ONE_COLUMN or (several and not is_prose and (fit > 0.5 or top is sample[0])):
            ranks.append(((signs >= 1, several and fit > 0.9, signs, -top.line, fit), separator, top))
    if ranks:
        _, separator, top = max(ranks, key=lambda rank: rank[0])
        if quotes is None:
            quotes = separator in ";|," or _is_quoted(path, rows(separator, top.line, False), top)
        padded = top.width > 1 and all(cell.startswith(" ") for cell in top.cells[1:])
        table = rows(separator, top.line, quotes, skipinitialspace=padded, strict=True)
        yield from table_records(f"{path}, line", table, asked)


def _rows(path: Path, lines: Iterator[tuple[int, str]], **dialect: Any) -> Iterator[Cells]:
    numbers: list[int] = []  # of the lines of the row being read

    def feed() -> Iterator[str]:
        for number, line in lines:
            if numbers or not line.isspace():
                numbers.append(number)
                yield line

    csv.field_size_limit(MAX_LINE_CHARS)
    try:
        for cells in csv.reader(feed(), **dialect):
            if (row := Cells(numbers[0], cells)).width:
                yield row
            numbers.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {numbers[0]}") from None
        raise InputError(
            f'{path}, line {numbers[0]}: a quoted cell is not closed properly. Write a " inside one as "", '
            "or give --dataset.quotes false if quotation marks are only text."
        ) from None


def _is_quoted(path: Path, unquoted: Iterator[Cells], top: Cells) -> bool:
    """Many programs write a TSV, or one column, with no quoting. Quotes count where the file needs them."""
    seen: dict[str, int] = {}
    for row in unquoted:
        for cell in (cell for cell in row.cells if '"' in cell):
            is_open = cell.startswith('"') and cell.count('"') % 2
            if (row.line == top.line and cell.startswith('"')) or (is_open and top.width == 1):
                return True
            whole = QUOTED.fullmatch(cell)
            needed = whole and re.search('[",;|\t]' if top.width == 1 else '"', whole[1])
            seen.setdefault("needed" if needed else "unsure" if whole or is_open else "text", row.line)
        if seen and not row.fits(top):
            return True
    if seen.keys() <= {"text"} or seen.keys() == {"needed"}:
        return "needed" in seen
    raise InputError(
        f'{path}, line {min(seen.values())}: cannot tell whether the quotation mark " is text or encloses '
        "a cell. Give --dataset.quotes false if it is text, or true if not."
    )
