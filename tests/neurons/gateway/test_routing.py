"""Which server answers, and what a client sees when one fails."""

import asyncio
import contextlib
import math

import openai
import pytest

from neurons.gateway import router
from protocol import FailureKind, QueryError
from protocol.rpc.admission import Admission, Policy
from protocol.rpc.generation import NO_CHAT_TEMPLATE, FinishReason, Piece
from tests.generation import Scripted, gateway, until
from tests.network import serving
from tests.peers import Honest

HELLO = [{"role": "user", "content": "Hello"}]


async def serve(network, model, generator=None, **options):
    return await network.serve(Honest(model=model), generator=generator or Scripted.saying(model), **options)


def rank(network, *servers):
    weights = {server.key: 0.5**place for place, server in enumerate(servers)}
    network.membership.publish_weights(network.hotkey, weights, b"")


async def answer(client, model="best", prompt="x"):
    reply = await client.completions.create(model=model, prompt=prompt)
    return reply.model, reply.choices[0].text


async def test_best_follows_the_ranking(network, client):
    first, second = await serve(network, "first"), await serve(network, "second")
    for order in ((second, first), (first, second)):
        rank(network, *order)
        names = [server.service.model for server in order]
        assert await answer(client) == (names[0], names[0])
        assert [model.id async for model in client.models.list()] == ["best", *names]


async def test_a_server_is_named_by_model_uid_or_hotkey_and_cannot_take_anothers_name(network, client):
    real = await serve(network, "org/small")
    uid = str((await client.models.retrieve("org/small")).uid)
    impostors = [await serve(network, name, Scripted.saying("impostor")) for name in (real.key, uid, "best")]
    twin = await serve(network, "org/small", Scripted.saying("twin"))
    rank(network, impostors[0], impostors[1], real, twin)
    for name in ("org/small", "small", uid, real.key):
        assert await answer(client, name) == ("org/small", "org/small")
    assert await answer(client, twin.key) == (twin.key, "twin")
    listed = [model.id async for model in client.models.list()]
    assert sorted(listed) == sorted(["best", "org/small", *(server.key for server in (*impostors, twin))])
    with pytest.raises(openai.NotFoundError, match="Did you mean org/small") as caught:
        await answer(client, "org/smal")
    assert caught.value.code == "model_not_found"


async def test_the_next_server_answers_where_the_best_makes_no_token(network, client):
    dead = await serve(network, "dead")
    await dead.axon.stop()
    failing = [
        dead,
        await serve(network, "closed", admission=Admission(Policy(open=False))),
        await serve(network, "nan", Scripted(Piece(0, "", 1, 0), QueryError(FailureKind.NAN, "NaN"))),
        await serve(network, "base", Scripted(QueryError(FailureKind.BAD_REQUEST, NO_CHAT_TEMPLATE))),
        await network.serve(Honest(model="old")),
    ]
    rank(network, *failing, await serve(network, "good"))
    assert await answer(client) == ("good", "good")
    chunks = [
        c async for c in await client.chat.completions.create(model="best", messages=HELLO, stream=True)
    ]
    assert {chunk.model for chunk in chunks} == {"good"}
    for model, prompt, status, words in [
        ("dead", "x", 502, "dead: unreachable"),
        ("best", [1, 2], 502, "dead: unreachable"),  # ids would mean something else to the next
        ("closed", "x", 502, "--wallet.hotkey"),
        ("old", "x", 400, "does not generate text"),
    ]:
        with pytest.raises(openai.APIStatusError, match=words) as caught:
            await answer(client, model, prompt)
        assert caught.value.status_code == status


async def test_a_server_that_timed_out_is_tried_last_for_a_while(network, client, monkeypatch):
    silent = Scripted(QueryError(FailureKind.TIMEOUT, "no reply"))
    rank(network, await serve(network, "silent", silent), await serve(network, "good"))
    monkeypatch.setattr(router, "PASS_OVER_SECONDS", math.inf)
    assert [await answer(client) for _ in range(3)] == [("good", "good")] * 3
    assert len(silent.requests) == 1
    silent.script = Scripted.saying("back").script
    monkeypatch.setattr(router, "PASS_OVER_SECONDS", 0)
    assert await answer(client) == ("silent", "back")


