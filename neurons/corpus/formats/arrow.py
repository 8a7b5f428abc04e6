"""Parquet and Arrow, through the optional pyarrow."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from neurons.corpus.files import CHUNK_BYTES, check_expansion, seekable
from neurons.corpus.record import Record, Unreadable, make_record
from protocol.errors import InputError

BATCH_ROWS = 64
# Arrow puts a buffer's full size before each zstd frame, and unpacks a whole batch of them at once.
PACKED_BUFFER = re.compile(rb"\x28\xb5\x2f\xfd(?<=(.{5})\0{3}.{4})", re.DOTALL)


def read_arrow(path: Path, kind: str) -> Iterator[Record]:
    import pyarrow

    number = total = 0
    with seekable(path) as file:
        size = path.stat().st_size
        try:
            for batch in (_parquet_batches if kind == "parquet" else _arrow_batches)(path, file, size):
                names = batch.schema.names
                for start in range(0, len(batch), BATCH_ROWS):
                    columns = list(map(_plain, batch.slice(start, BATCH_ROWS).columns))
                    check_expansion(path, total := total + sum(column.nbytes for column in columns), size)
                    for values in zip(*map(_values, columns), strict=True):
                        number += 1
                        yield make_record(dict(zip(names, values, strict=True)), f"{path}, row {number}")
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"cannot read {path} as {kind.title()}: {str(error).splitlines()[0]}") from error


def _parquet_batches(path: Path, file: IO[bytes], size: int) -> Any:
    from pyarrow.parquet import ParquetFile

    parquet = ParquetFile(file, buffer_size=CHUNK_BYTES, pre_buffer=False)
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    check_expansion(path, sum(group.total_byte_size for group in groups), size)
    return parquet.iter_batches(BATCH_ROWS, use_threads=False)


def _arrow_batches(path: Path, file: IO[bytes], size: int) -> Any:
    """A stream, as `datasets` saves; or a Feather file, which is one after a magic number."""
    from pyarrow import ipc

    start = 8 * (file.read(6) == b"ARROW1")
    sizes = (
        found for chunk in iter(lambda: file.read(CHUNK_BYTES), b"") for found in PACKED_BUFFER.findall(chunk)
    )
    check_expansion(path, sum(int.from_bytes(found, "little") for found in sizes), size)
    file.seek(start)
    return ipc.open_stream(file, options=ipc.IpcReadOptions(use_threads=False))


def _plain(column: Any) -> Any:
    return column.dictionary_decode() if hasattr(column, "dictionary") else column


def _values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:  # such as times in nanoseconds, which need pandas
        return [Unreadable(f"a column of {column.type} cannot be read: {error}")] * len(column)
