"""Who a server lets in, how much they may hold at once, and whether one more stream would end in time."""

import asyncio
import contextlib
import math
import statistics
import time
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field

from protocol.errors import FailureKind, QueryError
from protocol.synapse import OFFERS, Offer

QUICK_REFUSALS = 100  # in a burst, before any is held back
MAX_HOLD_SECONDS = 5
REMEMBERED_CALLERS = 64
SAFETY = 1.25  # streams differ, and round trips take some of the time too


@dataclass(frozen=True)
class Policy:
    open: bool = True  # whether callers with no stake are answered
    allow: frozenset[str] = frozenset()  # if any are listed, they alone are answered, and need no stake
    offers: frozenset[Offer] = frozenset(OFFERS)
    least_stake: float = 0
    least_seconds: float = 0  # between one caller's requests of one kind
    max_queue: int = 64
    max_streams: int = 16
    max_generations: int = 64
    stream_idle_seconds: float = 20
    refusals_a_second: float = 25  # to callers with no stake, once a burst is used up


@dataclass(frozen=True, eq=False)
class _Seat:
    caller: str
    stake: float
    tenure: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))

    def turn_out(self) -> None:
        if not self.tenure.expired():
            self.tenure.reschedule(0)


class Admission:
    def __init__(self, policy: Policy, stake_of: Callable[[str], float] = lambda _: 0) -> None:
        self.policy = policy
        self._stake_of = stake_of
        self._last_asked: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._next_refusal = float("-inf")
        self.workload = Workload()
        self.queue: list[_Seat] = []
        self.streams: list[_Seat] = []
        self.generations: list[_Seat] = []

    @contextlib.asynccontextmanager
    async def admit(self, caller: str, method: str) -> AsyncIterator[float]:
        """Hold a seat and yield the caller's stake, or raise QueryError at once.

        When every seat is taken, a caller with more stake turns out the one with least.
        """
        self.check_caller(caller)
        stake = self._stake_of(caller)
        if method in ("Generate", "Tokenize"):  # apart, so that they never take a validator's seat
            seats, limit, name = self.generations, self.policy.max_generations, "generations"
        elif method == "TextCausalLMStream":
            seats, limit, name = self.streams, self.policy.max_streams, "open streams"
        else:
            seats, limit, name = self.queue, self.policy.max_queue, "queued requests"
        if sum(seat.caller == caller for seat in seats) >= max(1, limit // 2):
            raise QueryError(FailureKind.BUSY, f"one caller may hold half of the {limit} {name}")
        weakest = min(reversed(seats), key=lambda seat: seat.stake) if len(seats) >= limit else None
        if weakest and weakest.stake >= stake:
            raise QueryError(FailureKind.BUSY, f"the server is at its limit of {limit} {name}")
        self._check_pace(caller, method)
        if weakest:
            seats.remove(weakest)
            weakest.turn_out()
        seat = _Seat(caller, stake)
        try:
            async with seat.tenure:
                seats.append(seat)
                yield stake
        except TimeoutError:
            if not seat.tenure.expired():
                raise
            raise QueryError(FailureKind.BUSY, "a caller with more stake took the place") from None
        finally:
            if seat in seats:
                seats.remove(seat)

    async def hold_refusal(self, caller: str | None) -> None:
        """In a flood, make a stranger wait for its refusal, or its retries would take the model's cores."""
        if caller and (caller in self.policy.allow or self._stake_of(caller) > 0):
            return
        now, gap = time.monotonic(), 1 / self.policy.refusals_a_second
        self._next_refusal = min(
            max(self._next_refusal, now - QUICK_REFUSALS * gap) + gap, now + MAX_HOLD_SECONDS
        )
        await asyncio.sleep(self._next_refusal - now)

    def check_caller(self, caller: str) -> None:
        """Raise QueryError unless it is one that the server answers."""
        if caller in self.policy.allow:
            return
        if self.policy.allow:
            detail = "this server answers only the callers that it lists with --neuron.allow"
            raise QueryError(FailureKind.DENIED, detail)
        if (stake := self._stake_of(caller)) <= 0 and not self.policy.open:
            raise QueryError(FailureKind.DENIED, "this server answers only staked validators")
        if stake < self.policy.least_stake:
            raise QueryError(
                FailureKind.DENIED, f"the caller's stake is {stake:g}, under {self.policy.least_stake:g}"
            )

    def _check_pace(self, caller: str, method: str) -> None:
        now, least = time.monotonic(), self.policy.least_seconds
        while self._last_asked and next(iter(self._last_asked.values())) <= now - least:
            self._last_asked.popitem(last=False)
        if (caller, method) in self._last_asked:
            raise QueryError(FailureKind.BUSY, f"this server wants {least:g} s between a caller's queries")
        self._last_asked[caller, method] = now


@dataclass(eq=False)
class Booking:
    caller: str
    stake: float
    deadline: float
    expected: float  # seconds of the model's time
    spent: float = 0.0

    @property
    def left(self) -> float:
        return max(self.expected - self.spent, 0)


class Workload:
    """The open streams, each charged an equal share of the time in which it waits for the model.

    A span's length is secret, so a stream is expected to cost what its caller's last one did.
    Staked callers go first, and hotkeys are free, so those with no stake never enter their sums.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.guess = 0.0  # the seconds that a stream costs, until one has ended
        self._clock = clock
        self._costs: dict[bool, OrderedDict[str, float]] = defaultdict(OrderedDict)  # by whether staked
        self._open: list[Booking] = []
        self._working: list[Booking] = []
        self._charged = clock()

    @contextlib.contextmanager
    def book(self, caller: str, stake: float, seconds: float | None) -> Iterator[Booking]:
        """Raise QueryError if this stream would be late, or make another late. `seconds` is its timeout.

        A caller that states none is never refused.
        """
        self._charge()
        costs = self._costs[stake > 0]
        usual = statistics.median(costs.values()) if costs else self.guess
        deadline = math.inf if seconds is None else self._charged + seconds
        booking = Booking(caller, stake, deadline, costs.get(caller, usual))
        rivals = [other for other in self._open if other.stake > 0 or stake <= 0]
        if rivals and seconds is not None and self._late([*rivals, booking]) - self._late(rivals):
            raise QueryError(FailureKind.BUSY, "the server has too much work to finish this stream in time")
        self._open.append(booking)
        try:
            yield booking
            self._remember(booking)
        finally:
            self._open.remove(booking)
            if booking.spent > booking.expected:  # true even of a stream that was cut short
                self._remember(booking)

    @contextlib.contextmanager
    def working(self, booking: Booking) -> Iterator[None]:
        """While the stream waits for the model, and not for its caller."""
        self._charge()
        self._working.append(booking)
        try:
            yield
        finally:
            self._charge()
            self._working.remove(booking)

    def _late(self, streams: list[Booking]) -> set[Booking]:
        """They advance side by side, so each ends once every other has ended or had as much time."""
        return {
            stream
            for stream in streams
            if self._charged + SAFETY * sum(min(stream.left, other.left) for other in streams)
            > stream.deadline
        }

    def _charge(self) -> None:
        now = self._clock()
        served = [booking for booking in self._working if booking.stake > 0] or self._working
        for booking in served:
            booking.spent += (now - self._charged) / len(served)
        self._charged = now

    def _remember(self, booking: Booking) -> None:
        costs = self._costs[booking.stake > 0]
        costs[booking.caller] = booking.spent
        costs.move_to_end(booking.caller)
        if len(costs) > REMEMBERED_CALLERS:
            costs.popitem(last=False)
