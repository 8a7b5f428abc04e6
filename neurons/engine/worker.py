"""The one thread that owns the model. It runs jobs a slice at a time, in order of rank."""

import asyncio
import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from loguru import logger

from utils.jobs import Job

T = TypeVar("T")
_Entry = tuple[float, int, Job[Any], Future[Any]]  # its rank negated, and its turn

# Scoring ranks by its caller's stake.
URGENT = math.inf  # for a chore that goes before every caller
GENERATION = -1.0  # whoever calls
QUIET_SECONDS = 1.0  # how long after its last slice a caller still counts as active
REST = 4  # so work gets a fifth of the time while a higher tier is active


def tier(rank: float) -> int:
    """1 for staked callers, 0 for others, and -1 for generation."""
    return (rank > 0) - (rank < 0)


class Worker:
    """The model's thread. Equal ranks take turns by the slice, so streams and batches share it fairly."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[_Entry] = []  # a heap by rank
        self._delayed: list[tuple[float, _Entry]] = []
        self._turns = itertools.count()
        self._idle_job: Job[None] | None = None
        self._stopping = False
        self._active = dict.fromkeys((-1, 0, 1), -math.inf)  # by tier, the end of its last slice
        self._rested = self._active.copy()
        self._thread = threading.Thread(target=self._work, name="worker")
        self._thread.start()

    def submit(self, job: Job[T], rank: float, *, delay: float = 0) -> Future[T]:
        """Cancelling the future drops the job at its next slice."""
        future: Future[T] = Future()
        self._enqueue(job, rank, future, delay)
        return future

    def post(self, job: Job[T], rank: float, *, delay: float = 0) -> Future[T]:
        """For a job that nobody waits for, whose failure would otherwise go unseen."""
        future = self.submit(job, rank, delay=delay)
        future.add_done_callback(_log_failure)
        return future

    async def run(self, job: Job[T], rank: float) -> T:
        return await asyncio.wrap_future(self.submit(job, rank))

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

    def _enqueue(self, job: Job[Any], rank: float, future: Future[Any], delay: float = 0) -> None:
        with self._changed:
            entry = -rank, next(self._turns), job, future
            if delay > 0:
                self._delayed.append((time.monotonic() + delay, entry))
            else:
                heapq.heappush(self._waiting, entry)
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
                now, due = time.monotonic(), math.inf
                for when, entry in self._delayed:
                    if when <= now:
                        heapq.heappush(self._waiting, entry)
                self._delayed = [
                    (when, e) for when, e in self._delayed if when > now and not e[3].cancelled()
                ]
                if self._waiting:
                    # A stream's next step is a round trip away; lower tiers must not fill every such gap.
                    own = tier(-self._waiting[0][0])
                    above = max(
                        (when for each, when in self._active.items() if each > own), default=-math.inf
                    )
                    if (due := min(above + QUIET_SECONDS, self._rested[own])) <= now:
                        rank, _, job, future = heapq.heappop(self._waiting)
                        return partial(self._run_slice, job, -rank, future)
                elif self._idle_job and (due := max(self._active.values()) + QUIET_SECONDS) <= now:
                    return self._run_idle_slice
                due = min([due, *(when for when, _ in self._delayed)])
                self._changed.wait(min(due - now, threading.TIMEOUT_MAX))
        return None

    def _run_slice(self, job: Job[Any], rank: float, future: Future[Any]) -> None:
        if future.cancelled():
            job.close()
            return
        began = time.monotonic()
        with suppress(InvalidStateError):  # cancelled during the slice
            try:
                next(job)
                self._enqueue(job, rank, future)
            except StopIteration as end:
                future.set_result(end.value)
            except Exception as error:  # noqa: BLE001 - it belongs to the caller
                future.set_exception(error)
        if rank != URGENT:
            now = self._active[tier(rank)] = time.monotonic()
            self._rested[tier(rank)] = now + REST * (now - began)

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
    if not future.cancelled() and (error := future.exception()):
        logger.opt(exception=error).error("Background work failed")
