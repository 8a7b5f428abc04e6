"""Documents by index, from any mix of sources."""

import bisect
import os
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path

from neurons.config.dataset import Dataset
from neurons.corpus import cache
from neurons.corpus.document import Document
from neurons.corpus.part import Part
from neurons.corpus.sources import BUILTIN, FORMATS, Source, find_sources
from protocol.errors import InputError


class Corpus:
    def __init__(self, parts: Mapping[Source, Part], skipped: Mapping[Path, str]) -> None:
        self.parts = dict(parts)
        self.skipped = dict(skipped)  # files that were not read, and why
        self._parts = list(parts.values())
        summaries = [part.summary for part in self._parts]
        self._firsts = [0, *accumulate(summary.documents for summary in summaries)]
        self.bytes = sum(summary.size for summary in summaries)
        self.short_documents = sum(summary.short_documents for summary in summaries)
        self.has_prompts = any(summary.has_prompts for summary in summaries)
        self.public = BUILTIN in parts

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Document:
        index = range(len(self))[index]
        at = bisect.bisect(self._firsts, index) - 1
        return self._parts[at].document(index - self._firsts[at])

    def __iter__(self) -> Iterator[Document]:
        return (part.document(index) for part in self._parts for index in range(part.summary.documents))


def open_part(source: Source, settings: Dataset, position: int) -> Part:
    part = cache.index(source, settings, position)
    if settings.short_documents == "error" and part.summary.short_documents:
        raise InputError(
            f"{os.fsdecode(part.summary.first_short)}: the document is under two tokens "
            f"({part.summary.short_documents:,} such in this source). "
            "Remove it, or use --dataset.short_documents skip."
        )
    return part


def open_corpus(settings: Dataset, *, allow_empty: bool = False) -> Corpus:
    """Index whatever is new. A corpus with no usable document is an InputError unless `allow_empty`."""
    found = find_sources(settings.path)
    parts = {source: open_part(source, settings, at) for at, source in enumerate(found.sources)}
    cache.sweep({part.path for part in parts.values()})
    corpus = Corpus(parts, found.skipped)
    if len(corpus) == corpus.short_documents and not allow_empty:
        if len(corpus):
            why = f"every document is under two tokens ({len(corpus):,} in all)."
        elif parts:
            why = "it is empty."
        else:
            first = next((f" ({path.name} is {reason})" for path, reason in found.skipped.items()), "")
            why = f"it has no file to read{first}. Give {FORMATS}."
        raise InputError(f"no usable text in {' '.join(map(str, settings.path))}: {why}")
    return corpus
