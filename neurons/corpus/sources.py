"""From the files, folders and globs that a user names to the sources that hold documents."""

import glob
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from protocol.errors import InputError
from protocol.storage import home
from utils.settings import suggestion

MDS_INDEX = "index.json"
COMPRESSED = {".gz", ".gzip", ".zst", ".zstd"}
KINDS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".json": "json",
}
FORMATS = "text (.txt, .md), .jsonl, .json, .csv, .tsv, .parquet or MDS"


@dataclass(frozen=True)
class Source:
    """A file, or an MDS folder."""

    path: Path
    kind: str  # a value of KINDS, "mds" or "builtin"
    named: bool = field(default=True, compare=False)  # and not merely found in a folder or by a glob

    def stamp(self) -> str:
        """Changes whenever the content may have."""
        if self.kind == "builtin":
            return sys.version
        files = sorted(filter(Path.is_file, self.path.rglob("*"))) if self.kind == "mds" else [self.path]
        return repr([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)])


BUILTIN = Source(Path("pydoc_data.topics"), "builtin")


@dataclass(frozen=True)
class Found:
    sources: list[Source] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)  # with the reason


def kind_of(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return KINDS.get(name.suffix.lower())


def find_sources(paths: Sequence[Path], *, missing_ok: bool = False) -> Found:
    """The sources in the order given, each once; a folder's in the order of their names."""
    if not paths:
        return Found([BUILTIN])
    found, seen = Found(), set[str]()
    for path in paths:
        if path.exists():
            if not path.is_dir() and not path.is_file():
                raise InputError(f"{path} is a pipe or a device. Save its text to a file, and give that.")
            _add(path, found, seen, named=True, any_suffix=True)
            continue
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob needs a fixed root)
        if not matches and not missing_ok:
            near = suggestion(path.name, [other.name for other in path.parent.glob("*")])
            raise InputError(f"found no file or folder {path}.{near}")
        for match in matches:  # `*.log` says which files are text, and `*` does not
            _add(Path(match), found, seen, named=False, any_suffix=bool(path.name.strip("*.")))
    return found


def warn_of_skipped(skipped: Mapping[Path, str]) -> None:
    if skipped:
        path, reason = next(iter(skipped.items()))
        logger.warning("Files left out of the corpus: {:,}, such as {} ({}).", len(skipped), path, reason)


def _add(path: Path, found: Found, seen: set[str], *, named: bool, any_suffix: bool) -> None:
    try:
        _add_readable(path, found, seen, named=named, any_suffix=any_suffix)
    except OSError as error:  # such as a disk's lost+found
        if named:
            raise InputError(f"cannot read {path}: {error.strerror}.") from error
        found.skipped[path] = f"not readable: {error.strerror}"


def _add_readable(path: Path, found: Found, seen: set[str], *, named: bool, any_suffix: bool) -> None:
    # Whatever lies in an MDS folder stands for the whole of it, so `corpus/*` reads it once.
    if not path.is_dir() and (path.name == MDS_INDEX or ".mds" in path.suffixes) and _is_mds(path.parent):
        path = path.parent
    real = os.path.realpath(path)
    if real in seen or str(Path(real).parent / MDS_INDEX) in seen:
        return
    if path.is_dir():
        seen.add(real)
        if _is_mds(path):
            seen.add(str(Path(real) / MDS_INDEX))
            found.sources.append(Source(path, "mds"))
        else:
            seen.add(os.path.realpath(home()))  # keys and reports are never text to send
            for child in sorted(path.iterdir()):
                if not child.name.startswith("."):
                    _add(child, found, seen, named=False, any_suffix=False)
    elif ".mds" in path.suffixes:
        found.skipped[path] = f"an MDS shard with no {MDS_INDEX} beside it"
    elif not path.is_file():
        found.skipped[path] = "not a regular file"
    elif kind := kind_of(path) or ("text" if any_suffix else None):
        seen.add(real)
        found.sources.append(Source(path, kind, named))
    else:
        found.skipped[path] = "not named as a known format"


def _is_mds(folder: Path) -> bool:
    index = folder / MDS_INDEX
    if not index.is_file():
        return False
    if any(folder.glob("*.mds*")):
        return True
    with index.open("rb") as file:  # a merged index, whose shards lie in subfolders
        return b'"shards"' in file.read(64)
