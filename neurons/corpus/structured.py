"""The records of any structured file."""

from collections.abc import Collection, Iterator
from pathlib import Path

from neurons.corpus.formats.arrow import read_arrow
from neurons.corpus.formats.json import read_json, read_json_lines
from neurons.corpus.formats.table import read_delimited
from neurons.corpus.formats.workbook import read_workbook
from neurons.corpus.kinds import kind_by_content, lacking_extra
from neurons.corpus.record import Record
from protocol.errors import InputError


def read_records(
    path: Path, *, encoding: str | None = None, names: Collection[str] = (), quotes: bool | None = None
) -> Iterator[Record]:
    """Stream a file's records. `names` are the fields that are wanted, if they are not the usual ones."""
    if lacking := lacking_extra(kind := kind_by_content(path, encoding, names)):
        raise InputError(f"{path} {lacking}")
    match kind:
        case "jsonl":
            return read_json_lines(path, encoding)
        case "json":
            return read_json(path, encoding, names)
        case "csv":
            return read_delimited(path, encoding, names, quotes)
        case "xlsx":
            return read_workbook(path, names)
        case "parquet" | "arrow":
            return read_arrow(path, kind)
    raise InputError(f"{path} is not a file of records: .jsonl, .json, .csv, .tsv, .xlsx, Parquet or Arrow.")
