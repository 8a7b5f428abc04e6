"""What a validator will draw in this epoch: groups of files, each with its own shuffle and cursor.

The files present when the epoch begins are one group, and each later arrival is another, so no shuffle is
ever disturbed. Files are known by their content: a new name or date changes nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from neurons.corpus.part import Part


@dataclass(frozen=True)
class FileSlice:
    """The documents from `first` of a file, as it was."""

    path: str
    digest: str  # empty once the text has gone; the share keeps its place, so that the shuffle holds
    first: int
    documents: int
    size: int


@dataclass(frozen=True)
class FileGroup:
    number: int
    shares: tuple[FileSlice, ...]
    row_bytes: int = 1
    span_bytes: int = 0
    unsent: float = 1.0  # how much of it, when it was last cut into passages

    @cached_property
    def slots(self) -> int:
        """Enough for every document to end in a part of a passage."""
        size, documents = sum(s.size for s in self.shares), sum(s.documents for s in self.shares)
        return size // self.row_bytes + documents

    @cached_property
    def _size(self) -> int:
        return sum(share.size for share in self.shares if share.digest)

    def left(self, cursor: int) -> float:
        """The share of its text that is still to come."""
        return self.unsent * (1 - cursor / self.slots)

    def bytes_left(self, cursor: int) -> float:
        return self._size * self.left(cursor)


@dataclass(frozen=True)
class EpochPlan:
    seed: int
    seed_is_secret: bool
    epoch: int = 1
    lots_made: int = 0
    lots: tuple[FileGroup, ...] = ()  # this and `shares` are the stored names

    @property
    def paths(self) -> set[str]:
        return {share.path for group in self.lots for share in group.shares}

    @property
    def digests(self) -> set[str]:
        return {share.digest for group in self.lots for share in group.shares if share.digest}

    @property
    def gone_round(self) -> set[str]:
        """The digests of the files that an earlier epoch used up."""
        first = [group for group in self.lots if group.number == 0 and self.epoch > 1]
        return {share.digest for group in first for share in group.shares if share.digest}

    def continues(self, earlier: "EpochPlan") -> bool:
        """Whether any file of an earlier plan of this epoch is still there, as it was or added to."""
        kept = any(group.number < earlier.lots_made for group in self.lots)
        return kept or not self.digests.isdisjoint(earlier.digests)


def reconcile(plan: EpochPlan, parts: Mapping[str, Part]) -> EpochPlan:
    """Drop what has gone from `parts`, which are by path, and make a group of what is new."""
    present = {part.summary.digest for part in parts.values()}
    ends: dict[str, int] = {}
    for share in (share for group in plan.lots for share in group.shares):
        ends[share.digest] = max(ends.get(share.digest, 0), share.first + share.documents)

    def follow(share: FileSlice) -> FileSlice:
        if not share.digest or share.digest in present:
            return share
        if (share.path, share.digest) not in grown:
            part, end = parts.get(share.path), ends[share.digest]
            appended = part and part.summary.documents > end and part.digest(end) == share.digest
            grown[share.path, share.digest] = part.summary.digest if part and appended else ""
        return replace(share, digest=grown[share.path, share.digest])

    grown: dict[tuple[str, str], str] = {}
    lots = [replace(group, shares=tuple(map(follow, group.shares))) for group in plan.lots]
    lots = [group for group in lots if any(share.digest for share in group.shares)]
    known = {digest: end for digest, end in ends.items() if digest in present}
    for (_, old), new in grown.items():
        known[new] = max(known.get(new, 0), ends[old])
    arrivals = []
    for path, part in parts.items():
        summary = part.summary
        if (first := known.get(summary.digest, 0)) < summary.documents:
            size = summary.size - part.entry(first)[0]
            arrivals.append(FileSlice(path, summary.digest, first, summary.documents - first, size))
            known[summary.digest] = summary.documents  # a copy of it adds nothing
    if arrivals:
        return replace(
            plan, lots_made=plan.lots_made + 1, lots=(*lots, FileGroup(plan.lots_made, tuple(arrivals)))
        )
    return replace(plan, lots=tuple(lots))


def recut(group: FileGroup, cursor: int, row_bytes: int, span_bytes: int) -> FileGroup:
    """The group in passages of another size, from its beginning. What was sent will be skipped."""
    return replace(group, row_bytes=row_bytes, span_bytes=span_bytes, unsent=group.left(cursor))
