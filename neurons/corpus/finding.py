"""The sources of a corpus, and whether the source code that lies in a folder is among them."""

from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from neurons.config.dataset import Dataset, DomainDataset
from neurons.config.train import CHECKPOINTS, LOG
from neurons.corpus.code import BUILT_OR_COPIED, MANIFEST
from neurons.corpus.copies import as_given
from neurons.corpus.kinds import README, RECORDS
from neurons.corpus.reader import is_stray
from neurons.corpus.sources import BUILTIN, Found, Origin, Source, list_sources
from protocol.errors import InputError

CODE_BESIDE_TEXT = "source code beside other text; pick it with a glob, or read all with --dataset.domains"
SETTINGS_BYTES = 10_000  # so little JSON with no text field is taken for settings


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
                has_pages = any(source.kind == "html" for source in here.sources)
                if has_pages and not any(map(_is_manifest, here.sources)):
                    here.leave_out(
                        lambda each: each.path.suffix in (".js", ".css"), "a page's script or style"
                    )
                here.leave_out(lambda source: source.optional, CODE_BESIDE_TEXT, missed=True)
        if any(map(_is_readme, here.sources)) and _is_a_data_set(here.sources, settings):
            here.leave_out(_is_readme, "it describes the data beside it")
        found.extend(here)
    return found


def require_most_read(found: Found) -> None:
    """A small remainder must never stand in for the user's text."""
    missed = [path for path in found.missed & found.skipped.keys() if not any(map(is_output, path.parents))]
    sizes = {
        path: Source(path, "text").size() for path in sorted(missed) if not MANIFEST.fullmatch(path.name)
    }
    others = {path: size for path, size in sizes.items() if path.suffix != ".json"}
    sizes = others if sum(sizes.values()) - sum(others.values()) < SETTINGS_BYTES else sizes
    if found.sources and (skipped := sum(sizes.values())) > (read := sum(map(Source.size, found.sources))):
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"more would be skipped than read: {skipped:,} bytes against {read:,}, such as "
            f"{as_given(largest)} ({found.skipped[largest]}). Name the files to read, "
            "or pick them with a glob."
        )


def is_output(folder: Path) -> bool:
    """Whether `logitnet train` wrote it."""
    return (folder / LOG).is_file() and any((folder / name).exists() for name in (CHECKPOINTS, "config.json"))


def _is_text(source: Source, settings: Dataset) -> bool:
    if source.optional or _is_manifest(source) or is_output(source.path.parent):
        return False
    return not is_stray(source, settings)


def _is_readme(source: Source) -> bool:
    return not source.named and bool(README.fullmatch(source.path.name))


def _is_a_data_set(sources: list[Source], settings: Dataset) -> bool:
    """Whether, beside a README, there are records and at most a little code."""
    others = [source for source in sources if not _is_readme(source)]
    if any(source.kind not in (*RECORDS, "code") for source in others):
        return False
    code = sum(source.size() for source in others if source.kind == "code")
    data = (source.size() for source in others if source.kind != "code" and _is_text(source, settings))
    return any(size > code for size in accumulate(data))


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
    code = sum(source.size() for source in found.sources if source.optional)
    if code > sum(source.size() for source in found.sources if not source.optional):
        found.leave_out(lambda source: source.kind == "json", "JSON among source code")
        found.sources[:] = [replace(source, optional=source.kind != "mds") for source in found.sources]
