"""Follow a corpus's files as they are added, changed and removed."""

import contextlib
import time

from loguru import logger

from neurons.config.dataset import Dataset
from neurons.corpus import cache
from neurons.corpus.copies import as_given
from neurons.corpus.corpus import Corpus, open_corpus, open_part
from neurons.corpus.finding import find_corpus
from neurons.corpus.part import Part
from neurons.corpus.reader import Stray
from neurons.corpus.sources import Found, Source, warn_of_skipped
from protocol.errors import InputError

QUICK_SECONDS = 0.25
REST_FACTOR = 10  # very many files, or a large one that keeps growing, get a tenth of the time
RETRY_SECONDS = 30


class CorpusWatcher:
    """A bad file is an error at the start. Later it is a warning, since it may still be being written."""

    def __init__(self, settings: Dataset) -> None:
        self._settings = settings
        self._stamps = _stamps(find_corpus(settings))  # first, so that no change can slip between
        self.corpus = open_corpus(settings)
        self._due: dict[Source | None, float] = {}  # None stands for the search for files
        self._problems: dict[Source | None, str] = {}
        self.corpus.log()
        warn_of_skipped(self.corpus.skipped)

    def forget(self) -> None:
        """Open every part again at the next look."""
        self._stamps = dict.fromkeys(self._stamps, "")
        self._due.clear()

    def look(self) -> bool:
        """Bring `corpus` up to date; False if nothing has changed."""
        if (started := time.monotonic()) < self._due.get(None, 0):
            return False
        try:
            found = find_corpus(self._settings, missing_ok=True)
        except (InputError, OSError) as error:
            self._warn(None, f"Cannot look for new text: {error}")
            return False
        stamps = _stamps(found)
        self._rest(None, started)
        if stamps == self._stamps:
            return False
        self._stamps = {source: stamp for source, stamp in self._stamps.items() if source in stamps}
        self._due = {key: due for key, due in self._due.items() if due > started}
        self._problems = {key: text for key, text in self._problems.items() if key in stamps}
        parts: dict[Source, Part] = {}
        for source, stamp in stamps.items():
            part = self.corpus.parts.get(source)
            if stamp != self._stamps.get(source) and source not in self._due:
                part = self._index(source, stamp, len(parts)) or (
                    part if part and part.path.exists() else None
                )
            if part:
                parts[source] = part
        if parts == self.corpus.parts:
            return False
        self.corpus = Corpus(parts, found.skipped, found.origins)
        cache.sweep({part.path for part in parts.values()})
        return True

    def _index(self, source: Source, stamp: str, position: int) -> Part | None:
        started, part = time.monotonic(), None
        try:
            part = open_part(source, self._settings, position)
            self._problems.pop(source, None)
        except Stray as what:
            self._warn(source, f"Left out of the corpus: {as_given(source.path)} ({what}).")
        except InputError as error:
            self._warn(source, f"Not reading this until it changes: {error}")
        except OSError as error:  # the fault is the machine's, such as a full disk
            self._warn(source, f"Cannot index {source.path} yet: {error.strerror}.")
            self._due[source] = time.monotonic() + RETRY_SECONDS
            return None
        self._stamps[source] = stamp
        self._rest(source, started)
        return part

    def _rest(self, key: Source | None, started: float) -> None:
        if (took := time.monotonic() - started) > QUICK_SECONDS:
            self._due[key] = started + REST_FACTOR * took

    def _warn(self, key: Source | None, text: str) -> None:
        if text != self._problems.get(key):
            logger.warning("{}", text)
        self._problems[key] = text


def _stamps(found: Found) -> dict[Source, str]:
    stamps = {}
    for source in found.sources:
        with contextlib.suppress(OSError):  # it has gone since it was listed
            stamps[source] = source.stamp()
    return stamps
