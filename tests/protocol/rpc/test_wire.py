"""Axon and dendrite over real gRPC: signatures, replays, limits, TLS and streams."""

import asyncio
import contextlib
import random
import time
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from protocol import Dendrite, Endpoint, FailureKind, Hotkey, Query, QueryError
from protocol import wire_pb2 as wire
from protocol.rpc import auth, codec, quiz
from protocol.rpc.admission import Admission, Policy
from protocol.rpc.receipts import Ticket
from protocol.rpc.transport import SERVICE, Credentials
from protocol.synapse import Asked, Message
from tests.network import serving
from tests.peers import Altered, Honest

QUERY = Query(np.array([[1, 2, 3]]), next_topk=4, lm_topk=2)
UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED


async def raw(server, method, data):
    """The status, and the reply or the details, of one call that no dendrite has checked."""
    async with grpc.aio.insecure_channel(
        server.endpoint.address, [("grpc.use_local_subchannel_pool", 1)]
    ) as channel:
        try:
            return grpc.StatusCode.OK, await channel.unary_unary(f"/{SERVICE}/{method}")(data)
        except grpc.aio.AioRpcError as error:
            return error.code(), error.details()


async def signed(server, body=None, purpose="forward request"):
    async with Dendrite().connect(server.endpoint) as connection:
        return connection._exchange().seal(purpose, codec.encode_query(QUERY) if body is None else body)


async def failure(awaitable):
    with pytest.raises(QueryError) as caught:
        await awaitable
    return caught.value


@pytest.mark.parametrize(
    "change",
    [
        lambda e: e.ClearField("signature"),
        lambda e: setattr(e, "signature", bytes(64)),
        lambda e: setattr(
            e, "signature", Hotkey.generate().sign(auth.signed_text("forward request", e, e.body))
        ),
        lambda e: setattr(e, "body", codec.encode_query(Query(np.array([[9]])))),
        lambda e: setattr(e, "time_ms", e.time_ms + 1),
        lambda e: setattr(e, "sender", "not a hotkey"),
        lambda e: e.Clear(),
    ],
)
async def test_a_request_that_its_sender_did_not_sign_never_reaches_the_model(change):
    async with serving(Honest()) as server:
        change(request := await signed(server))
        assert (await raw(server, "Forward", request.SerializeToString()))[0] == UNAUTHENTICATED
        assert not server.service.queries


async def test_a_replay_is_refused_at_once_after_a_restart_and_elsewhere():
    async with serving(Honest()) as server, serving(Honest()) as other:
        request = (await signed(server)).SerializeToString()
        assert (await raw(server, "Declare", request))[0] == UNAUTHENTICATED
        assert (await raw(server, "Forward", request))[0] == grpc.StatusCode.OK
        assert await raw(server, "Forward", request) == (UNAUTHENTICATED, "the request is a replay")
        assert await raw(other, "Forward", request) == (
            UNAUTHENTICATED,
            "the message was meant for another hotkey",
        )
    async with serving(Honest(), server.hotkey) as restarted:
        status, detail = await raw(restarted, "Forward", request)
        assert (status, "last started" in detail) == (UNAUTHENTICATED, True)


@pytest.mark.parametrize(
    ("offset", "complaint"), [(5, None), (-5, None), (600, "600 s ahead"), (-600, "600 s behind")]
)
async def test_clocks_may_differ_by_seconds_and_not_by_minutes(monkeypatch, offset, complaint):
    async with serving(Honest()) as server:
        now = time.time()
        monkeypatch.setattr(auth, "time", SimpleNamespace(time=lambda: now + offset))
        request = await signed(server)
        monkeypatch.setattr(auth, "time", SimpleNamespace(time=lambda: now))
        status, detail = await raw(server, "Forward", request.SerializeToString())
        assert complaint in detail if complaint else status == grpc.StatusCode.OK


async def test_a_request_is_bound_to_its_network():
    async with serving(Honest(), network="theirs") as server:
        assert "same --network.charter" in (await failure(Dendrite().ask(server.endpoint, QUERY))).detail
        assert (await Dendrite(network="theirs").ask(server.endpoint, QUERY)).next


async def test_a_reply_over_4_mb_works_and_one_over_our_cap_is_refused_with_both_sizes():
    large = Query(np.zeros((16, 128), int), 0, 512)
    async with serving(Honest()) as server:
        assert (await Dendrite().ask(server.endpoint, large)).lm.tokens.shape == (16, 128, 512)
        async with Dendrite().connect(server.endpoint, max_reply_bytes=1_000_000) as connection:
            error = await failure(connection.forward(large))
    assert error.kind is FailureKind.BAD_REPLY
    assert "6291" in error.detail
    assert "1004096" in error.detail


