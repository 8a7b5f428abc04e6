"""Streams and generations on one small budget of cache, against what each gives alone."""

import asyncio
import contextlib
import random
import threading

import numpy as np
import pytest

from neurons.engine import scheduler
from neurons.engine.worker import URGENT
from protocol.errors import FailureKind, QueryError
from protocol.rpc.generation import GenerationRequest
from tests.direct import Pair, byte_model, stream_nats
from tests.generation import until
from tests.network import model_service
from tests.peers import UNSEEN_TEXT
from tests.tiny import tiny_gpt2
from utils.jobs import once

WINDOW = 96
CONTEXTS = ["The capital of France is", "A", "One, two, three, four, five, six, seven", "So it"]


@pytest.fixture(scope="module", params=["plain", "fused"])
def served(request, tmp_path_factory):
    width = {"plain": 16, "fused": 128}[request.param]
    served = Pair(
        byte_model(tmp_path_factory.mktemp("model"), hidden_size=width, max_position_embeddings=WINDOW)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITNET_HOME", str(tmp_path_factory.mktemp("home")))
        assert served.model.shares_steps == (request.param == "fused")
    return served


@contextlib.contextmanager
def cramped(model, tokens):
    """A service that may cache this many tokens, and fails the test if it ever sets aside more."""
    with model_service(model) as service:
        runner, held = service.scheduler, [0]
        runner.limit, schedule = model.cache_bytes(1, tokens), runner.schedule
        runner.schedule = lambda: (schedule(), held.append(runner.cached_bytes))
        yield service
    assert 0 < max(held) <= runner.limit


async def generate(service, prompt, count, seed):
    text, request = "", GenerationRequest([prompt], count, temperature=1, seed=seed, truncate=True)
    with service.generator.generate(request) as pieces:
        while not (piece := await pieces.get()).finish:
            text += piece.text
    return text + piece.text


def random_work(dice, model):
    """A call, as a function of a service. Some outgrow the window, and some the whole budget."""

    def text(most):
        start = dice.randrange(10_000)
        return UNSEEN_TEXT[start : start + dice.randint(1, most)]

    if dice.random() < 0.4:
        arguments = text(70), dice.randint(1, 50), dice.randrange(99)
        return lambda service: generate(service, *arguments)
    rows, stake = dice.choice([1, 2, 5, 18]), dice.choice([0, 0, 1, 5])
    contexts = [text(min(110, 280 // rows)) for _ in range(rows)]
    targets = [model.tokenizer.encode(text(36)) for _ in range(rows)]
    return lambda service: stream_nats(
        service.stream(contexts, stake), targets, model.tokenizer.vocabulary.width
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
async def test_streams_and_generations_at_random_each_get_what_they_get_alone(served, seed, monkeypatch):
    monkeypatch.setattr(scheduler, "HEADROOM", 8)
    monkeypatch.setattr(scheduler, "WAIT_SECONDS", 0.01)
    monkeypatch.setattr(scheduler, "WAIT_SECONDS_A_TOKEN", 0)
    monkeypatch.setattr("neurons.engine.worker.QUIET_SECONDS", 0.01)
    dice, model = random.Random(seed), served.model
    calls = [random_work(dice, model) for _ in range(10)]
    with model_service(model) as service:
        alone = [await call(service) for call in calls]

    async def later(call, slices, patience):
        for _ in range(slices):
            await service.scheduler.worker.run(once(lambda: None), URGENT)
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(call(service), patience)

    with cramped(model, 300) as service:
        quitters = [
            later(random_work(dice, model), dice.randrange(30), 0.05 * dice.random()) for _ in range(3)
        ]
        together = await asyncio.gather(*(later(call, dice.randrange(30), 120) for call in calls), *quitters)
        await until(lambda: not service.scheduler.cached_bytes)
    for found, expected in zip(together, alone, strict=False):
        if isinstance(expected, str):
            assert found == expected
        else:  # float16 on the wire
            np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(("holder", "comer"), [(0, 0), (1, 5)])
async def test_a_silent_caller_that_holds_the_cache_keeps_nobody_out_and_loses_nothing(
    served, holder, comer, monkeypatch
):
    monkeypatch.setattr(scheduler, "WAIT_SECONDS", 0.01 if holder == comer else 1e6)
    targets, width = [served.tokenizer.encode(" and so on")] * 4, served.tokenizer.vocabulary.width
    with cramped(served.model, 4 * WINDOW) as service:
        silent = service.stream(CONTEXTS, holder)
        await silent.start()
        nats = await stream_nats(service.stream(CONTEXTS, comer), targets, width)
        buckets = await silent.advance(np.array(targets)[:, 0], np.ones(4, bool))
    for context, target, found, message in zip(CONTEXTS, targets, nats, buckets, strict=True):
        ids = served.tokenizer.encode(context)
        np.testing.assert_allclose(found, served.direct_losses(ids, target), rtol=2e-3, atol=2e-3)
        first_bucket = np.exp(served.direct(ids + target[:1])[-1, :width]).sum()
        assert message[0] == pytest.approx(np.log(first_bucket), rel=2e-3, abs=2e-3)


async def test_scoring_takes_the_cache_from_generation_and_they_share_passes_where_they_can(
    served, monkeypatch
):
    model, passes = served.model, []
    step_together = model.step_together
    monkeypatch.setattr(
        model, "step_together", lambda steps: (passes.append(len(steps)), step_together(steps))
    )
    monkeypatch.setattr("neurons.engine.worker.REST", 0)  # a slow read could rest through the whole stream
    monkeypatch.setattr(model.tokenizer, "eos", None)
    monkeypatch.setattr(model.tokenizer, "ends", frozenset())
    targets, width = [model.tokenizer.encode(" and so on, and on")], model.tokenizer.vocabulary.width
    for tokens, most in ((WINDOW, 1), (10 * WINDOW, 1 + model.shares_steps)):
        with cramped(model, tokens) as service:
            writing = asyncio.create_task(generate(service, "Once", 5_000, 0))
            await until(lambda: service.generator.cached_bytes)
            await stream_nats(service.stream(["So"], 0), targets, width)
            assert (writing.done(), max(passes)) == (False, most)
            writing.cancel()
            await until(lambda: not service.scheduler.cached_bytes)


async def test_only_a_stream_that_would_not_fit_an_idle_server_is_refused(tmp_path):
    model = Pair(byte_model(tmp_path)).model
    model.state_bytes_per_row = 1 << 20  # recurrent state counts too
    with model_service(model) as service:
        service.scheduler.limit = 3 << 20
        await service.stream(CONTEXTS[:2], 0).start()
        with pytest.raises(QueryError, match="3 MiB that the server may cache") as caught:
            await service.stream(CONTEXTS, 0).start()
    assert caught.value.kind is FailureKind.BUSY


async def test_reading_full_rows_again_pauses_so_that_other_callers_get_their_turn(tmp_path):
    with model_service(Pair(byte_model(tmp_path)).model) as service:
        stream, has_read = service.stream(["a" * 256] * 16, 0), threading.Event()

        def bystander():
            turns = 0
            while not has_read.is_set():
                turns += stream.sequences[0].logits is None
                yield
            return turns

        await stream.start()
        counted = service.scheduler.worker.submit(bystander(), 0)
        await stream.advance(np.full(16, 70), np.ones(16, bool))
        has_read.set()
        turns = await asyncio.wrap_future(counted)
    assert turns >= 4


@pytest.mark.slow
async def test_clients_that_loop_huge_prompts_get_few_turns_while_text_is_scored(tmp_path):
    model, refusals = Pair(tiny_gpt2(tmp_path)).model, []

    async def loop():
        while True:
            with service.generator.generate(GenerationRequest([UNSEEN_TEXT[:10_000] * 30], 1)) as pieces:
                refusals.append(await pieces.get())

    with model_service(model) as service:
        loops = [asyncio.create_task(loop()) for _ in range(2)]
        await until(lambda: refusals)
        with contextlib.closing(service.stream(["So"], 0)) as stream:
            await stream.start()
            for _ in range(40):
                await asyncio.sleep(0.003)  # a round trip, in which the worker has nothing else to do
                await stream.advance(np.array([70]), np.array([True]))
        for task in loops:
            task.cancel()
    assert "over the window" in str(refusals[0]) and len(refusals) < 15  # not one for each of the 40 turns