async def test_a_failure_in_mid_answer_is_an_error_and_no_other_model_goes_on(network, client):
    first = await serve(network, "first", Scripted("one", QueryError(FailureKind.NAN, "NaN")))
    rank(network, first, await serve(network, "second"))
    with pytest.raises(openai.InternalServerError, match="first failed in mid-answer: nan"):
        await answer(client)
    stream = await client.chat.completions.create(model="best", messages=HELLO, stream=True)
    assert [(await anext(stream)).choices[0].delta.content for _ in range(2)] == ["", "one"]
    with pytest.raises(openai.APIError, match="first failed in mid-answer: nan"):
        await anext(stream)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [(), ("one",)])
async def test_a_client_that_hangs_up_ends_the_servers_work(network, client, stream, script):
    generator = Scripted(*script)
    await serve(network, "slow", generator)

    async def read():
        async with await client.chat.completions.create(
            model="best", messages=HELLO, stream=stream
        ) as chunks:
            return [chunk async for chunk in chunks]

    reading = asyncio.create_task(read())
    await until(lambda: generator.open)
    reading.cancel()
    await until(lambda: not generator.open)


class Held(Scripted):
    """It answers each call when the test puts a piece in its queue."""

    def __init__(self):
        super().__init__()
        self.queues = []

    @contextlib.contextmanager
    def generate(self, request):
        with super().generate(request) as queue:
            self.queues.append(queue)
            yield queue


@pytest.mark.parametrize(("clients", "limit"), [(50, Policy.max_generations), (5, 4)])
async def test_clients_queue_for_a_full_server(network, client, monkeypatch, clients, limit):
    queued, retry = [], router.BusyRetry
    monkeypatch.setattr(router, "BusyRetry", lambda seconds: (queued.append(seconds), retry(seconds))[1])
    monkeypatch.setattr("neurons.scoring.retry.FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr("neurons.scoring.retry.LONGEST_PAUSE_SECONDS", 0.1)
    await serve(network, "full", held := Held(), admission=Admission(Policy(max_generations=limit)))
    asking = asyncio.gather(*(answer(client) for _ in range(clients)))
    await until(lambda: held.open + queued.count(router.QUEUE_SECONDS) == clients)
    assert held.open == limit // 2
    monkeypatch.setattr(router, "QUEUE_SECONDS", 0.05)
    with pytest.raises(openai.RateLimitError, match="full: busy"):
        await answer(client)
    for at in range(clients):
        await until(lambda at=at: len(held.queues) > at)
        held.queues[at].put_nowait(Piece(0, "hi", 1, 1, finish=FinishReason.END))
    assert await asking == [("full", "hi")] * clients


async def test_best_takes_a_free_server_sooner_than_queue(network, client):
    busy = await serve(network, "busy", Scripted(QueryError(FailureKind.BUSY, "full")))
    rank(network, busy, await serve(network, "free"))
    assert await answer(client) == ("free", "free")


async def test_no_servers_is_an_error_that_says_what_to_do(client):
    assert [model async for model in client.models.list()] == []
    with pytest.raises(openai.InternalServerError, match="core_server gpt2") as caught:
        await answer(client)
    assert (caught.value.status_code, caught.value.code) == (503, "no_servers")


async def test_addresses_take_the_place_of_the_registry_in_their_order(network):
    await serve(network, "registered")
    async with (
        serving(Honest(model="a"), generator=Scripted.saying("a")) as a,
        serving(Honest(model="b"), generator=Scripted.saying("b")) as b,
        gateway(network.membership, [b.endpoint.address, a.endpoint.address]) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
    ):
        assert [(await answer(client, name))[1] for name in ("best", a.endpoint.address)] == ["b", "a"]
        assert [model.id async for model in client.models.list()] == ["best", "b", "a"]
        await b.axon.stop()
        assert await answer(client) == ("a", "a")
