"""A relay, its servers and their callers, all on loopback ports of the test's own."""

import asyncio
import contextlib
import random
import re
import socket
import ssl
from types import SimpleNamespace

import asyncssh
import numpy as np
import pytest
from loguru import logger

from neurons import relay as relaying
from neurons.relay import Relay
from protocol import Dendrite, Endpoint, FailureKind, Hotkey, Query, QueryError
from protocol.endpoint import split_address
from protocol.rpc import tunnel
from protocol.rpc.transport import Credentials
from protocol.rpc.tunnel import SSH_OPTIONS, Tunnel, login_statement
from tests.generation import until
from tests.network import serving
from tests.peers import Honest
from tests.support import Process, run

QUERY = Query(np.array([[1, 2, 3]]), next_topk=4)
ONE, TWO = Hotkey.generate(), Hotkey.generate()


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    monkeypatch.setattr(tunnel, "REDIAL_SECONDS", 0.02)
    said = []
    sink = logger.add(lambda line: said.append(line.strip()), level="WARNING", format="{message}")
    yield said
    logger.remove(sink)


@contextlib.asynccontextmanager
async def relay_of(*listed, port=0):
    relay = Relay([hotkey.address for hotkey in listed])
    with socket.create_server(("127.0.0.1", port)) as listener:
        task, port = asyncio.create_task(relay.serve(listener)), listener.getsockname()[1]
        try:
            yield SimpleNamespace(inner=relay, port=port, address=f"127.0.0.1:{port}")
        finally:
            task.cancel()
            await asyncio.wait([task])


@contextlib.asynccontextmanager
async def relayed(address, hotkey, **options):
    credentials = Credentials.generate(hotkey.address)
    async with (
        serving(Honest(model=hotkey.address), hotkey, credentials=credentials, **options) as server,
        Tunnel(address, hotkey, server.endpoint.address).kept_open(),
    ):
        server.dialled = f"{hotkey.address}@{address}"
        yield server


async def refusal(server):
    with pytest.raises(QueryError) as caught:
        await Dendrite().ask(server, QUERY)
    return caught.value


def log_in(relay, name, password):
    """By asyncssh alone, as another implementation would."""
    options = {"known_hosts": None, "client_keys": None, "agent_path": None, **SSH_OPTIONS}
    return asyncssh.connect("127.0.0.1", relay.port, username=name, password=password, **options)


