"""From the files, folders and globs that a user names to the sources that hold documents."""

import glob
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from neurons.corpus import code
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
    **dict.fromkeys(code.SUFFIXES.split(), "code"),
    ".json": "json",
}
FORMATS = "text (.txt, .md), source code, .jsonl, .json, .csv, .tsv, .parquet or MDS"


@dataclass(frozen=True)
class Source:
    """A file, or an MDS folder."""

    path: Path
    kind: str  # a value of KINDS, "mds" or "builtin"
    named: bool = field(default=True, compare=False)  # and not merely found in a folder or by a glob
    optional: bool = field(default=False, compare=False)  # a project's file: left out if it is unfit

    def files(self) -> list[Path]:
        return sorted(filter(Path.is_file, self.path.rglob("*"))) if self.kind == "mds" else [self.path]

    def stamp(self) -> str:
        """Changes whenever the content may have."""
        if self.kind == "builtin":
            return sys.version
        return repr([(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, self.files())])


BUILTIN = Source(Path("pydoc_data.topics"), "builtin")


@dataclass(frozen=True)
class Origin:
    """A path as the user gave it."""

    name: str
    commit: str | None = None  # of a data set on the hub
    public: bool = False

    def __str__(self) -> str:
        facts = [f"commit {self.commit[:12]}"] if self.commit else []
        facts += ["public"] * self.public
        return f"{self.name} ({', '.join(facts)})" if facts else self.name


@dataclass(frozen=True)
class Found:
    sources: list[Source] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)  # with the reason
    origins: list[Origin] = field(default_factory=list)
    _kinds: dict[Path, str] = field(default_factory=dict)  # of what `extend` has added, by real path

    def leave_out(self, unwanted: Callable[[Source], bool], reason: str) -> None:
        self.skipped.update({source.path: reason for source in self.sources if unwanted(source)})
        self.sources[:] = [source for source in self.sources if not unwanted(source)]

    def extend(self, other: "Found") -> None:
        """Add what is not here yet, under any name. An MDS folder stands for all that lies in it."""
        self.origins.extend(other.origins)
        for source in other.sources:
            real = source.path.resolve()
            if real not in self._kinds and self._kinds.get(real.parent) != "mds":
                self._kinds[real] = source.kind
                self.sources.append(source)
                self.skipped.pop(source.path, None)
        self.skipped.update(
            {p: why for p, why in other.skipped.items() if Path(os.path.realpath(p)) not in self._kinds}
        )


def kind_of(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return KINDS.get(name.suffix.lower())


def find_sources(paths: Sequence[Path], *, missing_ok: bool = False) -> Found:
    """The sources under these paths, each once, without the source code that only lies in a folder."""
    found = Found([] if paths else [BUILTIN])
    for path in paths:
        found.extend(list_sources(path, missing_ok=missing_ok))
    found.leave_out(lambda source: source.optional, "source code")
    return found


def list_sources(path: Path, *, missing_ok: bool = False, installed: bool = True) -> Found:
    """All that a file, folder or glob holds. `installed` takes in the text in the likes of node_modules."""
    walk = _Walk(installed)
    walk.found.origins.append(Origin(str(path)))
    if path.exists():
        if not path.is_dir() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save its text to a file, and give that.")
        walk.add(path, named=True, picked=True)
        return walk.found
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob needs a fixed root)
    if not matches and not missing_ok:
        near = suggestion(path.name, [other.name for other in path.parent.glob("*")])
        raise InputError(f"found no file or folder {path}.{near}")
    for match in matches:  # `*.log` says which files are text, and `*` does not
        walk.add(Path(match), picked=bool(path.name.strip("*.")))
    return walk.found


def by_surprise(skipped: Mapping[Path, str]) -> list[tuple[Path, str]]:
    """The files that were left out, with those that look like text first."""
    return sorted(skipped.items(), key=lambda item: kind_of(item[0]) is None)


def warn_of_skipped(skipped: Mapping[Path, str]) -> None:
    if skipped:
        path, reason = by_surprise(skipped)[0]
        logger.warning("Files left out of the corpus: {:,}, such as {} ({}).", len(skipped), path, reason)


class _Walk:
    """A walk through folders, in the order of their names, that meets no file twice."""

    def __init__(self, installed: bool) -> None:
        self.found, self._installed, self._seen = Found(), installed, set[str]()

    def add(self, path: Path, *, named: bool = False, picked: bool = False, foreign: bool = False) -> None:
        """A `picked` file is text whatever its suffix. A `foreign` one lies in an installed folder."""
        try:
            self._add(path, named, picked, foreign)
        except OSError as error:  # such as a disk's lost+found
            if named:
                raise InputError(f"cannot read {path}: {error.strerror}.") from error
            self.found.skipped[path] = f"not readable: {error.strerror}"

    def _add(self, path: Path, named: bool, picked: bool, foreign: bool) -> None:
        # Whatever lies in an MDS folder stands for the whole of it, so `corpus/*` reads it once.
        if (path.name == MDS_INDEX or ".mds" in path.suffixes) and not path.is_dir() and _is_mds(path.parent):
            path = path.parent
        real = os.path.realpath(path)
        if real in self._seen or str(Path(real).parent / MDS_INDEX) in self._seen:
            return
        kind = kind_of(path) or ("text" if picked else None)
        if path.is_dir():
            self._seen.add(real)
            self._add_folder(path, real, foreign or (not picked and code.is_installed(path)))
        elif ".mds" in path.suffixes:
            self.found.skipped[path] = f"an MDS shard with no {MDS_INDEX} beside it"
        elif not path.is_file():
            self.found.skipped[path] = "not a regular file"
        elif not kind:
            self.found.skipped[path] = "not named as a known format"
        elif kind == "code" and foreign:
            self.found.skipped[path] = "installed code"
        else:
            self._seen.add(real)
            self.found.sources.append(Source(path, kind, named, optional=kind == "code" and not picked))

    def _add_folder(self, path: Path, real: str, foreign: bool) -> None:
        if _is_mds(path):
            self._seen.add(str(Path(real) / MDS_INDEX))
            self.found.sources.append(Source(path, "mds"))
        elif foreign and not self._installed:
            self.found.skipped[path] = "a folder of installed or compiled files"
        else:
            self._seen.add(os.path.realpath(home()))  # keys and reports are never text to send
            for child in sorted(path.iterdir()):
                if not child.name.startswith("."):
                    self.add(child, foreign=foreign)


def _is_mds(folder: Path) -> bool:
    index = folder / MDS_INDEX
    if not index.is_file():
        return False
    if any(folder.glob("*.mds*")):
        return True
    with index.open("rb") as file:  # a merged index, whose shards lie in subfolders
        return b'"shards"' in file.read(64)
