"""A server checks its announced address. Every address here is a loopback port of the test's own."""

import asyncio
import contextlib
import socket

import pytest
from loguru import logger
from prometheus_client import CollectorRegistry

from neurons.config.server import AxonSettings, ServerNeuron
from neurons.node.membership import Heartbeat
from neurons.server import serve as listening
from neurons.server.serve import serve
from protocol import Hotkey
from protocol.rpc.account import Account
from tests.direct import pair
from tests.network import model_service
from tests.peers import Honest


async def warnings_of_a_server(network, monkeypatch, **settings):
    """Run a server until it has checked its address."""
    said, checked, check = [], asyncio.Event(), listening.check_reachable

    async def check_and_tell(endpoint):
        await check(endpoint)
        checked.set()

    monkeypatch.setattr(listening, "check_reachable", check_and_tell)
    sink = logger.add(said.append, level="WARNING", format="{message}")
    presence, axon = Heartbeat(network.membership, Hotkey.generate()), AxonSettings(port=0, **settings)
    with model_service(pair("sentencepiece").model) as service:
        server = asyncio.create_task(
            serve(service, "float32", presence, Account(), ServerNeuron(), axon, CollectorRegistry())
        )
        server.add_done_callback(lambda _: checked.set())
        try:
            await checked.wait()
            assert not server.done()  # some routers cannot loop back, so it serves all the same
        finally:
            logger.remove(sink)
            server.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await server
    return "".join(said)


async def test_a_server_that_its_address_reaches_warns_of_nothing(network, monkeypatch):
    assert await warnings_of_a_server(network, monkeypatch) == ""


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "no answer")])
async def test_a_server_says_so_when_its_address_leads_nowhere(network, monkeypatch, listens, cause):
    with socket.socket() as other:
        other.bind(("127.0.0.1", 0))
        if listens:  # and never answers, like a firewall that drops packets
            other.listen()
            monkeypatch.setattr(listening, "SELF_CHECK_SECONDS", 0.3)
        port = other.getsockname()[1]
        said = await warnings_of_a_server(network, monkeypatch, external_port=port)
    assert f"127.0.0.1:{port} does not reach this server" in said
    assert cause in said and "--axon.external_port" in said


async def test_a_server_says_so_when_its_address_leads_to_another_server(network, monkeypatch):
    other = await network.serve(Honest())
    port = int(other.endpoint.address.rpartition(":")[2])
    said = await warnings_of_a_server(network, monkeypatch, external_port=port)
    assert "does not reach this server" in said and other.key in said
