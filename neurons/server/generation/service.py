"""The axon's Generate and Tokenize, as jobs for the worker."""

import asyncio
import contextlib
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from neurons.engine.scheduler import Scheduler
from neurons.engine.worker import GENERATION, URGENT
from neurons.model.backend import Backend, Places
from neurons.server.generation.completion import Completion, Outlet, scored_tokens
from neurons.server.generation.prompts import tokenize
from protocol.rpc.generation import MAX_REPLY_TOKENS, GenerationRequest, Piece, Prompt, Token, Tokenized
from protocol.synapse import require_within
from utils.jobs import Job, once


class GenerationService:
    def __init__(self, model: Backend, scheduler: Scheduler) -> None:
        self.model, self._scheduler, self._worker = model, scheduler, scheduler.worker

    @property
    def cached_bytes(self) -> int:
        batches = self._scheduler.batches
        return sum(batch.size for batch in batches if batch.sequences[0].request.rank == GENERATION)

    async def tokenize(self, prompt: Prompt, *, bos: bool) -> Tokenized:
        tokenizer, window = self.model.tokenizer, self._scheduler.reach(self.model)
        # On the worker, since a tokenizer is not safe to share between threads.
        return await self._worker.run(once(lambda: tokenize(tokenizer, window, prompt, bos=bos)), GENERATION)

    @contextlib.contextmanager
    def generate(self, request: GenerationRequest) -> Iterator["asyncio.Queue[Piece | Exception]"]:
        """A queue that the pieces come to. Leaving ends the work, and frees its cache within a step."""
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[Piece | Exception]()
        completions: list[Completion] = []

        def send(piece: Piece | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        def start() -> Job[None]:
            try:
                yield from self._start(request, completions, send)
            except Exception as error:  # noqa: BLE001 - it belongs to the caller
                send(error)

        def abandon() -> None:
            for completion in completions:
                completion.end()
            self._scheduler.schedule()

        starting = self._worker.submit(start(), GENERATION)
        try:
            yield pieces
        finally:
            starting.cancel()
            # On the worker, which may be adding to the list.
            self._worker.post(once(abandon), URGENT)

    def _start(self, request: GenerationRequest, completions: list[Completion], send: Outlet) -> Job[None]:
        """Check every prompt before any piece is sent, then echo them, and queue what is left to do."""
        model = self.model
        for index in range(len(request.prompts)):
            completions.append(Completion(model, self._scheduler.reach(model), request, index, send))
            yield
        length = sum(each.max_tokens + request.echo * each.prompt_tokens for each in completions)
        require_within("tokens in the reply", length * (1 + (request.logprobs or 0)), 0, MAX_REPLY_TOKENS)
        if request.echo and request.logprobs is not None:
            yield from _score_prompts(model, completions, request.logprobs)
        elif request.echo:
            for completion in completions:
                completion.echo([])
        for completion in completions:
            if not completion.max_tokens:
                completion.finish_empty()
        self._scheduler.add(*completions)


def _score_prompts(model: Backend, completions: list[Completion], top: int) -> Job[None]:
    """Echo prompts with their log-probabilities. The same pass gives each answer's first token."""
    rows = [completion.sequence.tokens for completion in completions]
    following = np.concatenate([[*row[1:], 0] for row in rows])
    ends = np.cumsum([len(row) for row in rows])
    scored: dict[int, Token] = {}
    last_logits: dict[int, Tensor] = {}

    def use(places: Places, logits: Tensor) -> None:
        for at in np.flatnonzero(np.isin(places, ends - 1)):
            last_logits[int(places[at])] = logits[at].clone()
        tokens = scored_tokens(model.tokenizer, logits, following[places].tolist(), top)
        scored.update(zip(places.tolist(), tokens, strict=True))

    yield from model.predict(rows, [len(row) for row in rows], use)
    for completion, end in zip(completions, ends.tolist(), strict=True):
        completion.echo([scored[place] for place in range(end - completion.prompt_tokens, end - 1)])
        if completion.max_tokens:
            completion.sequence.logits = last_logits[end - 1]
            completion.predicted()
