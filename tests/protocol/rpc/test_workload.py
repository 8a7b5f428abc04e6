"""A server accepts only the streams that it can finish in time."""

import contextlib
from types import SimpleNamespace

import pytest

from protocol import Dendrite, FailureKind, QueryError
from protocol.rpc.admission import Admission, Policy, Workload
from tests.network import serving
from tests.peers import Honest


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def workload(clock):
    workload = Workload(lambda: clock.now)
    workload.guess = 4
    return workload


def accepted(workload, streams):
    """How many of these (caller, stake, timeout) get in, when they come together."""
    count = 0
    with contextlib.suppress(ConnectionError), contextlib.ExitStack() as stack:
        for stream in streams:
            with contextlib.suppress(QueryError):
                stack.enter_context(workload.book(*stream))
                count += 1
        raise ConnectionError  # or they would end well, and teach it that streams are free
    return count


@pytest.mark.parametrize(("timeout", "expected"), [(1, 1), (9, 1), (10, 2), (16, 3), (60, 8), (None, 8)])
def test_as_many_get_in_as_can_finish(workload, timeout, expected):
    assert accepted(workload, [(str(at), 1, timeout) for at in range(8)]) == expected


def test_a_patient_caller_may_not_make_a_hurried_one_late(workload):
    assert accepted(workload, [("hurried", 1, 6), ("patient", 1, 600)]) == 1


def test_a_stream_that_is_late_anyway_keeps_nobody_out(workload):
    assert accepted(workload, [("late", 1, 1), ("patient", 1, 600)]) == 2


def test_strangers_do_not_keep_a_validator_out(workload):
    assert accepted(workload, [("a", 0, 10), ("b", 0, 10), ("c", 0, 10), ("validator", 1, 6)]) == 3


@pytest.mark.parametrize("seconds", [0, 100])
def test_strangers_do_not_change_what_a_validator_is_expected_to_cost(workload, clock, seconds):
    with workload.book("stranger", 0, None) as booking, workload.working(booking):
        clock.now += seconds
    assert accepted(workload, [(str(at), 1, 10) for at in range(8)]) == 2


def test_validators_of_any_stake_share_the_model(workload):
    assert accepted(workload, [(str(stake), stake, 10) for stake in range(1, 9)]) == 2


def test_a_stream_is_charged_its_share_of_the_model_and_not_its_round_trips(workload, clock):
    with workload.book("far", 1, 600) as far, workload.book("large", 1, 600) as large:
        with workload.working(large):
            with workload.working(far):
                clock.now += 2
            clock.now += 19
        clock.now += 100
    assert (far.spent, large.spent) == (1, 20)
    assert accepted(workload, [("far", 1, 10)] * 16) == 8
    assert accepted(workload, [("large", 1, 40)] * 2) == 1


def test_a_stream_that_timed_out_raises_the_estimate(workload, clock):
    with pytest.raises(TimeoutError), workload.book("a", 1, 10) as booking, workload.working(booking):
        clock.now += 10
        raise TimeoutError
    assert accepted(workload, [("a", 1, 10), ("b", 1, 10)]) == 1


async def test_a_caller_is_told_busy_by_its_own_timeout_before_any_text():
    admission, service = Admission(Policy()), Honest()
    admission.workload.guess = 100
    async with serving(service, admission=admission) as server, Dendrite().connect(server.endpoint) as line:
        async with line.stream(service.vocabulary, 800):
            with pytest.raises(QueryError, match="too much work") as caught:
                async with line.stream(service.vocabulary, 200):
                    pass
            async with line.stream(service.vocabulary, 300) as stream:
                await stream.start(["A text"])
        assert caught.value.kind is FailureKind.BUSY and service.contexts == ["A text"]
