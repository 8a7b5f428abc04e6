"""A server's own count of a comparison's challenge, against which it checks what it is asked to sign."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurons.model.tokenizer import Tokenizer
from neurons.scoring.stream import BitCounter, bucket_bits, place_bits
from protocol.errors import FailureKind, QueryError
from protocol.rpc.axon import NamedTokens
from protocol.rpc.receipts import MICROBITS, ClaimedRow
from protocol.synapse import Context

TOLERANCE_BITS = 1e-3  # a row; two machines' exp and log may differ in the last place


class _Charge(NamedTuple):
    buckets: NDArray[np.int64]
    tokens: NDArray[np.int64]
    keep: NDArray[np.bool_]
    bits: NDArray[np.float64]


class StreamSigner:
    """What was named in one stream, and what it cost."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._charges: list[_Charge] = []

    def note(self, step: NamedTokens) -> None:
        vocabulary = self._tokenizer.vocabulary
        bits = bucket_bits(step.over_buckets, step.tokens, vocabulary)
        bits += place_bits(step.over_places, step.tokens, vocabulary)
        self._charges.append(_Charge(step.buckets, step.tokens, step.keep, bits))

    async def confirm(self, contexts: Sequence[Context], claim: Sequence[ClaimedRow]) -> None:
        await asyncio.to_thread(self._confirm, contexts, claim)

    def _confirm(self, contexts: Sequence[Context], claim: Sequence[ClaimedRow]) -> None:
        counter = BitCounter([self._tokenizer.cut(row.context, row.span, row.ends_turn) for row in claim])
        if [claim[row].context for row in counter.live.tolist()] != list(contexts):
            raise _refusal("the contexts are not those that were sent")
        for charge in self._charges:
            tokens, buckets = counter.tokens, counter.tokens // self._tokenizer.vocabulary.width
            counter.charge(charge.bits)
            own = np.stack([tokens, buckets, counter.advance()])
            if not np.array_equal(own, [charge.tokens, charge.buckets, charge.keep]):
                raise _refusal("the tokens are not its own cut of the spans")
        claimed = np.array([row.microbits / MICROBITS for row in claim])
        if np.abs(claimed - counter.bits).max() > TOLERANCE_BITS:
            raise _refusal("the bits differ from its own count")


def _refusal(reason: str) -> QueryError:
    return QueryError(FailureKind.BAD_REQUEST, f"the server will not sign: {reason}")
