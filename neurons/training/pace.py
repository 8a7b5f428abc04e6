"""When long work should say how far it has come."""

import time
from datetime import timedelta

SECONDS_BETWEEN_LINES = 5


class Pace:
    def __init__(self, done: int, total: int) -> None:
        self._first, self._total = done, total
        self._began = time.monotonic()
        self._spoke = float("-inf")

    def due(self, done: int) -> str | None:
        """The time left, in words, if a line is due: the first, the last, and every few seconds between."""
        now = time.monotonic()
        if done < self._total and now - self._spoke < SECONDS_BETWEEN_LINES:
            return None
        self._spoke = now
        left = (now - self._began) * (self._total - done) / (done - self._first)
        return f"{timedelta(seconds=round(left))} left"
