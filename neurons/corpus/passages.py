"""A shuffled walk over the passages of a plan. It depends on the text and the seed, never on the files."""

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from neurons.corpus.cuts import Text
from neurons.corpus.epochs import Dice, Shuffle
from neurons.corpus.ledger import MIN_PIECE_BYTES, Ledger
from neurons.corpus.part import Part
from neurons.corpus.plan import Lot, Plan


@dataclass(frozen=True)
class Passage:
    document: Text
    start: int
    end: int

    def read(self) -> bytes:
        return self.document.read(self.start, self.end)


class _Grid:
    """A lot's passages by number. Document d, at byte b of the lot, begins at slot b // row_bytes + d."""

    def __init__(self, lot: Lot, plan: Plan, parts: Mapping[str, Part]) -> None:
        self.lot, self._parts = lot, parts
        labels = (plan.epoch, lot.number, lot.row_bytes)
        self._shuffle = Shuffle(lot.slots, plan.seed, *labels)
        self._dice = Dice(plan.seed, "edges", *labels)
        self._bytes = [0, *accumulate(share.size for share in lot.shares)]
        self._documents = [0, *accumulate(share.documents for share in lot.shares)]

    def passage(self, cursor: int) -> Passage | None:
        slot, row_bytes = self._shuffle[cursor], self.lot.row_bytes
        shares = range(len(self.lot.shares))
        at = bisect.bisect(shares, slot, key=lambda s: self._bytes[s] // row_bytes + self._documents[s]) - 1
        share = self.lot.shares[at]
        if not share.digest:
            return None
        part = self._parts[share.digest]
        shift = self._bytes[at] - part.entry(share.first)[0]

        def first_slot(index: int) -> int:
            return (part.entry(share.first + index)[0] + shift) // row_bytes + self._documents[at] + index

        index = bisect.bisect(range(share.documents), slot, key=first_slot) - 1
        start, end, _, is_short = part.entry(share.first + index)
        if is_short:
            return None
        document, place = Text(part.read, start, end - start), slot - first_slot(index)
        return Passage(document, self._edge(document, place, slot), self._edge(document, place + 1, slot + 1))

    def _edge(self, document: Text, place: int, slot: int) -> int:
        """Both edges of a passage move secretly by an eighth of a span, so its end cannot be foreseen."""
        if place == 0:
            return 0
        play = self.lot.span_bytes / 8
        target = round(place * self.lot.row_bytes + play * (2 * self._dice.uniform(slot) - 1))
        return document.size if target >= document.size - play - 1 else document.cut(target)


def walk(plan: Plan, cursors: dict[int, int], parts: Mapping[str, Part], ledger: Ledger) -> Iterator[Passage]:
    """Passages that the ledger lacks, moving `cursors` on. The caller marks what it uses of each."""
    grids = [_Grid(lot, plan, parts) for lot in plan.lots if lot.bytes_left(cursors.get(lot.number, 0))]
    dice = Dice(plan.seed, "lots", plan.epoch)
    while grids:
        weights = list(accumulate(grid.lot.bytes_left(cursors.get(grid.lot.number, 0)) for grid in grids))
        grid = grids[bisect.bisect_left(weights, weights[-1] * dice.uniform(sum(cursors.values())))]
        lot, found = grid.lot, None
        while not found and (cursor := cursors.get(lot.number, 0)) < lot.slots:
            cursors[lot.number] = cursor + 1
            found = _unsent(grid.passage(cursor), ledger, scrap_bytes(lot.row_bytes))
        if cursors[lot.number] == lot.slots:
            grids.remove(grid)
        if found:
            yield found


def scrap_bytes(row_bytes: int) -> int:
    """Less of a document than this is not worth a row."""
    return max(1, min(MIN_PIECE_BYTES, row_bytes // 2))


def _unsent(passage: Passage | None, ledger: Ledger, least: int) -> Passage | None:
    """Its longest unsent stretch, unless that is a scrap. A whole document is never a scrap."""
    if not passage or not (free := ledger.unsent(passage.document, passage.start, passage.end)):
        return None
    start, end = max(free, key=lambda pair: pair[1] - pair[0])
    if (start, end) != (passage.start, passage.end):
        start, end = passage.document.within(start, end)
    whole = end - start == passage.document.size
    return Passage(passage.document, start, end) if whole or end - start >= least else None
