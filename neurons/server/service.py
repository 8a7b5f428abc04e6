"""The axon's service: each call becomes a job for the worker."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from neurons.engine.worker import URGENT, Worker
from neurons.model.backend import Backend
from neurons.server.batching import StepBatcher
from neurons.server.generation.service import GenerationService
from neurons.server.receipts import StreamWitness
from neurons.server.responder import Responder
from neurons.server.stream import ServerStream
from protocol.synapse import Query, Reply
from utils.jobs import Job, once

DEFAULT_ROWS, DEFAULT_PASSES = 16, 75  # a default stream costs about this many passes of a token a row


class ModelService:
    def __init__(self, model: str, responder: Responder, worker: Worker) -> None:
        self.model = model
        self.vocabulary = responder.vocabulary
        self._responder = responder
        self._worker = worker
        self._batchers = _batchers(responder.model, worker)
        # A budget of its own, so that no answer ever holds the cache that a challenge needs.
        self.generator = GenerationService(responder.model, responder.budget.limit // 2, worker)

    def swap(self, model: Backend) -> None:
        """Serve other weights from now on. Work that has begun keeps those it began with."""
        responder = Responder(model)
        responder.budget, responder.observe = self._responder.budget, self._responder.observe
        self._responder, self._batchers = responder, _batchers(model, self._worker)
        self.generator.swap(model)

    async def forward(self, query: Query, stake: float) -> Reply:
        return await self._worker.run(self._responder.forward(query), stake)

    def stream(self, contexts: Sequence[str], stake: float) -> "_Predictor":
        batcher = self._batchers.get(stake > 0)
        return _Predictor(self._responder.open_stream(contexts), self._worker, batcher, stake)

    async def stream_seconds(self) -> float:
        """A rough cost of a default stream, from the quicker of two passes."""
        model = self._responder.model

        def timed() -> Job[float]:
            began = time.monotonic()
            with contextlib.suppress(Exception):  # a broken model fails by name when it is asked
                yield from model.prefill([model.begin([])] * DEFAULT_ROWS, 2)
            return time.monotonic() - began

        return DEFAULT_PASSES * min([await self._worker.run(timed(), URGENT) for _ in range(2)])

    def witness(self) -> StreamWitness:
        return StreamWitness(self._responder.model.tokenizer)


def _batchers(model: Backend, worker: Worker) -> dict[bool, StepBatcher]:
    """By whether the callers have stake: a stranger's rows must not slow a validator's steps."""
    return {staked: StepBatcher(model, worker) for staked in (False, True) if model.shares_steps}


class _Predictor:
    _stream: ServerStream

    def __init__(
        self, opening: Job[ServerStream], worker: Worker, batcher: StepBatcher | None, stake: float
    ) -> None:
        self._opening = opening
        self._batcher = batcher
        self._worker = worker
        self._stake = stake

    async def start(self) -> NDArray[np.float16]:
        def job() -> Job[NDArray[np.float16]]:
            self._stream = yield from self._opening
            return self._stream.buckets()

        return await self._worker.run(job(), self._stake)

    async def within(self, buckets: NDArray[np.int64]) -> NDArray[np.float16]:
        return await self._worker.run(once(lambda: self._stream.within(buckets)), self._stake)

    async def advance(self, tokens: NDArray[np.int64], keep: NDArray[np.bool_]) -> NDArray[np.float16]:
        def buckets_after(work: Job[None]) -> Job[NDArray[np.float16]]:
            yield from work
            return self._stream.buckets()

        if not self._batcher:
            return await self._worker.run(buckets_after(self._stream.advance(tokens, keep)), self._stake)
        buckets = await self._batcher.advance(self._stream, tokens, keep, self._stake)
        if buckets is None:
            return await self._worker.run(buckets_after(self._stream.prefill()), self._stake)
        return buckets

    def close(self) -> None:
        if self._batcher and hasattr(self, "_stream"):
            self._batcher.forget(self._stream)

        def free() -> None:
            self._opening.close()
            if hasattr(self, "_stream"):
                self._stream.close()

        # On the worker, which may be in the middle of this stream's slice.
        self._worker.post(once(free), URGENT)
