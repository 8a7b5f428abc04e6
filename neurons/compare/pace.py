"""How many rows go in a challenge, and how many challenges are under way at once.

A stream takes two round trips for each token of its longest row, however many rows it has. So a challenge is
as wide as the run still needs, and as every entrant can hold and finish in good time. Which rows come next
never depends on that, and the intervals hold wherever a run is looked at, so no width can bias a verdict.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from neurons.sampling.row import Row
from protocol.synapse import MAX_REQUEST_BYTES, MAX_ROWS, MAX_STREAM_MESSAGES

CHALLENGE_SECONDS = 120  # of a model's work, which is what a kill can cost
LOCAL_ROWS = 32  # with no server, more would gain nothing
LEAST_ROWS = 16  # fewer are not worth their round trips
FAR_SECONDS = 0.01  # past this round trip, a model works on one challenge while it waits on another
CACHE_SHARE = 0.8
SPARE_TOKENS = 64  # that a server sets aside for each row
MESSAGE_BYTES = MAX_REQUEST_BYTES // 2 // MAX_STREAM_MESSAGES  # allowed for each, beside its content


@dataclass
class ServerLoad:
    """What a server can take: by its own word at first, and then by what it is seen to do."""

    cache_tokens: int
    window: int
    token_bytes: float  # of this text
    seconds_a_byte: float
    round_trip: float

    def cache_share(self, size: float) -> float:
        """That a row of these bytes takes."""
        return min(self.window, size / self.token_bytes + SPARE_TOKENS) / (CACHE_SHARE * self.cache_tokens)

    def observe(self, size: int, seconds: float, turns: int) -> None:
        self.seconds_a_byte = max(0.0, seconds - turns * self.round_trip) / size


class Width:
    """Admits rows to one challenge. It stops at the first that does not fit, so that none is favoured."""

    def __init__(self, rows: int, room: float, servers: Sequence[ServerLoad] = (), at_once: int = 1) -> None:
        self._rows, self._room, self._servers = rows, room, servers
        self._shares, self._at_once, self._size = [0.0] * len(servers), at_once, 0
        self._sent, self.met_limit = 0, False

    def __call__(self, row: Row) -> bool:
        self.met_limit = self._size + row.size > self._room
        shares = [
            held + each.cache_share(row.size) for held, each in zip(self._shares, self._servers, strict=True)
        ]
        self._sent += row.size + MESSAGE_BYTES * len(row.context) * isinstance(row.context, tuple)
        is_full = max(shares, default=0) * self._at_once > 1 or self._sent > MAX_REQUEST_BYTES // 2
        if self.met_limit or not self._rows or (is_full and self._size):
            return False
        self._rows, self._size, self._shares = self._rows - 1, self._size + row.size, shares
        return True


class Pace:
    def __init__(self, rows: int | None, servers: Sequence[ServerLoad], row_bytes: float) -> None:
        """`rows` fixes the width. `row_bytes` is the size of a usual row."""
        self._rows, self._servers, self._row_bytes = rows, servers, row_bytes
        self.at_once = 2 if not rows and any(each.round_trip > FAR_SECONDS for each in servers) else 1

    def width(self, wanted: int, room: float, free: int) -> Width:
        """For the next of `free` challenges that may begin now. Those to come are of equal size."""
        if self._rows:
            return Width(self._rows, room)
        fitting = room / self._row_bytes
        to_limit = fitting < wanted + LEAST_ROWS
        count, size, servers = fitting if to_limit else wanted, self._row_bytes, self._servers
        by_cache = (0.9 / (each.cache_share(size) * self.at_once) for each in servers)
        most = max(1, int(min([MAX_ROWS if servers else LOCAL_ROWS, *by_cache])))
        # Under a few rows a pass costs the same, so a narrower challenge would be no quicker.
        row_seconds = max((each.seconds_a_byte * size for each in servers), default=0)
        by_time = round(count * min(row_seconds / CHALLENGE_SECONDS, 1 / LEAST_ROWS))
        parts = max(1, math.ceil(count / most), by_time, min(free, int(count // (2 * LEAST_ROWS))))
        rows = min(MAX_ROWS, 2 * most) if to_limit and parts == 1 else math.ceil(count / parts)
        return Width(rows, room, servers, self.at_once)
