"""What came of asking one peer in one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from neurons.sampling.row import Row
from neurons.scoring.topk_losses import ForwardScore
from protocol.errors import FailureKind, OtherHotkey, QueryError
from protocol.vocab.segment import LACKING_BITS

SUSPECT = "suspect"
DISPLACED = "displaced"
UNANSWERED_FACTOR = 1.25

Domains = Mapping[str, slice]  # where each domain's rows lie in a challenge; without domains, all under ""


@dataclass(frozen=True)
class StreamScore:
    """A challenge whose contexts were sent. Every array is [rows], and is multiplied by their weights."""

    bits: NDArray[np.float64]  # charged for what was named
    sizes: NDArray[np.int64]  # bytes in the span
    reference: NDArray[np.float64]  # the reference's bits on the span
    unanswered: NDArray[np.float64]  # the reference's bits on the bytes that the peer left
    standard_tokens: int
    seconds: float
    domains: Domains = field(default_factory=lambda: {"": slice(None)})

    def total(self, running_ratio: float) -> NDArray[np.float64]:
        """With the unanswered bytes priced so that dropping a bad challenge never pays."""
        penalty = UNANSWERED_FACTOR * max(1.0, running_ratio) * self.unanswered
        # The cap keeps the ratio of a peer that always aborts from feeding on itself for ever.
        return np.asarray(self.bits + np.minimum(penalty, LACKING_BITS * self.sizes))


@dataclass(frozen=True)
class Failure:
    kind: str  # a FailureKind, SUSPECT or DISPLACED
    detail: str  # may hold a peer's words

    @classmethod
    def of(cls, error: QueryError) -> Self:
        return cls(DISPLACED if isinstance(error, OtherHotkey) else error.kind.value, error.detail)

    @property
    def unasked(self) -> bool:
        """Whether the peer's greeting did not offer it, so that nothing was sent."""
        return self.kind == FailureKind.NOT_OFFERED


class Answered(NamedTuple):
    """A challenge's rows as far as the peer answered them, in whole words, and its [rows] bits on them."""

    rows: Sequence[Row]
    bits: NDArray[np.float64]


@dataclass(frozen=True)
class Outcome:
    """A synapse that was not asked has neither score nor failure. An aborted stream has both."""

    forward: ForwardScore | None = None
    forward_failure: Failure | None = None
    stream: StreamScore | None = None
    stream_failure: Failure | None = None
    reached: bool = True  # false if the peer never proved who it was, and so was sent no text
    answered: Answered | None = None  # given with `stream`

    @property
    def asked_forward(self) -> bool:
        return bool(self.forward or self.forward_failure)

    @property
    def asked_stream(self) -> bool:
        return bool(self.stream or self.stream_failure)


class Synapses(NamedTuple):
    """What a peer is asked in one step."""

    forward: bool  # TextCausalLMNext and TextCausalLM
    stream: bool

    def missed(self, failure: Failure) -> Outcome:
        """The outcome for a peer that was sent none of it."""
        return Outcome(
            None, failure if self.forward else None, None, failure if self.stream else None, reached=False
        )
