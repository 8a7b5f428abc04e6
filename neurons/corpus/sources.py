"""From the files, folders and globs that a user names to the sources that hold documents."""

import contextlib
import glob
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from neurons.config.dataset import as_typed
from neurons.corpus import code, copies
from neurons.corpus.kinds import MDS_INDEX, METADATA, has_no_words, kind_of, lacking_extra
from protocol.errors import InputError
from protocol.storage import home
from utils.settings import suggestion

SAVED_STATE = "state.json"  # lists the files of a data set from `save_to_disk`


@dataclass(frozen=True)
class Source:
    """A file, or an MDS folder."""

    path: Path
    kind: str  # a value of KINDS, "mds" or "builtin"
    named: bool = field(default=True, compare=False)  # and not merely found in a folder or by a glob
    optional: bool = field(default=False, compare=False)  # a project's file: left out if it is unfit

    def files(self) -> list[Path]:
        return sorted(filter(Path.is_file, self.path.rglob("*"))) if self.kind == "mds" else [self.path]

    def size(self) -> int:
        with contextlib.suppress(OSError):  # it has gone since it was listed
            return sum(path.stat().st_size for path in self.files())
        return 0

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
    missed: set[Path] = field(default_factory=set)  # those of the skipped that may be the user's text
    _kinds: dict[Path, str] = field(default_factory=dict)  # of what `extend` has added, by real path

    def skip(self, path: Path, reason: str, *, missed: bool = False) -> None:
        self.skipped[path] = reason
        self.missed.update([path] * missed)

    def leave_out(self, unwanted: Callable[[Source], bool], reason: str, *, missed: bool = False) -> None:
        for source in filter(unwanted, self.sources):
            self.skip(source.path, reason, missed=missed)
        self.sources[:] = [source for source in self.sources if not unwanted(source)]

    def extend(self, other: "Found") -> None:
        """Add what is not here yet, under any name. An MDS folder stands for all that lies in it."""
        self.origins.extend(other.origins)
        self.missed.update(other.missed)
        for source in other.sources:
            real = source.path.resolve()
            if real not in self._kinds and self._kinds.get(real.parent) != "mds":
                self._kinds[real] = source.kind
                self.sources.append(source)
                self.skipped.pop(source.path, None)
        self.skipped.update(
            {p: why for p, why in other.skipped.items() if Path(os.path.realpath(p)) not in self._kinds}
        )


def list_sources(path: Path, *, missing_ok: bool = False, installed: bool = True) -> Found:
    """All that a file, folder or glob holds. `installed` takes in the text in the likes of node_modules."""
    walk = _Walk(installed)
    if (name := as_typed(path)).startswith("hf://"):
        from neurons.corpus.hub import download

        snapshot = download(name)
        walk.found.origins.append(Origin(name, snapshot.commit, snapshot.public))
        matches = snapshot.files
    elif path.exists():
        if not (path.is_dir() or path.is_file() or path.is_fifo()):
            raise InputError(f"{path} is a device or a socket. Give a file, a folder or a pipe.")
        walk.add(
            copies.drained(path, path.stat().st_ino) if path.is_fifo() else path, named=True, picked=True
        )
        matches = []
    else:
        matches = sorted(glob.glob(name, recursive=True))  # noqa: PTH207 (Path.glob needs a fixed root)
        if not _is_in_home(path):  # keys and reports are never text to send
            matches = [match for match in matches if not _is_in_home(Path(match))]
        if not matches and not missing_ok:
            near = suggestion(path.name, [other.name for other in path.parent.glob("*")])
            raise InputError(f"found no file or folder {path}.{near}")
    for match in matches:  # `*.log` says which files are text, and `*` does not
        walk.add(Path(match), picked=bool(path.name.strip("*.")))
    found = walk.found
    found.origins[:] = found.origins or [Origin(name)]
    return found


def _is_in_home(path: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(home()))


def by_surprise(skipped: Mapping[Path, str]) -> list[tuple[Path, str]]:
    """The files that were left out, with those that look like text first."""
    named = ((copies.as_given(path), reason) for path, reason in skipped.items())
    return sorted(named, key=lambda item: kind_of(item[0]) is None)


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
            self.found.skip(path, f"an MDS shard with no {MDS_INDEX} beside it", missed=True)
        elif not path.is_file():
            self.found.skip(path, "not a regular file")
        elif not named and METADATA.fullmatch(path.name):
            self.found.skip(path, "it describes the text beside it")
        elif not kind:
            self.found.skip(path, "not named as a known format", missed=not (foreign or has_no_words(path)))
        elif kind in ("code", "zip") and foreign:
            self.found.skip(path, "installed code")
        elif not picked and (lacking := lacking_extra(kind)):
            self.found.skip(path, f"it {lacking}", missed=True)
        elif kind == "zip":
            self._seen.add(real)
            self._add_archive(path, picked)
        else:
            self._seen.add(real)
            self.found.sources.append(Source(path, kind, named, optional=kind == "code" and not picked))

    def _add_archive(self, path: Path, picked: bool) -> None:
        try:
            self.add(copies.unzipped(path), picked=True)
        except InputError as error:
            if picked:
                raise
            self.found.skip(path, reason_in(error, path), missed=True)

    def _add_folder(self, path: Path, real: str, foreign: bool) -> None:
        if _is_mds(path):
            self._seen.add(str(Path(real) / MDS_INDEX))
            self.found.sources.append(Source(path, "mds"))
        elif foreign and not self._installed:
            self.found.skipped[path] = "a folder of installed or compiled files"
        else:
            self._seen.add(os.path.realpath(home()))  # keys and reports are never text to send
            for child in _saved_files(path) or sorted(path.iterdir()):
                if not child.name.startswith((".", "~$", "__MACOSX")):  # Office's locks, and a Mac's zip
                    self.add(child, foreign=foreign)


def reason_in(error: InputError, path: Path) -> str:
    """Its message, as the reason why that file is skipped."""
    return re.sub("^is ", "", str(error).removeprefix(str(path)).lstrip(",: ").rstrip("."))


def _saved_files(folder: Path) -> list[Path]:
    """`datasets` keeps the results of its own work beside these, in the same format."""
    try:
        files = [
            folder / Path(each["filename"]).name
            for each in json.loads((folder / SAVED_STATE).read_bytes())["_data_files"]
        ]
    except (OSError, ValueError, LookupError, TypeError):
        return []
    for file in (file for file in files if not file.is_file()):
        raise InputError(f"{file} is missing. Copy the whole folder.")
    return files


def _is_mds(folder: Path) -> bool:
    index = folder / MDS_INDEX
    if not index.is_file():
        return False
    if any(folder.glob("*.mds*")):
        return True
    with index.open("rb") as file:  # a merged index, whose shards lie in subfolders
        return b'"shards"' in file.read(64)
