"""The axon's service: each call becomes a job for the worker, or a request for the scheduler."""

import contextlib
import time
from collections.abc import Sequence

from neurons.config.common import Choices
from neurons.engine.scheduler import Scheduler, cache_limit
from neurons.engine.worker import URGENT, Worker
from neurons.model.backend import Backend
from neurons.scoring.questions import Answerer
from neurons.server.generation.service import GenerationService
from neurons.server.receipts import StreamSigner
from neurons.server.responder import Responder
from neurons.server.stream import ServerStream
from protocol.rpc.quiz import Shares
from protocol.synapse import Asked, Capacity, Context, Method, Query, Reply
from utils.jobs import Job

DEFAULT_ROWS, DEFAULT_PASSES = 16, 75  # a default stream costs about this many passes of a token a row
USUAL_TOKENS = 256  # in a row, over which its recurrent state is spread


class ModelService:
    """A model under the name that it is declared by."""

    def __init__(
        self,
        name: str,
        model: Backend,
        worker: Worker,
        cache_bytes: int | None = None,
        choices: Choices = "auto",
    ) -> None:
        self.model, self.vocabulary, self._worker = name, model.tokenizer.vocabulary, worker
        self.responder = Responder(model)
        self.scheduler = Scheduler(worker, cache_bytes or cache_limit(model))
        self.generator = GenerationService(model, self.scheduler)
        self._answerer, self._pass_seconds = Answerer(model, choices), 0.0

    @property
    def capacity(self) -> Capacity:
        """Rounded, since an exact figure would give away the model's shape."""
        model = self.responder.model
        tokens = max(1, self.scheduler.limit * USUAL_TOKENS // max(1, model.cache_bytes(1, USUAL_TOKENS)))
        unit = 1 << max(0, tokens.bit_length() - 3)
        return Capacity(tokens // unit * unit, model.window, self._pass_seconds / DEFAULT_ROWS)

    def swap(self, model: Backend) -> None:
        """Serve other weights, with the same tokenizer. Work that has begun keeps those it began with."""
        self.responder.model = self.generator.model = self._answerer.model = model

    async def forward(self, query: Query, stake: float) -> Reply:
        return await self._worker.run(self.responder.forward(query), stake)

    async def answer(self, questions: Sequence[Asked], stake: float) -> tuple[Method, Shares]:
        return await self._worker.run(self._answerer.sheet(questions), stake)

    def stream(self, contexts: Sequence[Context], stake: float) -> ServerStream:
        return ServerStream(self.responder.model, self.scheduler, contexts, stake)

    async def stream_seconds(self) -> float:
        """A rough cost of a default stream, from the quicker of two passes."""
        model = self.responder.model

        def timed() -> Job[float]:
            began = time.monotonic()
            with contextlib.suppress(Exception):  # a broken model fails by name when it is asked
                yield from model.prefill([model.begin([])] * DEFAULT_ROWS, 2)
            return time.monotonic() - began

        self._pass_seconds = min([await self._worker.run(timed(), URGENT) for _ in range(2)])
        return DEFAULT_PASSES * self._pass_seconds

    def signer(self) -> StreamSigner:
        return StreamSigner(self.responder.model.tokenizer)
