"""Asking a busy server again."""

import asyncio
import random
import time

from protocol.errors import FailureKind, QueryError

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 4


class BusyRetry:
    """The time that one request may wait for a server that turns it away."""

    def __init__(self, seconds: float, kind: FailureKind = FailureKind.BUSY) -> None:
        self._kind = kind
        self._deadline = time.monotonic() + seconds
        self._pause = FIRST_PAUSE_SECONDS

    async def waits_out(self, error: QueryError) -> bool:
        """Whether to ask again; if so, it has paused."""
        # At random, or callers that were turned away together would come back together.
        pause = self._pause * random.uniform(0.5, 1.5)
        if error.kind != self._kind or time.monotonic() + pause > self._deadline:
            return False
        self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(pause)
        return True
