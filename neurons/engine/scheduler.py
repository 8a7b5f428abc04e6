"""Continuous batching of streams and generations, on one budget of KV cache.

Requests go by rank, and then by age. Short of cache, one drops those behind it, or waits. No token is lost
either way, so what a request is answered never depends on the others.
"""

import itertools
import time
from concurrent.futures import Future
from contextlib import closing

from neurons.engine.sequence import Batch, Request, Sequence
from neurons.engine.worker import GENERATION, URGENT, Worker, tier
from neurons.model.backend import Backend
from utils.jobs import Job, once

# A CPU's budget is this many bytes, or this many tokens and rows of recurrent state if those take more.
CACHE_BYTES, CACHE_TOKENS, CACHE_ROWS = 2 << 30, 8_192, 64
FREE_SHARE = 0.7  # a GPU's is this much of what it has left; the rest is for the passes
HEADROOM = 64  # columns of cache set aside, at first and each time that they run out
MAX_GENERATIONS = 64  # running at once, which bounds the length of a pass
LEAST_RIDERS = 4  # rows of generation that may join a pass of streams, or half as many as it has
STEP_TOKENS = 24  # a pass takes about as long as reading this many tokens of a prompt
GATHER_ROWS = 48  # a pass with this many has little to gain from more
GATHER_SHARE = 0.3  # of a pass's time, the longest that the next waits for streams that are on their way
WAIT_SECONDS, WAIT_SECONDS_A_TOKEN = 1.0, 0.002  # before a stream that is short of cache goes to the front


def cache_limit(model: Backend) -> int:
    if model.gpu_bytes is not None:
        return int(FREE_SHARE * model.gpu_bytes)
    return max(CACHE_BYTES, model.cache_bytes(1, CACHE_TOKENS) + model.cache_bytes(CACHE_ROWS, 0))


