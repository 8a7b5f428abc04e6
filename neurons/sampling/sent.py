"""The record of sent text. Text is known by its content, so it is recognised however it is cut into files.

It is recorded in short pieces, none of which crosses a blank line: the hash of each, and an anchor to find it
by. The anchor is the least of a few neighbouring shingles' hashes (winnowing), so a search looks up about one
position in eight. A piece vouches for its neighbours too, in case a later cut or edit runs through them.
"""

import hashlib
import re
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from neurons.sampling.cuts import TextRange, text_of

SENT_TABLE = """CREATE TABLE sent (
    anchor INTEGER, digest INTEGER, first INTEGER, last INTEGER, size INTEGER, anchor_at INTEGER,
    PRIMARY KEY (anchor, digest, first, last)
) WITHOUT ROWID"""
SHINGLE_BYTES = 32
WINDOW = 16
MIN_PIECE_BYTES = SHINGLE_BYTES + WINDOW - 1
MAX_PIECE_BYTES = 128  # in shorter ones, stock phrases would count as sent
MAX_LOOKUPS = 900  # older SQLite takes 999 parameters
WEIGHTS = np.frombuffer(hashlib.shake_128(b"logitnet ledger").digest(8 * SHINGLE_BYTES), "<i8") | 1
BLANK_LINES = re.compile(rb"\n(?:[^\S\n]*\n)+")

Entry = tuple[int, int, int, int, int, int]  # a row of the table


class SentText:
    """Text counts as sent if it is in one of the `known` databases, and is marked in those `written`."""

    def __init__(self, known: Sequence[sqlite3.Connection], written: Sequence[sqlite3.Connection]) -> None:
        self._known, self._written = known, written

    def mark(self, text: TextRange, start: int, end: int) -> None:
        for database in self._written:
            # Text that is sent again on purpose must not make the record grow.
            new = (
                [(start, end)]
                if database in self._known
                else SentText([database], []).unsent(text, start, end)
            )
            entries = (entry for bounds in new for entry in _entries(text, *bounds))
            database.executemany("INSERT OR IGNORE INTO sent VALUES (?, ?, ?, ?, ?, ?)", entries)

    def unsent(
        self, text: TextRange, start: int, end: int, *, neighbours: bool = True
    ) -> list[tuple[int, int]]:
        """The unsent ranges, in order. Without `neighbours`, a piece vouches only for itself."""
        free, at = [], start
        found = self._sent_near(text, start, end, neighbours) if self._known else []
        for first, last in [*sorted(found), (end, end)]:
            if at < min(first, end):
                free.append((at, min(first, end)))
            at = max(at, last)
        return free

    def _sent_near(
        self, text: TextRange, start: int, end: int, neighbours: bool
    ) -> Iterator[tuple[int, int]]:
        left = max(0, start - 2 * MAX_PIECE_BYTES)
        data = text.read(left, end + 2 * MAX_PIECE_BYTES)
        places = _anchors(data)
        anchors = list(places)
        for database in self._known:
            for some in (anchors[at : at + MAX_LOOKUPS] for at in range(0, len(anchors), MAX_LOOKUPS)):
                rows = database.execute(
                    f"SELECT * FROM sent WHERE anchor IN ({','.join('?' * len(some))})", some
                )
                for anchor, digest, first, last, size, anchor_at in rows:
                    low, high = (first, last) if neighbours else (max(first, 0), min(last, size))
                    for begin in (at - anchor_at for at in places[anchor] if at >= anchor_at):
                        if _digest(data[begin : begin + size]) == digest:
                            yield left + begin + low, left + begin + high


def stand_in(data: bytes) -> tuple[TextRange, int, int]:
    """What to mark, and to look for, in place of something that is known only as a whole."""
    name = text_of(hashlib.sha256(data).hexdigest()[:40].encode())
    return name, 0, name.size


def _entries(text: TextRange, start: int, end: int) -> Iterator[Entry]:
    left = max(0, start - MIN_PIECE_BYTES)
    data = text.read(left, end + MIN_PIECE_BYTES)
    for low, high in _paragraphs(data):
        first, last = max(low, start - left), min(high, end - left)
        if first >= last:
            continue
        if high - low < MIN_PIECE_BYTES:
            if high - low < len(data):  # for when it is read as a document; elsewhere it may be a stock line
                digest = _digest(data[low:high])
                yield digest ^ 1, digest, first - low, last - low, high - low, 0
            low, high = 0, len(data)
        count = -(-(last - first) // MAX_PIECE_BYTES)
        edges = [first + (last - first) * at // count for at in range(count + 1)]
        for at, (begin, stop) in enumerate(pairwise(edges)):
            begin = max(low, min(begin, stop - MIN_PIECE_BYTES))  # too few bytes to anchor take in others
            piece = data[begin : min(high, max(stop, begin + MIN_PIECE_BYTES))]
            anchor, anchor_at = _digest(piece), 0
            if len(piece) >= MIN_PIECE_BYTES:
                middle = (len(piece) - MIN_PIECE_BYTES) // 2
                hashes = shingles(piece[middle : middle + MIN_PIECE_BYTES])
                anchor, anchor_at = int(hashes.min()), middle + int(hashes.argmin())
            vouched = edges[max(0, at - 1)] - begin, edges[min(count, at + 2)] - begin
            yield anchor, _digest(piece), *vouched, len(piece), anchor_at


def _anchors(data: bytes) -> dict[int, list[int]]:
    """Each anchor that a piece of this text could have, with its places."""
    found = [
        (_digest(data[low:high]), low) for low, high in _paragraphs(data) if high - low < MIN_PIECE_BYTES
    ]
    if len(data) < MIN_PIECE_BYTES:
        found += [(_digest(data), 0), *((anchor ^ 1, at) for anchor, at in found)]
    else:
        hashes = shingles(data)
        windows = sliding_window_view(hashes, WINDOW)
        least = np.unique(windows.argmin(1) + np.arange(len(windows)))
        found += zip(hashes[least].tolist(), least.tolist(), strict=True)
    places: dict[int, list[int]] = {}
    for anchor, at in found:
        places.setdefault(anchor, []).append(at)
    return places


def _paragraphs(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each lies that would be a document of a text file."""
    edges = [0, *(edge for found in BLANK_LINES.finditer(data) for edge in found.span()), len(data)]
    for low, high in zip(edges[::2], edges[1::2], strict=True):
        yield low, low + len(data[low:high].rstrip())


def shingles(data: bytes) -> NDArray[np.int64]:
    return np.convolve(np.frombuffer(data, np.uint8).astype(np.int64), WEIGHTS, "valid")


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(data, digest_size=8).digest(), signed=True)
