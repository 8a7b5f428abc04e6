"""What only the referee knows of a comparison: each row's text and place, and what each token cost."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neurons.sampling.row import Row
from neurons.scoring.stream import Cost


@dataclass(frozen=True)
class Detail:
    row: Row
    bits: Mapping[str, float]  # by entrant's name
    costs: Mapping[str, Cost]  # empty unless they were asked for
    standout: Sequence[str]  # the entrants for which it stands out

    @property
    def document(self) -> tuple[str, int]:
        """Its file, and its number there."""
        assert self.row.source
        return str(self.row.source.file), self.row.source.number

    def line(self) -> str:
        row, (source, document) = self.row, self.document
        place = {"source": source, "document": document, "domain": row.domain or None}
        figures = {"bytes": len(row.span.encode()), "bits": self.bits, "standout": self.standout}
        return (
            json.dumps(place | {"text": row.span} | figures | {"stratum": row.stratum, "weight": row.weight})
            + "\n"
        )


class DocumentGap(NamedTuple):
    document: tuple[str, int]
    rows: int
    bits: float  # that the first of a pair saves on them
    bytes: int


def standout_documents(details: Sequence[Detail], name: str) -> list[tuple[tuple[str, int], int]]:
    """With how many such rows each has, the most first."""
    return Counter(each.document for each in details if name in each.standout).most_common()


def by_document(details: Sequence[Detail], first: str, second: str) -> list[DocumentGap]:
    """Those in which the two differ by the most bits come first."""
    gaps: dict[tuple[str, int], DocumentGap] = {}
    for each, saved in by_row(details, first, second):
        _, rows, bits, size = gaps.get(each.document, (None, 0, 0.0, 0))
        gaps[each.document] = DocumentGap(
            each.document, rows + 1, bits + saved, size + len(each.row.span.encode())
        )
    return sorted(gaps.values(), key=lambda gap: -abs(gap.bits))


def by_row(details: Sequence[Detail], first: str, second: str) -> list[tuple[Detail, float]]:
    """With the bits that the first saves on each, the most first."""
    saved = [
        (each, each.bits[second] - each.bits[first])
        for each in details
        if {first, second} <= each.bits.keys()
    ]
    return sorted(saved, key=lambda pair: -pair[1])


def by_token(detail: Detail, first: str, second: str) -> Iterator[tuple[str, float]]:
    """The span, cut where both end a token, with the bits that the first saves on each part.

    The end of a turn is a last part with no text.
    """
    data = detail.row.span.encode()
    ours, theirs = (
        dict(zip(cost.lengths.cumsum().tolist(), np.cumsum(cost.bits, dtype=float).tolist(), strict=True))
        for cost in (detail.costs[first], detail.costs[second])
    )
    start, before = 0, 0.0
    for end in sorted(ours.keys() & theirs.keys() - {0}):
        if end >= len(data) or data[end] & 0xC0 != 0x80:  # not within a character
            yield data[start:end].decode(), theirs[end] - ours[end] - before
            start, before = end, theirs[end] - ours[end]