class Scheduler:
    """Runs requests within `limit` bytes of cache. Its methods are for the worker's thread."""

    def __init__(self, worker: Worker, limit: int) -> None:
        self.worker, self.limit = worker, limit
        self.batches: list[Batch] = []
        self._requests: dict[Request, int] = {}  # with the times that each has gone to the front
        self._timers: dict[Request, Future[None]] = {}
        self._turns = itertools.count(1)
        self._next_pass: Future[None] | None = None
        self._passes = 0  # of streams
        self._steps = itertools.count(1)
        self._gather_until = 0.0
        self._wasted = 0  # what the separate passes of generations have cost, in tokens of reading

    @property
    def cached_bytes(self) -> int:
        return sum(batch.size for batch in self.batches)

    def reach(self, model: Backend) -> int:
        """The most tokens that one sequence may have: the model's window, unless the budget is less."""
        columns = (self.limit - model.cache_bytes(1, 0)) // max(1, model.cache_bytes_per_token)
        return min(model.window, columns)

    def add(self, *requests: Request) -> None:
        for request in requests:
            request.turn, self._requests[request] = next(self._turns), 0
        self.worker.post(once(self.schedule), requests[0].rank)  # after others that came with them

    def schedule(self) -> None:
        """Start what can be started. Call it whenever sequences have been given tokens, or have ended."""
        self._requests = {request: count for request, count in self._requests.items() if request.sequences}
        for batch in self.batches:
            if not batch.live or (batch.is_ready and not self._has_column(batch)):
                batch.drop()
        self._merge_if_it_pays()
        self._admit()
        self.batches = [batch for batch in self.batches if batch.rows]
        self._time_waits()
        self._post_pass()

    def _has_column(self, batch: Batch) -> bool:
        """Whether its decoder can take one more token, or has been given room to."""
        assert batch.decoder
        if not batch.decoder.resumes or batch.decoder.columns < batch.capacity:
            return batch.decoder.resumes
        capacity = min(batch.capacity + HEADROOM, self.reach(batch.model))
        more = batch.model.cache_bytes(batch.rows, capacity) - batch.size
        if capacity == batch.capacity or not self._make_room(more, batch.owner):
            return False
        try:
            batch.decoder.grow(capacity)
        except (
            RuntimeError,
            MemoryError,
        ):  # growing holds two copies for a moment, and reading again does not
            return False
        batch.capacity = capacity
        return True

    def _make_room(self, size: int, request: Request) -> bool:
        """Drop the batches behind this request, if that leaves it `size` more bytes."""
        if (over := self.cached_bytes + size - self.limit) <= 0:
            return True
        held = [batch for batch in self.batches if batch.live]
        own = [batch for batch in held if batch.owner is request]
        spare = [batch for batch in self.batches if not batch.live]
        behind = [batch for batch in held if batch.owner.priority < request.priority]
        spare += sorted(behind, key=lambda batch: batch.owner.priority)
        if len(behind) + len(own) == len(held):  # it has outgrown the whole budget, so its rows take turns
            spare += [batch for batch in own if batch.decoder and not batch.is_ready]
        if sum(batch.size for batch in spare) < over:
            return False
        for batch in spare:
            if over > 0:
                over -= batch.size
                batch.drop()
        return True

    def _admit(self) -> None:
        """Put the sequences that wait into new batches, as far as there is room, and have those read."""
        made: dict[Request, list[Batch]] = {}
        batch, running = None, 0
        for request in sorted(self._requests, key=lambda request: request.priority, reverse=True):
            generates = request.rank == GENERATION
            if (running := running + generates) > MAX_GENERATIONS:
                break
            if not (generates and batch and batch.model is request.model and batch.owner.rank == GENERATION):
                batch = None
            for sequence in sorted(request.unread, key=lambda sequence: len(sequence.tokens)):
                if not (batch and batch.takes(sequence)):
                    batch = Batch(request.model)
                if not self._place(sequence, batch):
                    batch = None
                    break
                if batch.rows == 1:
                    self.batches.append(batch)
                    made.setdefault(request, []).append(batch)
        for request, batches in made.items():
            self.worker.post(self._read(batches), request.rank)

    def _place(self, sequence: Sequence, batch: Batch) -> bool:
        request = sequence.request
        wanted = len(sequence.tokens) + min(HEADROOM, request.tokens_left)
        capacity = max(batch.capacity, min(wanted, self.reach(batch.model)))
        if not self._make_room(batch.model.cache_bytes(batch.rows + 1, capacity) - batch.size, request):
            return False
        batch.sequences.append(sequence)
        sequence.batch, batch.rows, batch.capacity = batch, batch.rows + 1, capacity
        return True

    def _time_waits(self) -> None:
        """A stream's caller can hold the cache for minutes, so streams take turns with it.

        The wait grows with the reading that it will cause, and doubles each time, so that all get on.
        """
        waiting = [request for request in self._requests if request.rank != GENERATION and request.unread]
        for request in self._timers.keys() - waiting:
            self._timers.pop(request).cancel()
        for request in waiting - self._timers.keys():
            tokens = sum(len(sequence.tokens) for sequence in request.unread)
            seconds = (WAIT_SECONDS + WAIT_SECONDS_A_TOKEN * tokens) * 2 ** self._requests[request]
            self._timers[request] = self.worker.post(self._to_front(request), URGENT, delay=seconds)

    def _to_front(self, request: Request) -> Job[None]:
        yield from ()
        del self._timers[request]
        request.turn = -next(self._turns)
        self._requests[request] += 1
        self.schedule()

    def _merge_if_it_pays(self) -> None:
        """Where each batch adds to the time of a step, generations join by being read again together."""
        requests = [each for each in self._requests if each.rank == GENERATION and not each.model.paged]
        batches = {sequence.batch for request in requests for sequence in request.sequences if sequence.batch}
        running = [sequence for batch in batches for sequence in batch.live]
        waiting = [sequence for request in requests for sequence in request.unread]
        self._wasted *= len(batches) > 1
        if len(batches) + bool(waiting) < 2 or not all(batch.decoder for batch in batches):
            return
        model, lengths = requests[0].model, [len(each.tokens) for each in running + waiting]
        room = self.limit - self.cached_bytes + sum(batch.size for batch in batches)
        fits = model.cache_bytes(len(requests), max(lengths) + HEADROOM) <= room
        if len(requests) > MAX_GENERATIONS or not (fits and model.shares_cache(min(lengths), max(lengths))):
            return
        # Newcomers must be read anyway, and reading as much again at most doubles their wait.
        credit = self._wasted + sum(len(each.tokens) for each in waiting)
        saving = max(each.request.tokens_left for each in running) * STEP_TOKENS * len(batches)
        if sum(len(each.tokens) for each in running) <= min(credit, saving):
            for batch in batches:
                batch.drop()

    def _read(self, batches: list[Batch]) -> Job[None]:
        """Prefill each batch, for as long as any of its sequences wants it."""
        for batch in batches:
            if not batch.live:
                continue
            try:
                with closing(
                    batch.model.prefill([each.tokens for each in batch.sequences], batch.capacity)
                ) as job:
                    while batch.live:
                        next(job)
                        yield
            except StopIteration as done:
                batch.decoder = done.value
                self._deliver([batch])
            except Exception as error:  # noqa: BLE001 - it belongs to these callers
                _fail([batch], error)
            self.schedule()
            yield

    def _post_pass(self) -> None:
        if self._next_pass:
            self._next_pass.cancel()
        if ready := [batch for batch in self.batches if batch.is_ready]:
            leader = max(ready, key=lambda batch: (batch.owner.rank, -batch.last_pass))
            rank = leader.owner.rank
            # The last two passes, so that streams which have been taking turns fall into step.
            recent = (each for each in self._requests if each.last_pass >= self._passes - 1)
            is_narrow = sum(batch.rows for batch in ready) < GATHER_ROWS
            gathers = (
                leader.model.shares_steps
                and is_narrow
                and any(tier(each.rank) == tier(rank) and each.is_predicted for each in recent)
            )
            delay = self._gather_until - time.monotonic() if gathers else 0
            self._next_pass = self.worker.post(once(lambda: self._pass(leader)), rank, delay=delay)

    def _pass(self, leader: Batch) -> None:
        """One pass through the weights, for the leader and the batches that can share it."""
        began, batches, rank = time.monotonic(), self._sharing(leader), leader.owner.rank
        self._next_pass = None
        if rank == GENERATION:
            self._wasted += STEP_TOKENS // 2
        else:
            self._passes += 1
        for batch in batches:
            batch.last_pass = next(self._steps)
            if batch.owner.rank != GENERATION:
                batch.owner.last_pass = self._passes
        try:
            leader.model.step_together([batch.next_step() for batch in batches])
            self._deliver(batches)
        except Exception as error:  # noqa: BLE001 - it belongs to these callers
            _fail(batches, error)
        if rank != GENERATION:
            self._gather_until = time.monotonic() + GATHER_SHARE * (time.monotonic() - began)
        self.schedule()

    def _sharing(self, leader: Batch) -> list[Batch]:
        """A stranger's rows never slow a staked caller's pass, and generations add only a few."""
        if not leader.model.shares_steps:
            return [leader]
        ready = [batch for batch in self.batches if batch.model is leader.model and batch.is_ready]
        ranks = {batch: batch.owner.rank for batch in ready}
        batches = [batch for batch in ready if tier(ranks[batch]) == tier(ranks[leader])]
        room = max(LEAST_RIDERS, sum(batch.rows for batch in batches) // 2)
        for batch in sorted(ready, key=lambda batch: batch.last_pass):
            if ranks[batch] == GENERATION != ranks[leader] and batch.rows <= room:
                batches, room = [*batches, batch], room - batch.rows
        return batches

    def _deliver(self, batches: list[Batch]) -> None:
        requests: dict[Request, None] = {}
        for batch in batches:
            assert batch.decoder
            for sequence, logits in zip(batch.sequences, batch.decoder.logits, strict=True):
                if sequence.batch is batch:
                    sequence.logits, requests[sequence.request] = logits, None
        for request in requests:
            try:
                if request.is_predicted:
                    request.predicted()
            except Exception as error:  # noqa: BLE001 - such as a NaN, which fails no other request
                request.end()
                request.fail(error)


def _fail(batches: list[Batch], error: Exception) -> None:
    for request in {sequence.request for batch in batches for sequence in batch.live}:
        request.end()
        request.fail(error)