def test_a_batch_of_64_by_1024_is_within_the_limits():
    query = codec.decode_query(codec.encode_query(Query(np.ones((64, 1024), int), 4096, 512)))
    assert query.tokens.shape == (64, 1024)


@pytest.mark.parametrize(
    ("query", "limit"),
    [
        (Query(np.zeros((257, 1))), "rows: 257"),
        (Query(np.zeros((1, 4097))), "tokens in a row: 4,097"),
        (Query(np.zeros((1, 0))), "tokens in a row: 0"),
        (Query(np.zeros((1, 1)), 50_258), "top-k: 50,258"),
        (Query(np.zeros((1, 1)), 0, 0), "no synapse"),
        (Query(np.full((1, 1), 50_257)), "token id: 50,257"),
        (Query(np.zeros((64, 1024)), 0, 50_257), "bytes in the reply"),
    ],
)
async def test_limits_are_checked_before_any_model_work(query, limit):
    async with serving(Honest()) as server:
        request = await signed(server, codec.encode_query(query))
        status, detail = await raw(server, "Forward", request.SerializeToString())
        assert (status, limit in detail, server.service.queries) == (
            grpc.StatusCode.INVALID_ARGUMENT,
            True,
            [],
        )


async def test_a_bug_in_the_service_is_a_named_error_and_the_server_goes_on():
    async with serving(Altered(Honest(), lambda reply, query: 1 / (query.next_topk - 4) and reply)) as server:
        error = await failure(Dendrite().ask(server.endpoint, QUERY))
        assert (error.kind, "ZeroDivisionError" in error.detail) == (FailureKind.SERVER_ERROR, True)
        assert (await Dendrite().ask(server.endpoint, Query(QUERY.tokens, 5))).next


async def test_two_axons_never_share_a_port():
    async with serving(Honest()) as server:
        with pytest.raises(OSError, match=server.endpoint.address):
            async with serving(Honest(), port=int(server.endpoint.address.split(":")[1])):
                pass


async def test_the_standard_health_service_answers():
    async with serving(Honest()) as server, grpc.aio.insecure_channel(server.endpoint.address) as channel:
        reply = await health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=SERVICE)
        )
        assert reply.status == reply.SERVING


async def test_tls_trusts_only_the_certificate_that_the_hotkey_signed():
    async with serving(Honest(), credentials=Credentials.generate()) as server:
        address = server.endpoint.address
        for endpoint in (server.endpoint, address):
            async with Dendrite().connect(endpoint) as connection:
                assert connection.encrypted
                assert (await connection.forward(QUERY)).next
        for certificate in (Credentials.generate().certificate, b"not PEM"):
            await failure(Dendrite().ask(Endpoint(address, server.key, certificate), QUERY))
        server.axon.certificate = Credentials.generate().certificate  # as if another had ended the TLS
        assert "TLS certificate" in (await failure(Dendrite().ask(address, QUERY))).detail
        assert len(server.service.queries) == 2


@pytest.mark.parametrize(
    "address", ["", "localhost", "unix:/tmp/x", "127.0.0.1:0", "127.0.0.1:99999", "a b:1"]
)
async def test_an_address_that_is_not_host_and_port_is_never_dialled(address):
    assert "HOST:PORT" in (await failure(Dendrite().ask(address, QUERY))).detail


async def test_next_phrases_gives_text_likeliest_first():
    async with serving(Honest()) as server:
        phrases = await Dendrite().next_phrases(server.endpoint.address, "The capital of France is", topk=3)
    assert " the" in dict(phrases)
    assert [p for _, p in phrases] == sorted((p for _, p in phrases), reverse=True)


async def test_a_silent_caller_frees_its_stream():
    admission = Admission(Policy(stream_idle_seconds=0.5))
    async with serving(Honest(), admission=admission) as server, Dendrite().connect(server.endpoint) as line:
        with pytest.raises(QueryError, match="silent"):
            async with line.stream(server.service.vocabulary) as stream:
                await stream.start(["Some text"])
                assert server.service.open_streams == 1
                while server.service.open_streams:
                    await asyncio.sleep(0.05)
                await stream.within(np.array([0]))
    assert not admission.streams


async def test_a_stream_ends_with_a_signature_over_what_both_sides_saw():
    async def converse(tamper):
        async with line.stream(await line.vocabulary()) as stream:
            await stream.start(["Some text"])
            await stream.within(np.array([0]))
            if tamper:
                stream._transcript.add(b"never sent")
            return await stream.advance(np.array([3]), np.array([False]))

    async with serving(Honest()) as server, Dendrite().connect(server.endpoint) as line:
        assert len(await converse(False)) == 0
        assert "another transcript" in (await failure(converse(True))).detail
        assert server.service.open_streams == 0


