"""Who gets in, over real gRPC."""

import asyncio
import contextlib

import numpy as np
import pytest

from protocol import Dendrite, Query, QueryError
from protocol.rpc.admission import Admission, Policy
from tests.network import serving
from tests.peers import Honest

QUERY = Query(np.array([[1]]), 1)


def staked(**policy):
    """Callers by stake, and an admission that knows them."""
    callers = {stake: Dendrite() for stake in (0, 1, 2, 5, 10)}
    stakes = {caller.hotkey.address: stake for stake, caller in callers.items()}
    return callers, Admission(Policy(**policy), lambda hotkey: stakes.get(hotkey, 0))


async def outcome(awaitable):
    try:
        await awaitable
    except QueryError as error:
        return error.kind
    return "ok"


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("policy", "answered"),
    [({}, [0, 1, 2, 5, 10]), ({"open": False}, [1, 2, 5, 10]), ({"least_stake": 5}, [5, 10])],
)
async def test_stake_decides_who_is_answered(policy, answered):
    callers, admission = staked(**policy)
    async with serving(Honest(), admission=admission) as server:
        for stake, caller in callers.items():
            assert await outcome(caller.ask(server.endpoint, QUERY)) == (
                "ok" if stake in answered else "denied"
            )


async def test_a_caller_must_wait_between_queries_of_one_kind():
    callers, admission = staked(least_seconds=3600)
    async with serving(Honest(), admission=admission) as server:
        results = [await outcome(callers[stake].ask(server.endpoint, QUERY)) for stake in (1, 1, 2)]
        assert results == ["ok", "busy", "ok"]
        async with (
            callers[1].connect(server.endpoint) as line,
            line.stream(await line.vocabulary()) as stream,
        ):
            assert len(await stream.start(["one step asks each synapse once"])) == 1


async def test_a_full_queue_refuses_at_once_and_makes_room_for_more_stake():
    release, (callers, admission) = asyncio.Event(), staked(max_queue=2)

    class Held(Honest):
        async def forward(self, query, stake):
            await release.wait()
            return await super().forward(query, stake)

    async with serving(Held(), admission=admission) as server:

        def ask(stake):
            return asyncio.create_task(outcome(callers[stake].ask(server.endpoint, QUERY)))

        low, high = ask(1), ask(5)
        await until(lambda: len(admission.queue) == 2)
        assert [await ask(0), await ask(5)] == ["busy", "busy"]
        highest = ask(10)
        assert await low == "busy"
        release.set()
        assert [await high, await highest] == ["ok", "ok"]
        assert not admission.queue


async def test_a_flood_waits_for_its_refusals_and_a_staked_caller_does_not(monkeypatch):
    monkeypatch.setattr("protocol.rpc.admission.QUICK_REFUSALS", 3)
    monkeypatch.setattr("protocol.rpc.admission.MAX_HOLD_SECONDS", 3600)
    callers, admission = staked(least_stake=5, refusals_a_second=1e-3)
    async with serving(Honest(), admission=admission) as server:
        flood = [
            asyncio.create_task(outcome(Dendrite(timeout=600).ask(server.endpoint, QUERY))) for _ in range(6)
        ]
        await until(lambda: sum(task.done() for task in flood) >= 3)
        assert [await outcome(callers[stake].ask(server.endpoint, QUERY)) for stake in (1, 5)] == [
            "denied",
            "ok",
        ]
        assert [task.result() for task in flood if task.done()] == ["denied"] * 3
        for task in flood:
            task.cancel()


async def test_open_streams_are_capped():
    _, admission = staked(max_streams=2)
    async with serving(Honest(), admission=admission) as server, contextlib.AsyncExitStack() as stack:

        async def open_stream():
            line = await stack.enter_async_context(Dendrite().connect(server.endpoint))
            await stack.enter_async_context(line.stream(server.service.vocabulary))

        assert [await outcome(open_stream()) for _ in range(3)] == ["ok", "ok", "busy"]
