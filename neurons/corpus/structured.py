"""The records of any structured file."""

from collections.abc import Collection, Iterator
from pathlib import Path

from neurons.corpus.formats.delimited import read_delimited
from neurons.corpus.formats.json import read_json, read_json_lines
from neurons.corpus.formats.parquet import read_parquet
from neurons.corpus.record import Record
from neurons.corpus.sources import kind_of
from protocol.errors import InputError


def read_records(
    path: Path, *, encoding: str | None = None, names: Collection[str] = (), quotes: bool | None = None
) -> Iterator[Record]:
    """Stream a file's records. `names` are the fields that are wanted, if they are not the usual ones."""
    match kind_of(path):
        case "jsonl":
            return read_json_lines(path, encoding)
        case "json":
            return read_json(path, encoding, names)
        case "csv":
            return read_delimited(path, encoding, names, quotes)
        case "parquet":
            return read_parquet(path)
    raise InputError(f"{path} is not named as a file of records: .jsonl, .json, .csv, .tsv or .parquet.")
