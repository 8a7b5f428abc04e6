import asyncio

import pytest
from loguru import logger

from neurons.config import network as config
from neurons.node import membership as heartbeat
from neurons.node.membership import join
from protocol.identity import Hotkey
from tests.support import wait_for


@pytest.mark.parametrize("broken", ["announce_server", "metagraph"])
async def test_a_heartbeat_that_raises_is_logged_and_goes_on(monkeypatch, broken):
    monkeypatch.setattr(heartbeat, "POLL_SECONDS", 0.01)
    key, said = Hotkey.generate(), []
    sink = logger.add(said.append, level="ERROR")
    with join(config.RegistrySettings(), config.NetworkSettings()) as membership:
        membership.refresh_seconds = 0.01
        beat, names = heartbeat.Heartbeat(membership, key), ["before"]
        async with beat.announced(lambda: membership.announce_server(key, names[-1], "127.0.0.1:1", b"")):
            with monkeypatch.context() as patch:
                patch.setattr(membership, broken, lambda *_: 1 / 0)
                await asyncio.to_thread(wait_for, lambda: len(said) >= 2, 20)
            names.append("after")
            await asyncio.to_thread(wait_for, lambda: beat.metagraph.servers[0].model == "after", 20)
    logger.remove(sink)
    assert "will try again" in said[0] and "ZeroDivisionError" in said[0]
