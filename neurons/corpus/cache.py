"""Index each source once, under LOGITNET_HOME, where only the owner can read it."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from neurons.config.dataset import Dataset
from neurons.corpus.copies import cache_folder, key_of, sweep_copies
from neurons.corpus.document import Reading
from neurons.corpus.part import Part, PartGone, write_part
from neurons.corpus.reader import read_documents
from neurons.corpus.sources import BUILTIN, Source
from protocol.errors import InputError
from protocol.storage import replacing

FORMAT = 4  # raise it when a part's layout or a reader's result changes, and all parts are made again
MAX_OPEN_PARTS = 64
DOCUMENTS_BETWEEN_UPDATES = 10


class CannotIndex(OSError):
    """The machine's fault, such as a full disk."""

    def __str__(self) -> str:
        return f"cannot index {self.filename}: {self.strerror}. Make room, or move LOGITNET_HOME."


def _folder() -> Path:
    return cache_folder(f"v{FORMAT}")


def _key(real: Path, source: Source, settings: Dataset) -> str:
    """Names the source and all that decides how it is read."""
    options = settings.model_dump(
        include={"field", "encoding", "quotes", "token_encoding", "tokenizer", "split"}
    )
    return key_of(
        (real, source.kind, source.named and source.kind in ("json", "pdf"), source.optional, options)
    )


def index(source: Source, settings: Dataset, position: int, progress: Callable[[int], None]) -> Part:
    """The source's part, made now if need be. Only a corpus's first parts hold a descriptor open.

    `progress` is told how many documents have been read.
    """
    real = source.path if source == BUILTIN else source.path.resolve()
    key = _key(real, source, settings)
    try:
        path = _folder() / key[:2] / f"{key}-{key_of(source.stamp())}.part"
    except FileNotFoundError:
        raise InputError(f"{source.path} was removed while it was being read.") from None
    keep_open = position < MAX_OPEN_PARTS
    with contextlib.suppress(FileNotFoundError, PartGone, ValueError):
        return Part(path, keep_open=keep_open)
    try:
        path.parent.mkdir(exist_ok=True)
        with FileLock(path.parent / "lock"):
            with contextlib.suppress(FileNotFoundError, PartGone, ValueError):
                return Part(path, keep_open=keep_open)  # another process has just made it
            with replacing(path, path.parent / "draft") as draft:
                draft.touch(0o600)
                with draft.open("wb") as file:
                    write_part(file, real, _counted(read_documents(source, settings), progress))
                for older in path.parent.glob(f"{key}-*.part"):
                    older.unlink(missing_ok=True)
            return Part(path, keep_open=keep_open)
    except OSError as error:
        raise CannotIndex(error.errno, f"{error.strerror}, in {_folder()}", str(source.path)) from error


def sweep(in_use: set[Path]) -> None:
    """Delete the copies of sources that no longer exist, of an earlier format, or left half made."""
    sweep_copies()
    for version in range(1, FORMAT):
        shutil.rmtree(_folder().with_name(f"v{version}"), ignore_errors=True)
    for path in set(_folder().glob("*/*.part")) - in_use:
        with contextlib.suppress(OSError, PartGone, ValueError):
            source = Path(os.fsdecode(Part(path).summary.source))
            if source != BUILTIN.path and not source.exists():
                path.unlink()
    for draft in _folder().glob("*/draft"):
        with contextlib.suppress(OSError), FileLock(draft.with_name("lock"), timeout=0):
            draft.unlink()


def _counted(readings: Iterator[Reading], progress: Callable[[int], None]) -> Iterator[Reading]:
    for count, item in enumerate(readings, 1):
        if count % DOCUMENTS_BETWEEN_UPDATES == 0:
            progress(count)
        yield item
