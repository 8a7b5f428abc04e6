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
from neurons.model.backend import IMPOSSIBLE, Backend, require_finite
from protocol.errors import FailureKind, QueryError
from protocol.synapse import MAX_STREAM_TOKENS, Context
from utils.jobs import Job, once

SOFTMAX_ROWS = 8  # at once, so that they stay in a CPU's cache
LONG_ROW_TOKENS = 1_024

Message = NDArray[np.float16]


class ServerStream(Request):
    """A request whose tokens its caller supplies. `start`, `within`, `advance` and `close` are the axon's."""

    tokens_left = MAX_STREAM_TOKENS

    def __init__(
        self, model: Backend, scheduler: Scheduler, contexts: abc.Sequence[Context], stake: float
    ) -> None:
        super().__init__(model, stake, model.window)
        self._scheduler, self._contexts = scheduler, contexts
        self._buckets: Future[Message] = Future()

    async def start(self) -> Message:
        """The log-probability of each bucket: [live rows, buckets]."""
        await self._scheduler.worker.run(self._open(), self.rank)
        return await asyncio.wrap_future(self._buckets)

    async def within(self, buckets: NDArray[np.int64]) -> Message:
        """The log-probability of each place, given each row's bucket: [live rows, width].

        It needs only the logits at hand, so on a CPU it does not wait for another stream's long pass.
        """
        if self.model.device.type == "cpu":
            return self._places(buckets)
        return await self._scheduler.worker.run(once(lambda: self._places(buckets)), self.rank)

    async def advance(self, tokens: NDArray[np.int64], keep: NDArray[np.bool_]) -> Message:
        """End the rows that are not kept, and feed each of the others its token."""
        self._buckets = Future()
        await self._scheduler.worker.run(once(lambda: self._feed(tokens, keep)), URGENT)
        return await asyncio.wrap_future(self._buckets)

    def close(self) -> None:
        self._scheduler.worker.post(once(self._close), URGENT)

    @torch.inference_mode()
    def predicted(self) -> None:
        vocabulary, rows, sums = self.model.tokenizer.vocabulary, self._logits, []
        whole = (vocabulary.buckets - 1) * vocabulary.width
        for start in range(0, len(rows), SOFTMAX_ROWS):
            shares = torch.stack(rows[start : start + SOFTMAX_ROWS])
            torch.softmax(shares, -1, out=shares)
            full = shares[:, :whole].unflatten(1, (-1, vocabulary.width)).sum(-1)
            sums.append(torch.cat([full, shares[:, whole:].sum(-1, True)], 1))
        totals = torch.cat(sums).clamp_min(1e-37).log().cpu()  # the turn's one transfer from a GPU
        require_finite(totals)
        with suppress(InvalidStateError):  # the caller has gone
            self._buckets.set_result(totals.half().numpy())

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self._buckets.set_exception(error)

    @property
    def _logits(self) -> list[torch.Tensor]:
        return [each.logits for each in self.sequences if each.logits is not None]

    def _places(self, buckets: NDArray[np.int64]) -> Message:
        """In numpy, since torch would start a second team of threads."""
        vocabulary = self.model.tokenizer.vocabulary
        width, starts = vocabulary.width, (buckets * vocabulary.width).tolist()
        parts = torch.cat(
            [row[start : start + width] for row, start in zip(self._logits, starts, strict=True)]
        )
        logits = np.full((len(buckets), width), -np.inf, np.float32)
        logits[np.arange(width) < vocabulary.places(buckets)[:, None]] = np.nan_to_num(
            parts.cpu().numpy(), neginf=IMPOSSIBLE
        )
        logits -= logits.max(1, keepdims=True)
        with np.errstate(over="ignore"):  # to -inf, which is a probability of 0
            return np.asarray(logits - np.log(np.exp(logits).sum(1, keepdims=True)), np.float16)

    def _open(self) -> Job[None]:
        model, rows = self.model, []
        for context in self._contexts:
            rows.append(model.newest(model.read(context), self.window))
            if len(rows) % 32 == 0 or len(rows[-1]) > LONG_ROW_TOKENS:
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
        self._scheduler.schedule()
