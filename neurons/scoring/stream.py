"""The caller's side of TextCausalLMStream: naming each token, and charging for it in bits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from protocol.rpc.dendrite import Stream
from protocol.synapse import Context, Vocabulary, context_quota, quota_bytes
from protocol.vocab.segment import LACKING, LACKING_BITS, Segment

EPSILON = 1e-6


def message_bits(
    log_probabilities: NDArray[np.float16], named: NDArray[np.int64], choices: NDArray[np.int64]
) -> NDArray[np.float64]:
    """The cost of entry `named` [rows] of a message [rows, n], whose first `choices` [rows] entries count.

    Renormalising here is what makes any message a distribution, whatever the peer sent.
    """
    real = np.arange(log_probabilities.shape[1]) < choices[:, None]
    scores = np.where(real, log_probabilities.astype(np.float64).clip(min=-1e5), -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return floored_bits(weights[np.arange(len(named)), named] / weights.sum(1), choices)


def floored_bits(probability: NDArray[np.float64], choices: NDArray[np.int64]) -> NDArray[np.float64]:
    """A little of the mass is spread over all the choices, so that none costs without limit."""
    return np.asarray(-np.log2((1 - EPSILON) * probability + EPSILON / choices))


def bucket_bits(
    message: NDArray[np.float16], tokens: NDArray[np.int64], vocabulary: Vocabulary
) -> NDArray[np.float64]:
    return message_bits(message, tokens // vocabulary.width, np.full(len(tokens), vocabulary.buckets))


def place_bits(
    message: NDArray[np.float16], tokens: NDArray[np.int64], vocabulary: Vocabulary
) -> NDArray[np.float64]:
    return message_bits(message, tokens % vocabulary.width, vocabulary.places(tokens // vocabulary.width))


class Cost(NamedTuple):
    """What a span costs, segment by segment."""

    lengths: NDArray[np.int64]  # bytes
    bits: NDArray[np.float64]
    lacking: NDArray[np.bool_]  # which are bytes that no token covers

    @classmethod
    def of(cls, segments: Sequence[Segment], token_bits: NDArray[np.float64]) -> "Cost":
        tokens, lengths = np.array(segments, np.int64).reshape(-1, 2).T
        bits = np.full(len(segments), LACKING_BITS)
        bits[tokens != LACKING] = token_bits
        return cls(lengths, bits, tokens == LACKING)


class BitCounter:
    """A challenge under way: the token that each live row names next, and what is charged so far."""

    def __init__(self, rows: Sequence[Sequence[Segment]]) -> None:
        self.sizes = np.array([sum(segment.length for segment in row) for row in rows])
        self._counts = np.array([sum(segment.token != LACKING for segment in row) for row in rows])
        self._tokens = np.zeros((len(rows), self._counts.max()), np.int64)
        self._starts = np.repeat(self.sizes[:, None], self._counts.max() + 1, axis=1)
        for at, row in enumerate(rows):
            tokens, lengths = np.array(row).T
            self._tokens[at, : self._counts[at]] = tokens[tokens != LACKING]
            self._starts[at, : self._counts[at]] = (lengths.cumsum() - lengths)[tokens != LACKING]
        self._rows, self._named = rows, 0
        self._token_bits = np.zeros(self._tokens.shape)
        self.bits = LACKING_BITS * (np.array([len(row) for row in rows]) - self._counts)
        self.live = np.flatnonzero(self._counts)

    @property
    def tokens(self) -> NDArray[np.int64]:
        return np.asarray(self._tokens[self.live, self._named])

    @property
    def answered(self) -> NDArray[np.int64]:
        """How many bytes of each row's span are paid for."""
        return self._starts[:, self._named]

    @property
    def turns(self) -> int:
        """The round trips that all of it takes."""
        return 2 * int(self._counts.max()) + 2

    def stream_size(self, vocabulary: Vocabulary, contexts: Sequence[Context]) -> int:
        """What playing all of it takes from a quota."""
        named = [vocabulary.tokens[token] for row in self._rows for token, _ in row if token != LACKING]
        return quota_bytes(named) + context_quota(contexts)

    def charge(self, bits: NDArray[np.float64]) -> None:
        self.bits[self.live] += bits
        self._token_bits[self.live, self._named] += bits

    def cost(self, row: int) -> Cost:
        """Past what is `answered`, a token has 0 bits."""
        return Cost.of(self._rows[row], self._token_bits[row, : self._counts[row]])

    def advance(self) -> NDArray[np.bool_]:
        """Move past the tokens just charged. Gives which of the live rows go on."""
        self._named += 1
        keep: NDArray[np.bool_] = self._counts[self.live] > self._named
        self.live = self.live[keep]
        return keep


async def play(
    stream: Stream,
    vocabulary: Vocabulary,
    contexts: Sequence[Context],
    counter: BitCounter,
    progress: Callable[[float], None] = lambda _: None,
) -> None:
    """Name every token of the rows. Each prediction is charged before its answer is revealed."""
    if not len(counter.live):
        return
    message = await stream.start([contexts[row] for row in counter.live.tolist()])
    while len(counter.live):
        tokens = counter.tokens
        counter.charge(bucket_bits(message, tokens, vocabulary))
        counter.charge(place_bits(await stream.within(tokens // vocabulary.width), tokens, vocabulary))
        message = await stream.advance(tokens, counter.advance())
        progress(counter.answered.sum() / counter.sizes.sum())
