"""Rows that a peer predicts far better than its others, as if it had seen them. They change no weight."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from neurons.sampling.row import Row
from neurons.scoring.paired import stands_out
from utils.log import printable

RECENT_ROWS = 256  # of a peer, shared among the domains
MEDIAN_ROWS = 32  # of a domain: the median of fewer could be that of the rows it has seen

Document = tuple[str, int]  # a file, and a number in it


@dataclass
class RecentRows:
    """A peer's latest rows in one domain, so that its skill in another is not taken for a leak."""

    bits: list[float] = field(default_factory=list)
    reference: list[float] = field(default_factory=list)
    documents: list[Document | None] = field(default_factory=list)  # None once a row is found ordinary

    def add(
        self, rows: Sequence[Row], bits: NDArray[np.float64], reference: NDArray[np.float64], domains: int
    ) -> None:
        kept = slice(-max(MEDIAN_ROWS, RECENT_ROWS // domains), None)
        sources = (row.source for row in rows)
        documents = [(printable(str(each.file)), each.number) if each else None for each in sources]
        self.bits = [*self.bits, *bits.round(1).tolist()][kept]
        self.reference = [*self.reference, *reference.round(1).tolist()][kept]
        self.documents = [*self.documents, *documents][kept]
        if self.judged:
            marks = stands_out(np.array(self.bits), np.array(self.reference))
            self.documents = [
                each if mark else None for each, mark in zip(self.documents, marks, strict=True)
            ]

    @property
    def judged(self) -> int:
        """Its rows, once they are enough."""
        return len(self.bits) if len(self.bits) >= MEDIAN_ROWS else 0

    @property
    def standouts(self) -> list[Document]:
        """The document of each row that stands out."""
        return list(filter(None, self.documents)) if self.judged else []

    @property
    def usual_ratio(self) -> float:
        """Of its bits to the reference's, on the other rows. It needs to be `judged`."""
        ordinary = [document is None for document in self.documents]
        return float(np.sum(self.bits, where=ordinary) / max(1.0, np.sum(self.reference, where=ordinary)))
