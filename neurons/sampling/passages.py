"""A shuffled walk over the passages of a plan. It depends on the text and the seed, never on the files."""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from neurons.corpus.document import Document
from neurons.corpus.part import Part
from neurons.sampling.cuts import TextRange
from neurons.sampling.plan import EpochPlan, FileGroup
from neurons.sampling.sent import MIN_PIECE_BYTES, SentText
from utils.shuffle import SeededRandom, Shuffle

Parts = Mapping[str, tuple[Path, Part]]  # by digest, each with its file


@dataclass(frozen=True)
class Passage:
    document: TextRange
    start: int
    end: int
    file: Path
    number: int  # of the document in its file, from 0
    exchange: Document | None = None  # the whole document, if only its answers are to be scored

    def read(self) -> bytes:
        return self.document.read(self.start, self.end)


class _Grid:
    """A group's passages by number. Document d, at byte b of the group, begins at slot b // row_bytes + d."""

    def __init__(self, group: FileGroup, plan: EpochPlan, parts: Parts, as_text: bool) -> None:
        self.group, self._parts, self._as_text = group, parts, as_text
        labels = (plan.epoch, group.number, group.row_bytes)
        self._shuffle = Shuffle(group.slots, plan.seed, *labels)
        self._random = SeededRandom(plan.seed, "edges", *labels)
        self._bytes = [0, *accumulate(share.size for share in group.shares)]
        self._documents = [0, *accumulate(share.documents for share in group.shares)]

    def passage(self, cursor: int) -> Passage | None:
        slot, row_bytes = self._shuffle[cursor], self.group.row_bytes
        shares = range(len(self.group.shares))
        at = bisect.bisect(shares, slot, key=lambda s: self._bytes[s] // row_bytes + self._documents[s]) - 1
        share = self.group.shares[at]
        if not share.digest:
            return None
        file, part = self._parts[share.digest]
        shift = self._bytes[at] - part.entry(share.first)[0]

        def first_slot(index: int) -> int:
            return (part.entry(share.first + index)[0] + shift) // row_bytes + self._documents[at] + index

        index = bisect.bisect(range(share.documents), slot, key=first_slot) - 1
        start, end, prompt_chars, is_short = part.entry(share.first + index)
        if is_short:
            return None
        document, place = TextRange(part.read, start, end - start), slot - first_slot(index)
        if not self._as_text and (prompt_chars or part.turns(share.first + index)):
            whole = Passage(document, 0, document.size, file, share.first + index)
            return None if place else replace(whole, exchange=part.document(whole.number))
        edges = self._edge(document, place, slot), self._edge(document, place + 1, slot + 1)
        return Passage(document, *edges, file, share.first + index)

    def _edge(self, document: TextRange, place: int, slot: int) -> int:
        """Both edges of a passage move secretly by an eighth of a span, so its end cannot be foreseen."""
        if place == 0:
            return 0
        play = self.group.span_bytes / 8
        target = round(place * self.group.row_bytes + play * (2 * self._random.uniform(slot) - 1))
        return document.size if target >= document.size - play - 1 else document.cut(target)


def walk(
    plan: EpochPlan, cursors: dict[int, int], parts: Parts, sent: SentText, *, as_text: bool
) -> Iterator[Passage]:
    """Exchanges, and passages that have not been sent, moving `cursors` on. The caller marks what it uses."""
    grids = [
        _Grid(group, plan, parts, as_text)
        for group in plan.lots
        if group.bytes_left(cursors.get(group.number, 0))
    ]
    random = SeededRandom(plan.seed, "lots", plan.epoch)
    while grids:
        weights = list(accumulate(grid.group.bytes_left(cursors.get(grid.group.number, 0)) for grid in grids))
        grid = grids[bisect.bisect_left(weights, weights[-1] * random.uniform(sum(cursors.values())))]
        group, found = grid.group, None
        while not found and (cursor := cursors.get(group.number, 0)) < group.slots:
            cursors[group.number] = cursor + 1
            found = grid.passage(cursor)
            if found and not found.exchange:
                found = unsent_part(found, sent, scrap_bytes(group.row_bytes))
        if cursors[group.number] == group.slots:
            grids.remove(grid)
        if found:
            yield found


def scrap_bytes(row_bytes: int) -> int:
    """Less of a document than this is not worth a row."""
    return max(1, min(MIN_PIECE_BYTES, row_bytes // 2))


def unsent_part(passage: Passage, sent: SentText, least: int) -> Passage | None:
    """Its longest unsent stretch, unless that is a scrap. A whole document is never a scrap."""
    if not (free := sent.unsent(passage.document, passage.start, passage.end)):
        return None
    start, end = max(free, key=lambda pair: pair[1] - pair[0])
    if (start, end) != (passage.start, passage.end):
        start, end = passage.document.within(start, end)
    whole = end - start == passage.document.size
    return replace(passage, start=start, end=end) if whole or end - start >= least else None
