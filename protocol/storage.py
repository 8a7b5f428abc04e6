"""Where a neuron keeps its files, and how it writes them so that a kill loses nothing."""

import os
import secrets
from pathlib import Path


def user_path(typed: Path | str) -> Path:
    """With its ~ expanded. As in a shell, a ~name that is no user's stays as it is."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111 - Path.expanduser raises on such a name


def home() -> Path:
    """The folder that holds all state."""
    return user_path(os.environ.get("LOGITNET_HOME") or "~/.logitnet")


def write_atomic(path: Path, data: bytes, *, mode: int = 0o666, replace: bool = True) -> None:
    """Leave `path` either as it was or holding all of `data`.

    Without `replace`, a file that is already there raises FileExistsError.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            draft.replace(path)
        else:
            os.link(draft, path)
    finally:
        draft.unlink(missing_ok=True)