@contextlib.asynccontextmanager
async def imitation(status, data):
    """A gRPC server that greets properly, and then answers everything with one status or one message."""
    from protocol.rpc.axon import Axon

    class Imitation(Axon):
        async def _forward(self, _, context):
            return await context.abort(status, "\x1b[2J" * 500) if status else data

        async def _stream(self, _, context):
            await (context.abort(status, "no") if status else context.write(data))

    axon = Imitation(Honest(), Hotkey.generate())
    port = axon.bind("127.0.0.1", 0)
    await axon.start()
    yield f"127.0.0.1:{port}"
    await axon.stop()


@pytest.mark.parametrize(
    ("status", "data"),
    [*((code, b"") for code in list(grpc.StatusCode)[1:]), (None, b""), (None, b"\xff" * 9)],
)
async def test_whatever_a_server_ends_a_call_with_is_a_query_error(status, data):
    async with imitation(status, data) as address, Dendrite().connect(address) as line:
        assert len((await failure(line.forward(QUERY))).detail) <= 300
        await failure(line.stream(Honest().vocabulary).__aenter__())


def mutations(data, dice, count):
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(dice.randint(1, 4)):
            at = dice.randrange(len(mutant) + 1)
            mutant[at : at + dice.choice([0, 1, 1, 4, 999])] = dice.randbytes(dice.choice([0, 1, 1, 4]))
        yield bytes(mutant)


async def test_fuzzed_messages_are_parsed_or_refused_by_name():
    service, gate = Honest(), auth.RequestVerifier(Hotkey.generate(), "local")
    envelope = auth.Exchange(Hotkey.generate(), gate._hotkey.address, "local", gate.session, bytes(16)).seal(
        "x", b"y"
    )
    asked = [Asked("Which?", ("one", "two"))]
    parsers = [
        (codec.encode_query(QUERY), codec.decode_query),
        (codec.encode_reply(await service.forward(QUERY, 0)), lambda data: codec.decode_reply(data, QUERY)),
        (
            codec.encode_vocabulary(type(service.vocabulary)((b"a", b"", b"bc"), b"{}")),
            codec.decode_vocabulary,
        ),
        (
            wire.Contexts(
                rows=map(codec.encode_context, ["naïve", (Message("user", "地球"),)])
            ).SerializeToString(),
            lambda data: codec.decode_contexts(codec.parse(wire.Contexts, data, codec.REQUEST).rows),
        ),
        (quiz.encode_quiz(quiz.Quiz(asked, bytes(32), Ticket(bytes(32), 1))), quiz.decode_quiz),
        (
            quiz.encode_sheet(quiz.SignedSheet("cloze", [[0.25, 0.75]], b"", b"")),
            lambda data: quiz.decode_sheet(data, asked),
        ),
        (bytes(12), lambda data: codec.decode_log_probabilities(data, (2, 3))),
        (
            envelope.SerializeToString(),
            lambda data: gate.open("x", codec.parse(wire.Signed, data, codec.REQUEST)),
        ),
    ]
    for seed, (valid, parse) in enumerate(parsers):
        parse(valid)
        refusals = 0
        for data in mutations(valid, random.Random(seed), 3_000):
            try:
                parse(data)
            except QueryError as error:
                refusals += bool(error.detail)
        assert refusals > 1_000


async def test_fuzzed_stream_moves_never_cause_an_internal_error():
    outcomes, dice = [], random.Random(0)
    moves = [
        wire.Move(contexts=wire.Contexts(rows=map(codec.encode_context, ["some", "text"]))),
        wire.Move(buckets=codec.pack([1, 2], "<u4")),
        wire.Move(tokens=wire.Tokens(ids=codec.pack([25, 45], "<u4"), keep=b"\1\1")),
    ]
    service = Honest()
    service.predict = lambda histories: np.ones((len(histories), 400))
    async with (
        serving(service, observe=lambda *seen: outcomes.append(seen[1])) as server,
        Dendrite().connect(server.endpoint) as line,
    ):
        for turn in range(90):
            with contextlib.suppress(QueryError):
                async with line.stream(service.vocabulary) as stream:
                    for move in moves[: turn % 3]:
                        await stream._play(move)
                    await stream._call.write(next(mutations(moves[turn % 3].SerializeToString(), dice, 1)))
                    await stream._receive()
    assert outcomes.count("bad request") > 45
    assert "server error" not in outcomes
    assert service.open_streams == 0


@pytest.mark.parametrize(("module", "older"), [("axon", "server"), ("dendrite", "caller")])
async def test_neurons_whose_wire_differs_say_which_to_upgrade(module, older, monkeypatch):
    monkeypatch.setattr(f"protocol.rpc.{module}.WIRE", 0)
    async with serving(Honest()) as server:
        with pytest.raises(QueryError, match=f"different versions of logitnet. Upgrade the {older}$"):
            await Dendrite().next_phrases(server.endpoint, "A")