async def answer_to(relay, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", relay.port)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        writer.write(data)
        return await reader.read()


async def test_one_port_leads_to_each_server_by_its_hotkey_with_the_replies_of_a_direct_call():
    large = Query(np.arange(64).reshape(2, 32), lm_topk=8_192)  # a reply of several windows
    async with (
        relay_of(ONE, TWO) as relay,
        relayed(relay.address, ONE) as one,
        relayed(relay.address, TWO) as two,
    ):
        for server in (one, two):
            async with Dendrite().connect(server.dialled) as line:
                assert (line.model, line.encrypted) == (server.key, True)
                through, direct = await line.forward(large), await Dendrite().ask(server.endpoint, large)
            assert through.lm.probabilities.nbytes > relaying.WINDOW_BYTES
            assert np.array_equal(through.lm.probabilities, direct.lm.probabilities)
        await until(lambda: not relay.inner._open)


async def test_a_caller_is_told_when_it_names_no_hotkey_or_one_that_is_not_there():
    async with relay_of(ONE, TWO) as relay, relayed(relay.address, ONE):
        assert "write HOTKEY@HOST:PORT" in (await refusal(relay.address)).detail
        for absent in (TWO, Hotkey.generate()):
            error = await refusal(f"{absent.address}@{relay.address}")
            assert error.kind is FailureKind.UNREACHABLE and "not connected" in error.detail


async def test_a_session_goes_on_at_the_same_address_after_the_relay_restarts():
    async with contextlib.AsyncExitStack() as stack:
        async with relay_of(ONE) as first:
            server = await stack.enter_async_context(relayed(first.address, ONE))
            line = await stack.enter_async_context(Dendrite().connect(server.dialled))
        second = await stack.enter_async_context(relay_of(ONE, port=first.port))
        await until(lambda: second.inner._servers)
        assert (await line.forward(QUERY)).next


async def test_a_line_that_falls_silent_is_dialled_again(warnings, monkeypatch):
    monkeypatch.setitem(SSH_OPTIONS, "keepalive_interval", 0.1)
    async with relay_of(ONE) as relay, relayed(relay.address, ONE):
        first = relay.inner._servers[ONE.address]
        first.set_keepalive(0)
        first._transport.pause_reading()  # as when a NAT has forgotten it
        await until(lambda: relay.inner._servers.get(ONE.address) not in (first, None))
    assert "has dropped this server" in warnings[0]


async def test_a_server_that_dials_again_takes_the_place_of_its_dead_line():
    async with relay_of(ONE) as relay:
        dead = await log_in(relay, ONE.address, ONE.sign(login_statement(relay.inner._host_key)).hex())
        async with relayed(relay.address, ONE) as server:
            await dead.wait_closed()
            assert (await Dendrite().ask(server.dialled, QUERY)).next


async def test_a_server_waits_with_one_line_for_a_relay_that_is_absent_and_one_that_does_not_list_it(
    warnings,
):
    async with relay_of(TWO) as gone:
        pass
    async with contextlib.AsyncExitStack() as stack:
        joining = asyncio.create_task(stack.enter_async_context(relayed(gone.address, ONE)))
        await until(lambda: warnings)
        async with relay_of(TWO, port=gone.port) as relay:
            tries, admits = [], relay.inner._admits
            relay.inner._admits = lambda *login: tries.append(login) or admits(*login)
            await until(lambda: len(tries) > 2)
            absent, at_relay, unlisted = warnings
        assert "does not answer (connection refused)" in absent and "does not list" in unlisted
        assert all(f"--relay.allow {ONE.address}" in line for line in (absent, unlisted))
        assert ONE.address in at_relay and "--relay.allow" in at_relay and not joining.done()
        await stack.enter_async_context(relay_of(ONE, port=gone.port))
        assert (await Dendrite().ask((await joining).dialled, QUERY)).next


@pytest.mark.parametrize("says", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n", b"SSH-2.0-\xff\r\n" + bytes(99)])
async def test_a_server_outlives_another_program_at_its_relays_address(warnings, monkeypatch, says):
    monkeypatch.setattr(tunnel, "LOGIN_SECONDS", 10 if says.startswith(b"SSH") else 0.1)
    writers = []
    async with await asyncio.start_server(
        lambda _, w: writers.append(w) or w.write(says), "127.0.0.1"
    ) as other:
        line = Tunnel(f"127.0.0.1:{other.sockets[0].getsockname()[1]}", ONE, "127.0.0.1:1")
        joining = asyncio.create_task(line.kept_open().__aenter__())
        await until(lambda: len(writers) > 2)
        assert not joining.done()
        joining.cancel()
        for writer in writers:
            writer.close()
    [said] = warnings
    assert "does not answer" in said


async def test_a_stranger_cannot_take_a_listed_hotkey_even_with_its_login_to_another_relay(warnings):
    async with relay_of(ONE) as relay, relay_of(ONE) as other, relayed(relay.address, ONE) as server:
        forged = TWO.sign(login_statement(relay.inner._host_key)).hex()
        borrowed = ONE.sign(login_statement(other.inner._host_key)).hex()
        for password in (forged, borrowed, "not hex", ""):
            with pytest.raises(asyncssh.PermissionDenied):
                await log_in(relay, ONE.address, password)
        assert (await Dendrite().ask(server.dialled, QUERY)).next
    assert warnings[0] == f"Refused 127.0.0.1: it cannot sign as {ONE.address}"
    assert sum(line.startswith("Refused") for line in warnings) == 1


async def test_a_listed_server_gets_no_shell_port_or_dial_at_the_relay(tmp_path):
    async with relay_of(ONE) as relay:
        password = ONE.sign(login_statement(relay.inner._host_key)).hex()
        async with log_in(relay, ONE.address, password) as line:
            for ask in (line.create_process, lambda: line.open_connection("127.0.0.1", relay.port)):
                with pytest.raises(asyncssh.ChannelOpenError):
                    await ask()
            with pytest.raises(asyncssh.ChannelListenError):
                await line.forward_remote_port("127.0.0.1", 0, "127.0.0.1", relay.port)
            with pytest.raises(asyncssh.ChannelListenError):
                await line.forward_remote_path(str(tmp_path / "socket"), str(tmp_path / "other"))


@pytest.mark.parametrize(
    "junk",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b"SSH-2.0-junk\r\n" + b"\xff" * 999,
        b"SSH-2.0-\xff\r\n",
        b"\x16" + random.Random(0).randbytes(999),
        b"\x16\x03\x01\x40\x00\x01\x00\xff\xff" + bytes(20_000),
        b"\x16",
        b"",
    ],
    ids=["http", "ssh", "not ascii", "tls", "long tls", "stalled", "silent"],
)
async def test_junk_gets_one_line_and_the_relay_lives_on(warnings, monkeypatch, junk):
    async with relay_of(ONE) as relay, relayed(relay.address, ONE) as server:
        with monkeypatch.context() as patch:
            patch.setattr(relaying, "LOGIN_SECONDS", 0.2 if len(junk) < 2 else 10)
            await asyncio.gather(answer_to(relay, junk), answer_to(relay, junk))
            await until(lambda: not relay.inner._open)
        assert (await Dendrite().ask(server.dialled, QUERY)).next
        [said] = warnings
    assert said.startswith("Refused 127.0.0.1: ")


def greeting_to(name):
    sent = ssl.MemoryBIO()
    tls = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name)
    with contextlib.suppress(ssl.SSLWantReadError):
        tls.do_handshake()
    return sent


