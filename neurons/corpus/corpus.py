"""Documents by index, from any mix of sources."""

import bisect
import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path

from loguru import logger

from neurons.config.dataset import Dataset, as_typed
from neurons.corpus import cache
from neurons.corpus.copies import archive_of, as_given
from neurons.corpus.document import Document
from neurons.corpus.finding import find_corpus, require_most_read
from neurons.corpus.kinds import FORMATS
from neurons.corpus.part import Part
from neurons.corpus.reader import Stray
from neurons.corpus.sources import BUILTIN, Found, Origin, Source, by_surprise
from protocol.errors import InputError
from utils.log import listed
from utils.progress import ProgressBar

SHOWN_NAMES = 6
SHOWN_CHARS = 100
FREE_DOCUMENTS, DOCUMENTS_PER_BYTE = 400_000, 4  # on disk: only what is compressed can hold more


class Corpus:
    def __init__(
        self, parts: Mapping[Source, Part], skipped: Mapping[Path, str], origins: Iterable[Origin]
    ) -> None:
        self.parts = dict(parts)
        self.skipped = dict(skipped)  # files that were not read, and why
        self._parts = list(parts.values())
        summaries = [part.summary for part in self._parts]
        self._firsts = [0, *accumulate(summary.documents for summary in summaries)]
        self.bytes = sum(summary.size for summary in summaries)
        self.short_documents = sum(summary.short_documents for summary in summaries)
        shorts = (
            _first_short(source, part) for source, part in parts.items() if part.summary.short_documents
        )
        self.first_short = next(shorts, None)  # its file and line
        self.conversations = sum(summary.conversations for summary in summaries)
        self.unanswered = sum(summary.unanswered for summary in summaries)
        self.fields = tuple(dict.fromkeys(name for summary in summaries for name in summary.fields))
        self.origins = list(dict.fromkeys(origins))
        self.public = any(origin.public for origin in self.origins)  # some of it, at least
        self.is_builtin = BUILTIN in parts

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Document:
        index = range(len(self))[index]
        at = bisect.bisect(self._firsts, index) - 1
        return self._parts[at].document(index - self._firsts[at])

    def __iter__(self) -> Iterator[Document]:
        return (part.document(index) for part in self._parts for index in range(part.summary.documents))

    def describe(self) -> dict[str, str]:
        """What was read, by heading, so that a wrong file or column is seen at once."""
        files = listed([source.path.name for source in self.parts], SHOWN_NAMES)
        origins = listed([str(origin) for origin in self.origins], SHOWN_NAMES)
        named = [source.path.name for source in self.parts] == [Path(each.name).name for each in self.origins]
        start = next((document.text for document in self if not document.is_short), "")
        lines = {
            "Files": origins if named or self.is_builtin else f"{files} in {origins}",
            "Fields": listed(self.fields, SHOWN_NAMES),
            "Begins": " ".join(start[:SHOWN_CHARS].split()) + "…" * (len(start) > SHOWN_CHARS),
        }
        return {heading: line for heading, line in lines.items() if line}

    def log(self) -> None:
        """The first lines of a run."""
        for heading, line in self.describe().items():
            logger.info("{}: {}", heading, line)


def open_corpus(settings: Dataset, *, allow_empty: bool = False, leave_out: Collection[Path] = ()) -> Corpus:
    """Index whatever is new. A corpus with no usable document is an InputError unless `allow_empty`."""
    found = find_corpus(settings)
    wanted = [source for source in found.sources if source.path not in leave_out]
    parts: dict[Source, Part] = {}
    total, room = len(wanted), room_in(wanted)
    with ProgressBar(total if total > 1 else None, quiet=True) as bar:
        for done, source in enumerate(wanted):
            bar.update(done, f"Opening file {done + 1:,}/{total:,}; each is indexed only once")
            with set_aside_if_stray(source, found):
                parts[source] = _open_part(source, settings, len(parts), bar, done, room)
                room -= parts[source].summary.documents
    cache.sweep({part.path for part in parts.values()})
    corpus = Corpus(parts, found.skipped, found.origins)
    require_most_read(found)
    if not allow_empty:
        require_usable(settings, found, len(corpus), corpus.short_documents)
    return corpus


@contextlib.contextmanager
def set_aside_if_stray(source: Source, found: Found) -> Iterator[None]:
    try:
        yield
    except Stray as what:
        found.sources.remove(source)
        found.skip(source.path, str(what), missed=not source.optional)


def open_part(source: Source, settings: Dataset, position: int) -> Part:
    with ProgressBar() as bar:
        return _open_part(source, settings, position, bar, 0, room_in([source]))


def _open_part(
    source: Source, settings: Dataset, position: int, bar: ProgressBar, files_done: int, room: int
) -> Part:
    name = as_given(source.path)

    def progress(count: int) -> None:
        require_room(name, count, room)
        bar.update(files_done, f"Indexing {name}, once: {count:,} documents so far")

    part = cache.index(source, settings, position, progress)
    if part.summary.short_documents:
        refuse_short(settings, _first_short(source, part))
    return part


def room_in(sources: Iterable[Source]) -> int:
    """The most documents that they may hold. Each takes time, however small it is."""
    on_disk = {Source(archive, "zip") if (archive := archive_of(each.path)) else each for each in sources}
    return FREE_DOCUMENTS + DOCUMENTS_PER_BYTE * sum(map(Source.size, on_disk))


def require_room(path: Path, documents: int, room: int) -> None:
    if documents > room:
        raise InputError(
            f"{path} unpacks to over {DOCUMENTS_PER_BYTE} documents for each byte, which is the cap. "
            "If it is real text, store it uncompressed."
        )


def refuse_short(settings: Dataset, where: str) -> None:
    if settings.short_documents == "error":
        raise InputError(
            f"{where}: the document is under two tokens. Remove it, or use --dataset.short_documents skip."
        )


def require_usable(settings: Dataset, found: Found, documents: int, short: int) -> None:
    if documents > short:
        return
    if documents:
        why = f"every document is under two tokens ({documents:,} in all)."
    elif found.sources:
        why = "it is empty."
    else:
        first = next((f" ({path.name}: {reason})" for path, reason in by_surprise(found.skipped)), "")
        why = f"it has no file to read{first}. Give {FORMATS}."
    raise InputError(f"no usable text in {' '.join(map(as_typed, settings.path))}: {why}")


def _first_short(source: Source, part: Part) -> str:
    return f"{as_given(source.path)}, {part.summary.first_short}"
