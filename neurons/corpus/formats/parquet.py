"""Parquet, through the optional pyarrow."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from neurons.corpus.files import check_expansion, read_bytes
from neurons.corpus.record import Record, Unreadable, make_record
from neurons.corpus.sources import COMPRESSED
from protocol.errors import InputError

BATCH_ROWS = 64


def read_parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"reading {path} needs pyarrow. Add the extra: ./run install parquet") from None
    with contextlib.ExitStack() as stack:
        unpacked = None
        if path.suffix.lower() in COMPRESSED:  # Parquet is read from its end, so it cannot be streamed
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            unpacked.writelines(read_bytes(path))
        number = total = 0
        try:
            size = path.stat().st_size
            file = stack.enter_context(pyarrow.parquet.ParquetFile(unpacked or path, buffer_size=1 << 20))
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_expansion(path, sum(group.total_byte_size for group in groups), size)
            for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                check_expansion(path, total := total + batch.nbytes, size)  # dictionaries expand as well
                for values in zip(*map(_values, batch.columns), strict=True):
                    number += 1
                    yield make_record(
                        dict(zip(batch.schema.names, values, strict=True)), f"{path}, row {number}"
                    )
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"cannot read {path} as Parquet: {str(error).splitlines()[0]}") from error


def _values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:  # such as times in nanoseconds, which need pandas
        return [Unreadable(f"a column of {column.type} cannot be read: {error}")] * len(column)
