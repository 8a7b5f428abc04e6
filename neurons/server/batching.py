"""Continuous batching: all open streams step in one pass through the weights, whoever their callers are."""

import asyncio
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from neurons.engine.worker import Worker
from neurons.model.backend import Backend
from neurons.server.stream import ServerStream
from protocol.errors import QueryError
from utils.jobs import once

GATHER_SHARE = 0.3  # of a batch's time, the longest that the next waits for streams that are on their way


@dataclass(frozen=True)
class _Turn:
    stream: ServerStream
    tokens: NDArray[np.int64]
    keep: NDArray[np.bool_]
    stake: float
    answer: Future[NDArray[np.float16] | None] = field(default_factory=Future)


class StepBatcher:
    """Gathers turns on the event loop, and gives them to the worker a batch at a time."""

    def __init__(self, model: Backend, worker: Worker) -> None:
        self._model, self._worker = model, worker
        self._waiting: list[_Turn] = []
        # Two batches, so that streams which have been taking turns fall into step.
        self._recent: deque[set[ServerStream]] = deque(maxlen=2)
        self._gather_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._running = False

    async def advance(
        self, stream: ServerStream, tokens: NDArray[np.int64], keep: NDArray[np.bool_], stake: float
    ) -> NDArray[np.float16] | None:
        """Feed a stream, and give its next buckets; or None, if it must be prefilled afresh."""
        turn = _Turn(stream, tokens, keep, stake)
        self._waiting.append(turn)
        self._dispatch()
        return await asyncio.wrap_future(turn.answer)

    def forget(self, stream: ServerStream) -> None:
        for batch in self._recent:
            batch.discard(stream)
        self._dispatch()

    def _dispatch(self) -> None:
        if self._running or not self._waiting:
            return
        if self._timer:
            self._timer.cancel()
        loop, here = asyncio.get_running_loop(), {turn.stream for turn in self._waiting}
        wait = self._gather_until - time.monotonic()
        if wait > 0 and not all(batch <= here for batch in self._recent):
            self._timer = loop.call_later(wait, self._dispatch)
            return
        turns, self._waiting, self._running = self._waiting, [], True
        self._recent.append(here)
        job = once(lambda: self._step(turns))
        done = asyncio.wrap_future(self._worker.submit(job, max(turn.stake for turn in turns)))
        done.add_done_callback(lambda _: self._finished(done.result()))

    def _finished(self, seconds: float) -> None:
        self._running, self._gather_until = False, time.monotonic() + GATHER_SHARE * seconds
        self._dispatch()

    def _step(self, turns: list[_Turn]) -> float:
        """On the worker. Gives the seconds that it took."""
        began = time.monotonic()
        turns = [turn for turn in turns if turn.answer.set_running_or_notify_cancel()]
        try:
            steps = [turn.stream.feed(turn.tokens, turn.keep) for turn in turns]
            if any(steps):
                self._model.step_together([step for step in steps if step])
            for turn, step in zip(turns, steps, strict=True):
                try:
                    if step:
                        turn.stream.read()
                    turn.answer.set_result(turn.stream.buckets() if step else None)
                except QueryError as error:  # a NaN, which fails no other stream
                    turn.answer.set_exception(error)
        except Exception as error:  # noqa: BLE001 - it belongs to the callers
            for turn in turns:
                if not turn.answer.done():
                    turn.answer.set_exception(error)
        return time.monotonic() - began
