"""Parquet, through the optional pyarrow."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from neurons.corpus.files import check_expansion, read_bytes
from neurons.corpus.record import Record, make_record
from neurons.corpus.sources import COMPRESSED
from protocol.errors import InputError

BATCH_ROWS = 64


def read_parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"reading {path} needs pyarrow: pip install 'logitnet[parquet]'.") from None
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
                for values in batch.to_pylist():
                    number += 1
                    yield make_record(values, f"{path}, row {number}")
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"cannot read {path} as Parquet: {str(error).splitlines()[0]}") from error
