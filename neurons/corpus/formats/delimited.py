"""CSV and TSV, with the separator and the header found by looking."""

import contextlib
import csv
import statistics
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from neurons.corpus.files import MAX_LINE_CHARS, read_lines, too_long
from neurons.corpus.record import Record, field_name, repeated
from protocol.errors import InputError

SAMPLE_LINES = 200
SAMPLE_CHARS = 1 << 20
MAX_TITLE_ROWS = 20
MAX_NAME_WORDS = 6


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter


# Many programs write TSV with no quoting at all, so that a quotation mark is only text.
DIALECTS = [*map(_Dialect, ",\t;|"), _Dialect("\t", quoted=False)]


@dataclass(frozen=True)
class _Header:
    dialect: _Dialect
    names: list[str]
    last_line: int


def read_delimited(path: Path, encoding: str | None, names: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE_CHARS)
    lines = read_lines(path, encoding)
    sample, size = [], 0
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > SAMPLE_CHARS:
            break
    if not (header := _find_header(sample, names)):
        if any(line.strip(",;|\t\n ") for line in [*sample, *islice(lines, SAMPLE_LINES)]):
            raise InputError(
                f"{path} has no header. Add a first line that names its columns, such as id,text."
            )
        return
    width = _width(header.names)
    twice = {name: repeated(name) for name in header.names if name and header.names.count(name) > 1}
    for first, _, cells in _rows(path, chain(sample, lines), header.dialect, header.last_line):
        where = f"{path}, line {first}"
        if len(cells) < width or _width(cells) > len(header.names):
            raise InputError(
                f"{where}: the row has {len(cells)} columns and the header {width}. "
                f"Put quotes round a cell that holds {header.dialect.delimiter!r} or a line break."
            )
        if [field_name(cell) for cell in cells[:width]] != header.names[:width]:  # repeated by `cat`
            yield Record({n: cell for n, cell in zip(header.names, cells, strict=False) if n} | twice, where)


def _rows(
    path: Path, lines: Iterable[str], dialect: _Dialect, skip: int = 0
) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, last line and cells of each row that is not blank."""
    reader = csv.reader(
        islice(lines, skip, None),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.padded,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    first = skip + 1
    try:
        for cells in reader:
            if _width(cells):
                yield first, skip + reader.line_num, cells
            first = skip + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {first}") from None
        raise InputError(
            f'{path}, line {first}: a quoted cell is not closed properly. Write a " inside one as "".'
        ) from None


def _width(cells: list[str]) -> int:
    """Without the empty cells that a spreadsheet leaves at the end."""
    return next((len(cells) - at for at, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _find_header(sample: list[str], known: Collection[str]) -> _Header | None:
    """Of each dialect's header: one with a known name, then the widest that fits, then the best fit."""
    candidates = []
    for dialect in DIALECTS:
        rows = _sample_rows(sample, dialect)
        if (at := _header_row([cells for _, _, cells in rows], known)) is None:
            continue
        _, last_line, cells = rows[at]
        if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
            dialect = replace(dialect, padded=True)
            rows[at + 1 :] = _sample_rows(sample, dialect, last_line)
        names = [field_name(cell) for cell in cells]
        fits = [len(row) >= _width(names) and _width(row) <= len(names) for _, _, row in rows[at + 1 :]]
        fit = (sum(fits) + 1) / (len(fits) + 1)
        stopped_early = len(sample) < SAMPLE_LINES and "".join(sample[rows[-1][1] :]).strip() != ""
        score = (any(name in known for name in names), _width(names) * (fit >= 0.5), fit, not stopped_early)
        candidates.append((score, _Header(dialect, names, last_line)))
    return max(candidates, key=lambda pair: pair[0])[1] if candidates else None


def _sample_rows(sample: list[str], dialect: _Dialect, skip: int = 0) -> list[tuple[int, int, list[str]]]:
    rows: list[tuple[int, int, list[str]]] = []
    with contextlib.suppress(InputError):  # the sample may end inside a cell
        rows.extend(_rows(Path(), sample, dialect, skip))
    return rows


def _header_row(rows: list[list[str]], known: Collection[str]) -> int | None:
    """The first full row that holds a known name, or else the first full row, if it reads like names."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = min(2, statistics.median_high(filled)) if rows else 0  # a title fills one cell
    top = range(min(len(rows), MAX_TITLE_ROWS))
    named = [at for at in top if any(field_name(cell) in known for cell in rows[at])]
    if named:
        return next((at for at in named if filled[at] >= usual), named[0])
    at = next((at for at in top if filled[at] >= usual), None)
    return at if at is not None and all(len(cell.split()) <= MAX_NAME_WORDS for cell in rows[at]) else None
