"""The server's side of TextCausalLMStream: predictions in its own tokens, a bucket and then a place."""

import asyncio
from collections import abc
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from neurons.engine.scheduler import Scheduler
from neurons.engine.sequence import Request, Sequence
from neurons.engine.worker import URGENT
from neurons.model.backend import Backend, bucket_logits, require_finite
from protocol.errors import FailureKind, QueryError
from protocol.synapse import MAX_STREAM_TOKENS
from utils.jobs import Job, once

Message = NDArray[np.float16]


class ServerStream(Request):
    """A request whose tokens its caller supplies. `start`, `within`, `advance` and `close` are the axon's."""

    tokens_left = MAX_STREAM_TOKENS

    def __init__(
        self, model: Backend, scheduler: Scheduler, contexts: abc.Sequence[str], stake: float
    ) -> None:
        super().__init__(model, stake, model.window)
        self._scheduler, self._contexts = scheduler, contexts
        self._buckets: Future[Message] = Future()
        self._logits = torch.empty(0)

    async def start(self) -> Message:
        """The log-probability of each bucket: [live rows, buckets]."""
        await self._scheduler.worker.run(self._open(), self.rank)
        return await asyncio.wrap_future(self._buckets)

    async def within(self, buckets: NDArray[np.int64]) -> Message:
        """The log-probability of each place, given each row's bucket: [live rows, width]."""

        def places() -> Message:
            logits = bucket_logits(self._logits, torch.from_numpy(buckets), self.model.tokenizer.vocabulary)
            return _halves(logits.log_softmax(-1))

        return await self._scheduler.worker.run(once(places), self.rank)

    async def advance(self, tokens: NDArray[np.int64], keep: NDArray[np.bool_]) -> Message:
        """End the rows that are not kept, and feed each of the others its token."""
        self._buckets = Future()
        await self._scheduler.worker.run(once(lambda: self._feed(tokens, keep)), URGENT)
        return await asyncio.wrap_future(self._buckets)

    def close(self) -> None:
        self._scheduler.worker.post(once(self._close), URGENT)

    @torch.inference_mode()
    def predicted(self) -> None:
        vocabulary = self.model.tokenizer.vocabulary
        self._logits = torch.stack([each.logits for each in self.sequences if each.logits is not None])
        shares, whole = self._logits.softmax(-1), (vocabulary.buckets - 1) * vocabulary.width
        sums = [
            shares[:, :whole].unflatten(1, (-1, vocabulary.width)).sum(-1),
            shares[:, whole:].sum(-1, True),
        ]
        totals = torch.cat(sums, 1).clamp_min(1e-37).log()
        require_finite(totals)
        with suppress(InvalidStateError):  # the caller has gone
            self._buckets.set_result(_halves(totals.log_softmax(-1)))

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self._buckets.set_exception(error)

    def _open(self) -> Job[None]:
        model, rows = self.model, []
        for context in self._contexts:
            rows.append(model.newest(model.read(context), self.window))
            if len(rows) % 32 == 0:
                yield
        self._require_room(sum(model.cache_bytes(1, len(row)) for row in rows))
        self.sequences = [Sequence(self, row) for row in rows]
        self._scheduler.add(self)

    def _feed(self, tokens: NDArray[np.int64], keep: NDArray[np.bool_]) -> None:
        self.end([sequence for sequence, kept in zip(self.sequences, keep, strict=True) if not kept])
        longest = max(len(sequence.tokens) for sequence in self.sequences)
        self._require_room(self.model.cache_bytes(1, min(longest + 1, self.window)))
        for sequence, token in zip(self.sequences, self.model.feedable(tokens[keep].tolist()), strict=True):
            sequence.append(token)
        self._scheduler.schedule()

    def _require_room(self, size: int) -> None:
        """Only what would not fit even an idle server is refused."""
        if size > (limit := self._scheduler.limit):
            detail = f"the stream would pass the {limit >> 20:,} MiB that the server may cache"
            raise QueryError(FailureKind.BUSY, detail)

    def _close(self) -> None:
        self.end()
        self._logits = torch.empty(0)
        self._scheduler.schedule()


def _halves(values: torch.Tensor) -> Message:
    return values.half().cpu().numpy()
