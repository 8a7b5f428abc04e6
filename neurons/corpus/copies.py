"""Plain files, under LOGITNET_HOME, for text that comes in a zip archive or through a pipe."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
from filelock import FileLock

from neurons.corpus.files import COMPRESSED, open_zip
from neurons.corpus.kinds import has_no_words
from protocol.errors import InputError
from protocol.storage import home

_ORIGINALS: dict[Path, Path] = {}  # each archive or pipe as the user gave it, by its copy


def cache_folder(name: str) -> Path:
    """Only its owner can read it."""
    folder = home() / "corpus-cache" / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def key_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def unzipped(path: Path) -> Path:
    """A folder of the archive's name with its files, which is made again when the archive changes."""
    real, stat = path.resolve(), path.stat()
    root = cache_folder("copies") / key_of(real)
    folder, whole = root / "zip" / path.name, root / key_of((path.name, stat.st_size, stat.st_ctime_ns))
    with FileLock(root.with_suffix(".lock")):
        if not whole.exists():
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
            (root / "source").symlink_to(real)  # first, or a sweep could take the folder for an orphan
            folder.mkdir(parents=True)
            try:
                _extract(path, folder)
            except BaseException:
                shutil.rmtree(root)
                raise
            whole.touch()
    _ORIGINALS[folder] = as_given(path)
    return folder


def _extract(path: Path, folder: Path) -> None:
    with open_zip(path) as archive:
        for member in archive.filelist:
            name = PurePosixPath(member.filename)
            if name.suffix.lower() in (".zip", *COMPRESSED):  # or their caps would multiply
                raise InputError(
                    f"{path} holds {name}, which is compressed itself. Unpack the archive first."
                )
            if not member.is_dir() and not has_no_words(Path(name)):
                archive.extract(member, folder)  # which keeps it within the folder


@functools.cache
def drained(pipe: Path, inode: int) -> Path:
    """All that a pipe gives, kept until this process ends."""
    root = Path(tempfile.mkdtemp(dir=cache_folder("copies")))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    with pipe.open("rb") as source, (root / pipe.name).open("wb") as copy:
        shutil.copyfileobj(source, copy)
    (root / "pid").write_text(str(os.getpid()))
    _ORIGINALS[root / pipe.name] = pipe
    return root / pipe.name


def archive_of(path: Path) -> Path | None:
    """The zip that a file was unpacked from."""
    return next((_ORIGINALS[copy] for copy in path.parents if copy in _ORIGINALS), None)


def as_given(path: Path) -> Path:
    """A file by the name that the user knows, such as notes.zip/a.txt."""
    copy = next((copy for copy in (path, *path.parents) if copy in _ORIGINALS), None)
    return _ORIGINALS[copy] / path.relative_to(copy) if copy else path


@contextlib.contextmanager
def named_as_given(path: Path) -> Iterator[None]:
    """So that an error in a copy does not send the user to the cache."""
    try:
        yield
    except InputError as error:
        error.args = (str(error).replace(str(path), str(as_given(path))),)
        raise


def sweep_copies() -> None:
    """Delete those of archives that no longer exist, and of pipes whose reader was killed."""
    for link in cache_folder("copies").glob("*/zip"):
        if not link.with_name("source").exists():
            with FileLock(link.parent.with_suffix(".lock")):
                shutil.rmtree(link.parent, ignore_errors=True)
    for pid in cache_folder("copies").glob("*/pid"):
        with contextlib.suppress(OSError, ValueError):
            if not psutil.pid_exists(int(pid.read_text())):
                shutil.rmtree(pid.parent)
