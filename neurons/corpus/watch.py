"""Follow a corpus's files as they are added, changed and removed."""

import time

from loguru import logger

from neurons.config.dataset import Dataset
from neurons.corpus import cache
from neurons.corpus.corpus import Corpus, open_corpus, open_part
from neurons.corpus.sources import Source, find_sources, warn_of_skipped
from protocol.errors import InputError

QUICK_SECONDS = 0.25
REST_FACTOR = 20  # a slow look at very many files gets a twentieth of the time


class Watch:
    """A bad file is an error at the start. Later it is a warning, since it may still be being written."""

    def __init__(self, settings: Dataset) -> None:
        self._settings = settings
        self.corpus = open_corpus(settings)
        self._stamps: dict[Source, str] | None = None
        self._due = 0.0
        self._problem = ""
        warn_of_skipped(self.corpus.skipped)

    def forget(self) -> None:
        """Open every part again at the next look."""
        self._stamps = None
        self._due = 0.0

    def look(self) -> bool:
        """Bring `corpus` up to date; False if nothing has changed."""
        if (started := time.monotonic()) < self._due:
            return False
        try:
            found = find_sources(self._settings.path, missing_ok=True)
            stamps = {source: source.stamp() for source in found.sources}
        except (InputError, OSError) as error:
            if str(error) != self._problem:
                logger.warning("Cannot look for new text: {}", error)
            self._problem = str(error)
            return False
        took, self._problem = time.monotonic() - started, ""
        self._due = started + REST_FACTOR * took if took > QUICK_SECONDS else 0.0
        if stamps == self._stamps:
            return False
        parts = {source: part for source, part in self.corpus.parts.items() if source in stamps}
        for source, stamp in stamps.items():
            if not self._stamps or stamp != self._stamps.get(source):
                try:
                    parts[source] = open_part(source, self._settings, len(parts))
                except InputError as error:
                    logger.warning("Not reading this until it changes: {}", error)
                    if source in parts and not parts[source].path.exists():
                        del parts[source]
        self._stamps = stamps
        self.corpus = Corpus({source: parts[source] for source in stamps if source in parts}, found.skipped)
        cache.sweep({part.path for part in parts.values()})
        return True