@pytest.mark.slow
async def test_a_name_that_is_not_ascii_gets_one_line(tmp_path):
    junk = greeting_to("cafXX").read().replace(b"cafXX", "café".encode())
    with Process(
        tmp_path / "log", "logitnet", "relay", "--relay.port=0", "--relay.allow", ONE.address
    ) as relay:
        before = relay.wait_for("listed server").output
        for _ in range(2):
            await answer_to(SimpleNamespace(port=int(re.search(r"127.0.0.1:(\d+)", before)[1])), junk)
        [said] = relay.output.removeprefix(before).splitlines()
    assert "Refused 127.0.0.1" in said


async def test_a_greeting_may_come_in_pieces():
    sent = greeting_to(ONE.address)
    async with relay_of(ONE) as relay, relayed(relay.address, ONE):
        reader, writer = await asyncio.open_connection(*split_address(relay.address))
        while piece := sent.read(40):
            writer.write(piece)
            await asyncio.sleep(0.001)
        assert await reader.readexactly(3) == b"\x16\x03\x03"  # the server's own hello
        writer.close()


@pytest.mark.parametrize("limit", ["MAX_CONNECTIONS", "MAX_FROM_ONE_ADDRESS"])
async def test_connections_past_a_limit_are_refused_until_one_ends(warnings, monkeypatch, limit):
    monkeypatch.setattr(relaying, limit, 3)
    async with relay_of(ONE) as relay, relayed(relay.address, ONE) as server:
        held = [await asyncio.open_connection("127.0.0.1", relay.port) for _ in range(3)]
        assert (await refusal(server.dialled)).kind is FailureKind.UNREACHABLE
        assert "the relay takes" in warnings[0]
        for _, writer in held:
            writer.close()
        await until(lambda: not relay.inner._open)
        assert (await Dendrite().ask(server.dialled, QUERY)).next


@pytest.mark.parametrize("trick", ["swap", "own name", "end the TLS"])
async def test_a_relay_that_swaps_or_impersonates_a_server_is_sent_no_text(trick):
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        relay = await enter(relay_of(ONE, TWO))
        real = await enter(relayed(relay.address, ONE))
        # Signing as ONE stands for passing the greeting on to the real server, and its reply back.
        credentials = Credentials.generate((TWO if trick == "swap" else ONE).address)
        false = await enter(
            serving(Honest(), ONE if trick == "end the TLS" else TWO, credentials=credentials)
        )
        false.axon.certificate = real.axon.certificate if trick == "end the TLS" else credentials.certificate
        await enter(Tunnel(relay.address, TWO, false.endpoint.address).kept_open())
        relay.inner._servers[ONE.address] = relay.inner._servers[TWO.address]
        assert (await refusal(real.dialled)).kind is FailureKind.UNAUTHENTICATED
        await refusal(Endpoint(relay.address, real.key, real.axon.certificate))  # as a validator
        assert not false.service.queries and not real.service.queries


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("logitnet relay", "--relay.allow"),
        ("logitnet relay --relay.allow nobody", "must be a hotkey"),
        ("core_server --axon.relay 127.0.0.1", "HOST:PORT"),
        ("core_server --axon.relay 127.0.0.1:1 --axon.ip 0.0.0.0", "Give one"),
        (f"core_server --neuron.quota_bytes {10**20}", "should be less than"),
        ("logitnet query x --address nobody@127.0.0.1:1", "must be a hotkey"),
    ],
)
@pytest.mark.slow
def test_a_mistaken_flag_is_one_line(line, words):
    program, *flags = line.split()
    done = run(program, *flags)
    [said] = done.stderr.splitlines()
    assert done.returncode == 2 and words in said
