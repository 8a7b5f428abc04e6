"""The text sent in this epoch, known by its content, so that it is recognised wherever it turns up again.

Sent text is recorded in short pieces: the hash of each, and an anchor to find it by. The anchor is the least
of a few neighbouring shingles' hashes (winnowing), so a search looks up about one position in eight.
"""

import hashlib
import sqlite3
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from neurons.sampling.cuts import TextRange

SENT_TABLE = """CREATE TABLE sent (
    anchor INTEGER, digest INTEGER, first INTEGER, last INTEGER, size INTEGER, anchor_at INTEGER,
    PRIMARY KEY (anchor, digest, first, last)
) WITHOUT ROWID"""
SHINGLE_BYTES = 32
WINDOW = 16
MIN_PIECE_BYTES = SHINGLE_BYTES + WINDOW - 1
MAX_PIECE_BYTES = 128  # an edit frees a whole piece; but in shorter ones, stock phrases would count as sent
MAX_LOOKUPS = 900  # older SQLite takes 999 parameters
WEIGHTS = np.frombuffer(hashlib.shake_128(b"logitnet ledger").digest(8 * SHINGLE_BYTES), "<i8") | 1


class SentText:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def clear(self) -> None:
        self._database.execute("DELETE FROM sent")

    def is_empty(self) -> bool:
        return not self._database.execute("SELECT 1 FROM sent LIMIT 1").fetchone()

    def mark(self, text: TextRange, start: int, end: int) -> None:
        count = -(-(end - start) // MAX_PIECE_BYTES)
        for first, last in pairwise(start + (end - start) * at // count for at in range(count + 1)):
            # Too few bytes to anchor are recorded with their surroundings.
            left = max(0, min(first, last - MIN_PIECE_BYTES))
            data = text.read(left, max(last, left + MIN_PIECE_BYTES))
            anchor, anchor_at = _digest(data), 0
            if len(data) >= MIN_PIECE_BYTES:
                middle = (len(data) - MIN_PIECE_BYTES) // 2
                hashes = _shingles(data[middle : middle + MIN_PIECE_BYTES])
                anchor, anchor_at = int(hashes.min()), middle + int(hashes.argmin())
            row = (anchor, _digest(data), first - left, last - left, len(data), anchor_at)
            self._database.execute("INSERT OR IGNORE INTO sent VALUES (?, ?, ?, ?, ?, ?)", row)

    def unsent(self, text: TextRange, start: int, end: int) -> list[tuple[int, int]]:
        """The ranges between `start` and `end` that have not been sent, in order."""
        free, at = [], start
        for first, last in [*sorted(self._sent_near(text, start, end)), (end, end)]:
            if at < min(first, end):
                free.append((at, min(first, end)))
            at = max(at, last)
        return free

    def _sent_near(self, text: TextRange, start: int, end: int) -> set[tuple[int, int]]:
        left = max(0, start - MAX_PIECE_BYTES)
        data = text.read(left, end + MAX_PIECE_BYTES)
        places: dict[int, list[int]] = {}
        if len(data) < MIN_PIECE_BYTES:
            places[_digest(data)] = [0]
        else:
            hashes = _shingles(data)
            windows = sliding_window_view(hashes, WINDOW)
            least = np.unique(windows.argmin(1) + np.arange(len(windows)))
            for at, anchor in zip(least.tolist(), hashes[least].tolist(), strict=True):
                places.setdefault(anchor, []).append(at)
        anchors, sent = list(places), set()
        for offset in range(0, len(anchors), MAX_LOOKUPS):
            some = anchors[offset : offset + MAX_LOOKUPS]
            rows = self._database.execute(
                f"SELECT * FROM sent WHERE anchor IN ({','.join('?' * len(some))})", some
            )
            for anchor, digest, first, last, size, anchor_at in rows:
                for begin in (at - anchor_at for at in places[anchor] if at >= anchor_at):
                    if _digest(data[begin : begin + size]) == digest:
                        sent.add((left + begin + first, left + begin + last))
        return sent


def _shingles(data: bytes) -> NDArray[np.int64]:
    return np.convolve(np.frombuffer(data, np.uint8).astype(np.int64), WEIGHTS, "valid")


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(data, digest_size=8).digest(), signed=True)
