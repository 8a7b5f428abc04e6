"""Where a neuron keeps its files, and how it writes them so that a kill loses nothing."""

import contextlib
import fcntl
import glob
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from protocol.errors import InputError


def user_path(typed: Path | str) -> Path:
    """With its ~ expanded. As in a shell, a ~name that is no user's stays as it is."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111 - Path.expanduser raises on such a name


def home() -> Path:
    """The folder that holds all state."""
    return user_path(os.environ.get("LOGITNET_HOME") or "~/.logitnet")


@contextlib.contextmanager
def replacing(path: Path, draft: Path | None = None, *, replace: bool = True) -> Iterator[Path]:
    """Yields the path of a draft, which takes `path`'s place once it is whole and would survive a power cut.

    A symbolic link is followed, unless the caller names the draft, which must lie on the same disk.
    Without `replace`, a file that is already there raises FileExistsError.
    """
    target = path if draft else _followed(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext(draft) if draft else _draft_beside(target) as draft:
        try:
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            (os.replace if replace else os.link)(draft, target)
        except OSError as error:
            if error.errno and error.filename in (None, str(draft)):  # a full disk names no file
                raise OSError(error.errno, error.strerror, str(path)) from error
            raise
        finally:
            draft.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes, *, mode: int = 0o666, replace: bool = True) -> None:
    if replace and path.exists() and not path.is_file():  # such as /dev/null, which a rename would destroy
        path.write_bytes(data)
        return
    with replacing(path, replace=replace) as draft:
        draft.touch(mode, exist_ok=False)
        draft.write_bytes(data)


def require_writable(flag: str, path: Path | None) -> None:
    """For a file that is written only once text has been spent on it."""
    if path:
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir():
            raise InputError(f"{flag} {path} is a folder. Name a file.")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"{flag} {path}: cannot write in {folder}.")


def set_aside(path: Path, reason: str = "damaged") -> Path:
    """Keep a file that cannot be used under another name, which is returned."""
    path = _followed(path)
    return path.rename(path.with_name(f"{path.name}.{reason}-{time.time_ns()}"))


def _followed(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


@contextlib.contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    """A name for a new draft of `path`. The drafts that killed writers left are deleted first.

    Writers share a lock on the folder, so whoever can hold it alone knows that no draft is in use.
    """
    left = list(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.tmp"))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a folder that cannot be locked can still be written to
            folder = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            with contextlib.suppress(OSError):
                for draft in left:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink(missing_ok=True)
            fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
