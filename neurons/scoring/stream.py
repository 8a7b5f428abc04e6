"""The caller's side of TextCausalLMStream: naming each token, and charging for it in bits."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from protocol.rpc.dendrite import Stream
from protocol.synapse import Vocabulary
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
    probability = weights[np.arange(len(named)), named] / weights.sum(1)
    return np.asarray(-np.log2((1 - EPSILON) * probability + EPSILON / choices))


class BitCounter:
    """A challenge under way: the token that each live row names next, and what is charged so far."""

    def __init__(self, rows: Sequence[Sequence[Segment]]) -> None:
        self.sizes = np.array([sum(piece.length for piece in row) for row in rows])
        self._counts = np.array([sum(piece.token != LACKING for piece in row) for row in rows])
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

    def charge(self, bits: NDArray[np.float64]) -> None:
        self.bits[self.live] += bits
        self._token_bits[self.live, self._named] += bits

    def paid(self, row: int) -> dict[int, float]:
        """At the end of each piece that is paid for, the bytes so far and the bits that they cost."""
        token_bits, answered = iter(self._token_bits[row].tolist()), self.answered[row]
        size, bits, paid = 0, 0.0, {}
        for piece in self._rows[row]:
            size += piece.length
            if size > answered:
                break
            bits += LACKING_BITS if piece.token == LACKING else next(token_bits)
            paid[size] = bits
        return paid

    def advance(self) -> NDArray[np.bool_]:
        """Move past the tokens just charged. Gives which of the live rows go on."""
        self._named += 1
        keep: NDArray[np.bool_] = self._counts[self.live] > self._named
        self.live = self.live[keep]
        return keep


async def play(stream: Stream, vocabulary: Vocabulary, contexts: Sequence[str], counter: BitCounter) -> None:
    """Name every token of the rows. Each prediction is charged before its answer is revealed."""
    if not len(counter.live):
        return
    message = await stream.start([contexts[row] for row in counter.live.tolist()])
    while len(counter.live):
        tokens = counter.tokens
        buckets, places = np.divmod(tokens, vocabulary.width)
        counter.charge(message_bits(message, buckets, np.full(len(tokens), vocabulary.buckets)))
        sizes = np.minimum(vocabulary.width, len(vocabulary.tokens) - buckets * vocabulary.width)
        counter.charge(message_bits(await stream.within(buckets), places, sizes))
        message = await stream.advance(tokens, counter.advance())
