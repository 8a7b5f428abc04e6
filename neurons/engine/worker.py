"""The one thread that owns the model. It runs jobs a slice at a time, in order of stake."""

import asyncio
import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from loguru import logger

from utils.jobs import Job

T = TypeVar("T")

URGENT = math.inf  # in place of a stake, for a chore that goes before every caller
QUIET_SECONDS = 1.0  # how long after its last slice a caller still counts as active
UNSTAKED_REST = 4  # so unstaked work gets a fifth of the time while a staked caller is active


class Worker:
    """The model's thread. Equal stakes take turns by the slice, so streams and batches share it fairly."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[tuple[float, int, Job[Any], Future[Any]]] = []
        self._turns = itertools.count()
        self._idle_job: Job[None] | None = None
        self._stopping = False
        self._last_active = self._last_staked = self._unstaked_rested = float("-inf")
        self._thread = threading.Thread(target=self._work, name="worker")
        self._thread.start()

    def submit(self, job: Job[T], stake: float) -> Future[T]:
        """Cancelling the future drops the job at its next slice."""
        future: Future[T] = Future()
        self._enqueue(job, stake, future)
        return future

    def post(self, job: Job[Any], stake: float) -> None:
        """For a job that nobody waits for, whose failure would otherwise go unseen."""
        self.submit(job, stake).add_done_callback(_log_failure)

    async def run(self, job: Job[T], stake: float) -> T:
        return await asyncio.wrap_future(self.submit(job, stake))

    def when_idle(self, job: Job[None]) -> None:
        """Give `job` a slice whenever no query has been active for a moment."""
        with self._changed:
            self._idle_job = job
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _enqueue(self, job: Job[Any], stake: float, future: Future[Any]) -> None:
        with self._changed:
            heapq.heappush(self._waiting, (-stake, next(self._turns), job, future))
            self._changed.notify()

    def _work(self) -> None:
        while work := self._next_slice():
            work()
        for job in [self._idle_job, *(entry[2] for entry in self._waiting)]:
            if job:
                job.close()

    def _next_slice(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._stopping:
                if self._waiting:
                    # A stream's next step is a round trip away; unstaked work must not fill every such gap.
                    rested = min(self._last_staked + QUIET_SECONDS, self._unstaked_rested)
                    if self._waiting[0][0] < 0 or (wait := rested - time.monotonic()) <= 0:
                        rank, _, job, future = heapq.heappop(self._waiting)
                        return lambda: self._run_slice(job, -rank, future)
                elif self._idle_job:
                    if (wait := self._last_active + QUIET_SECONDS - time.monotonic()) <= 0:
                        return self._run_idle_slice
                else:
                    wait = threading.TIMEOUT_MAX
                self._changed.wait(wait)
        return None

    def _run_slice(self, job: Job[Any], stake: float, future: Future[Any]) -> None:
        if future.cancelled():
            job.close()
            return
        began = time.monotonic()
        with suppress(InvalidStateError):  # cancelled during the slice
            try:
                next(job)
                self._enqueue(job, stake, future)
            except StopIteration as end:
                future.set_result(end.value)
            except Exception as error:  # noqa: BLE001 - it belongs to the caller
                future.set_exception(error)
        now = self._last_active = time.monotonic()
        if stake == 0:
            self._unstaked_rested = now + UNSTAKED_REST * (now - began)
        elif stake != URGENT:
            self._last_staked = now

    def _run_idle_slice(self) -> None:
        assert self._idle_job
        try:
            next(self._idle_job)
        except StopIteration:
            self._idle_job = None
        except Exception:  # noqa: BLE001 - serving goes on without it
            logger.exception("Background work failed, and has stopped")
            self._idle_job = None


def _log_failure(future: Future[Any]) -> None:
    if error := future.exception():
        logger.opt(exception=error).error("Background work failed")
