"""Bits per byte: what it costs a model to write a corpus down, comparable across tokenizers."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import islice
from operator import add

from neurons.corpus.examples import Examples
from neurons.model.backend import Backend
from neurons.sampling.row import Row, response_row, responses
from neurons.scoring.bits import bits
from neurons.scoring.stream import Cost
from protocol.vocab.segment import LACKING_BITS
from utils.jobs import finish
from utils.progress import ProgressBar

DOCUMENTS_AT_ONCE = 32


@dataclass(frozen=True)
class Total:
    """The code length of some documents, or of their responses where they have those."""

    bytes: int = 0
    tokens: int = 0
    token_bits: float = 0.0
    lacking: int = 0  # the bytes that no token covers, and the turns that none ends
    answers: int = 0

    @classmethod
    def of(cls, row: Row, cost: Cost) -> "Total":
        paid = cost.bits[~cost.lacking]
        return cls(
            len(row.span.encode()),
            len(paid),
            float(paid.sum()),
            int(cost.lacking.sum()),
            int(row.kind == "answer"),
        )

    @property
    def bpb(self) -> float | None:
        return (self.token_bits + LACKING_BITS * self.lacking) / self.bytes if self.bytes else None

    @property
    def loss(self) -> float | None:
        return self.token_bits * math.log(2) / self.tokens if self.tokens else None

    def report(self) -> dict[str, float | None]:
        counts = {
            "bytes": self.bytes,
            "tokens": self.tokens,
            "lacking_bytes": self.lacking,
            "answers": self.answers,
        }
        return {"bpb": self.bpb, "loss": self.loss, **counts}

    def __add__(self, other: "Total") -> "Total":
        return Total(*map(add, astuple(self), astuple(other)))


def totals(model: Backend, documents: Examples) -> Iterator[Total]:
    """One for each document, in order. One with nothing to predict never reaches the model."""
    rest, done = iter(documents), 0
    with ProgressBar(len(documents)) as bar:
        while group := list(islice(rest, DOCUMENTS_AT_ONCE)):
            rows = [[response_row(document, start) for start in responses(document)] for document in group]
            costs = iter(finish(bits(model, [row for own in rows for row in own])))
            yield from (sum((Total.of(row, next(costs)) for row in own), Total()) for own in rows)
            done += len(group)
            bar.update(done, f"Document {done:,}/{len(documents):,}")
