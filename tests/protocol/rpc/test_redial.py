"""Connections that idle, or drop, behind a stand-in for a NAT."""

import asyncio
import contextlib

import numpy as np
import pytest

from protocol import Dendrite, Endpoint, FailureKind, Query, QueryError
from protocol.endpoint import split_address
from protocol.rpc.generation import GenerationRequest
from protocol.rpc.transport import Credentials
from tests.generation import Scripted, until
from tests.network import serving
from tests.peers import Honest

QUERY = Query(np.array([[1, 2, 3]]), next_topk=4)


class Nat:
    """It passes bytes on. A connection that it has forgotten is reset at the caller's next byte."""

    def __init__(self, target):
        self._target, self._known, self._port = split_address(target), set(), 0
        self.dials = self.packets = 0

    async def open(self):
        self._listener = await asyncio.start_server(self._join, "127.0.0.1", self._port)
        self._port = self._listener.sockets[0].getsockname()[1]
        return f"127.0.0.1:{self._port}"

    def forget(self):
        self._known.clear()

    def close(self):
        self._listener.close()
        self.forget()

    async def _join(self, reader, writer):
        self.dials += 1
        self._known.add(writer)
        far_reader, far_writer = await asyncio.open_connection(*self._target)

        async def pump(source, sink):
            with contextlib.suppress(OSError):
                while (data := await source.read(1 << 16)) and writer in self._known:
                    self.packets += 1
                    sink.write(data)
            writer.transport.abort()
            far_writer.transport.abort()

        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))


@contextlib.asynccontextmanager
async def behind_nat():
    options = {"credentials": Credentials.generate(), "generator": Scripted.saying("yes")}
    async with serving(Honest(), **options) as server:
        with contextlib.closing(Nat(server.endpoint.address)) as nat:
            endpoint = Endpoint(await nat.open(), server.key, server.axon.certificate)
            async with Dendrite().connect(endpoint) as line:
                yield nat, line


async def test_every_call_works_in_the_same_session_after_a_drop_that_nobody_has_noticed():
    async with behind_nat() as (nat, line):
        nat.forget()
        vocabulary = await line.vocabulary()
        nat.forget()
        async with line.stream(vocabulary) as stream:
            assert len(await stream.start(["Some text"])) == 1
        nat.forget()
        assert [piece.text async for piece in line.generate(GenerationRequest(["x"]))] == ["yes"]
    assert nat.dials == 4


async def test_a_call_fails_while_the_path_is_down_and_the_first_after_that_works():
    async with behind_nat() as (nat, line):
        nat.close()
        with pytest.raises(QueryError) as caught:
            await line.forward(QUERY)
        assert caught.value.kind is FailureKind.UNREACHABLE
        await nat.open()
        assert (await line.forward(QUERY)).next


@pytest.mark.slow
async def test_an_idle_connection_keeps_its_nat_awake():
    async with behind_nat() as (nat, line):
        await line.forward(QUERY)
        await asyncio.sleep(1)  # for the acknowledgements of that call
        quiet = nat.packets
        await until(lambda: nat.packets > quiet)
        await line.forward(QUERY)
    assert nat.dials == 1
