"""The sources of a corpus, and whether the source code that lies in a folder is among them."""

import contextlib
from dataclasses import replace
from pathlib import Path

from neurons.config.dataset import Dataset, DomainDataset
from neurons.config.train import CHECKPOINTS, LOG
from neurons.corpus.code import BUILT_OR_COPIED, MANIFEST
from neurons.corpus.reader import is_stray
from neurons.corpus.sources import BUILTIN, Found, Origin, Source, list_sources
from protocol.errors import InputError

CODE_BESIDE_TEXT = "source code beside other text; pick it with a glob, or read all with --dataset.domains"


def find_corpus(settings: Dataset, *, missing_ok: bool = False) -> Found:
    """The sources in the order given, each once; a folder's in the order of their names."""
    is_domain = isinstance(settings, DomainDataset) and bool(settings.domains)
    if not settings.path:
        if is_domain:  # `by_domain` gives each a path
            raise InputError("this command does not read --dataset.domains. Give --dataset.path.")
        return Found([BUILTIN], origins=[Origin("the built-in text", public=True)])
    found = Found()
    for path in settings.path:
        here = list_sources(path, missing_ok=missing_ok, installed=not is_domain)
        if any(source.optional for source in here.sources):
            if is_domain or not any(_is_text(source, settings) for source in here.sources):
                _keep_what_was_written(here, path)
            else:
                here.leave_out(lambda source: source.optional, CODE_BESIDE_TEXT)
        found.extend(here)
    return found


def is_output(folder: Path) -> bool:
    """Whether `logitnet train` wrote it."""
    return (folder / LOG).is_file() and any((folder / name).exists() for name in (CHECKPOINTS, "config.json"))


def _is_text(source: Source, settings: Dataset) -> bool:
    if source.optional or _is_manifest(source) or is_output(source.path.parent):
        return False
    return not is_stray(source, settings)


def _is_manifest(source: Source) -> bool:
    return bool(MANIFEST.fullmatch(source.path.name))


def _keep_what_was_written(found: Found, root: Path) -> None:
    """In a folder that is mostly code, a data file is likely a fixture, and must not stop the reading."""
    given = set(root.parts)
    found.leave_out(_is_manifest, "a project's manifest")
    found.leave_out(
        lambda source: source.optional and bool(BUILT_OR_COPIED & set(source.path.parts) - given),
        "code that was built or copied",
    )
    code = sum(_size(source) for source in found.sources if source.optional)
    if code > sum(_size(source) for source in found.sources if not source.optional):
        found.leave_out(lambda source: source.kind == "json", "JSON among source code")
        found.sources[:] = [replace(source, optional=source.kind != "mds") for source in found.sources]


def _size(source: Source) -> int:
    with contextlib.suppress(OSError):  # it has gone since it was listed
        return sum(path.stat().st_size for path in source.files())
    return 0
