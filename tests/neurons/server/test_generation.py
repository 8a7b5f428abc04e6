"""The server's Generate, on tiny models, against transformers."""

import asyncio
import collections
import contextlib
import queue
import random
import threading

import numpy as np
import pytest
import torch

from neurons.engine import scheduler
from neurons.engine.worker import GENERATION, Worker
from neurons.server.generation.completion import Completion, Detokenizer, sample
from protocol import Dendrite, FailureKind, Query, QueryError
from protocol.rpc.admission import Admission, Policy
from protocol.rpc.generation import GenerationRequest
from tests.generation import Twins, until
from tests.network import model_service, serving
from tests.tiny import tiny_gpt2, tiny_opt

PROMPTS = [
    "The capital of France is",
    "def f(n):\n",
    "a",
    "中文的" * 9,
    "one two three " * 12,
    "Why?",
    "x = 1",
    "No",
]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return Twins(tiny_gpt2(tmp_path_factory.mktemp("gpt2")))


@pytest.fixture(scope="module")
def opt(tmp_path_factory):
    return Twins(tiny_opt(tmp_path_factory.mktemp("opt")))


@contextlib.asynccontextmanager
async def connected(model, **options):
    with model_service(model) as service:
        async with (
            serving(service, generator=service.generator, **options) as server,
            Dendrite(timeout=60).connect(server.endpoint) as connection,
        ):
            yield connection, service


async def pieces_of(connection, *prompts, **options):
    return [piece async for piece in connection.generate(GenerationRequest(prompts, **options))]


class Watched:
    """A back end that counts its passes, and whose decoders may be unable to resume."""

    def __init__(self, inner, resumes=True, shares_steps=None):
        self._inner, self._resumes, self.passes = inner, resumes, 0
        self.shares_steps = inner.shares_steps if shares_steps is None else shares_steps
        self.before_pass = lambda: None

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def prefill(self, rows, capacity):
        assert max(map(len, rows)) <= capacity <= self.window
        self.before_pass()
        self.passes += 1
        decoder = yield from self._inner.prefill(rows, capacity)
        decoder.resumes &= self._resumes
        return decoder

    def step_together(self, steps):
        self.before_pass()
        self.passes += 1 if self.shares_steps else len(steps)
        self._inner.step_together(steps)


def run_staggered(model, cache_tokens, prompts, counts, gap):
    """Each prompt arrives `gap` slices after the last. Gives the ids made, and the most tokens cached."""
    worker, ended = Worker(), queue.Queue()
    runner, completions, most = scheduler.Scheduler(worker, model.cache_bytes(1, cache_tokens)), [], 0

    def send(piece):
        nonlocal most
        most = max(most, runner.cached_bytes // model.cache_bytes_per_token)
        if isinstance(piece, Exception) or piece.finish:
            ended.put(piece)

    def arrive():
        for prompt, count in zip(prompts, counts, strict=True):
            completions.append(
                Completion(model, runner.reach(model), GenerationRequest([prompt], count), 0, send)
            )
            runner.add(completions[-1])
            for _ in range(gap):
                yield

    worker.post(arrive(), GENERATION)
    try:
        assert not any(isinstance(ended.get(timeout=60), Exception) for _ in prompts)
    finally:
        worker.stop()
    assert runner.cached_bytes == 0
    return [each.sequence.tokens[each.prompt_tokens :] for each in completions], most


@pytest.mark.parametrize(
    ("family", "cache_tokens", "options"),
    [
        ("gpt2", 10_000, {}),
        ("gpt2", 10_000, {"shares_steps": False}),
        ("opt", 130, {}),
        ("gpt2", 200, {}),
        ("opt", 10_000, {"resumes": False}),
    ],
)
def test_answers_that_overlap_are_each_what_transformers_makes_alone(
    family, cache_tokens, options, request, monkeypatch
):
    monkeypatch.setattr(scheduler, "HEADROOM", 5)
    twins, counts = request.getfixturevalue(family), [24, 3, 17, 9, 12, 1, 20, 14]
    made, most = run_staggered(Watched(twins.backend, **options), cache_tokens, PROMPTS, counts, gap=3)
    assert made == [twins.greedy(prompt, count) for prompt, count in zip(PROMPTS, counts, strict=True)]
    assert 0 < most <= cache_tokens


def test_a_short_row_goes_on_after_its_long_neighbour_has_filled_the_window(gpt2):
    prompts, counts = [[7] * 250, [8, 9]], [6, 20]
    made, _ = run_staggered(gpt2.backend, 10_000, prompts, counts, gap=0)
    assert made == [gpt2.greedy(prompt, count) for prompt, count in zip(prompts, counts, strict=True)]


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_eight_requests_that_arrive_apart_share_the_models_passes(family, request):
    model = Watched(request.getfixturevalue(family).backend)
    made, _ = run_staggered(model, 10_000, PROMPTS, [60] * 8, gap=2)
    assert sum(map(len, made)) == 8 * 60
    assert model.passes < 2 * 60


@pytest.mark.parametrize("family", ["gpt2", "opt"])
async def test_echoed_and_new_log_probabilities_are_those_of_one_plain_pass(family, request):
    twins, prompt = request.getfixturevalue(family), "The capital of France is"
    ids = twins.tokenizer.encode(prompt)
    bos = len(ids) - 5
    whole = ids + twins.greedy(ids, 4)
    expected = twins.logprobs(whole[:-1])
    async with connected(twins.backend) as (connection, _):
        pieces = await pieces_of(connection, prompt, ids, ids[bos:], max_tokens=4, logprobs=3, echo=True)
    for index, hidden in enumerate((bos, 0, bos)):  # an added BOS is not echoed
        own = [piece for piece in pieces if piece.index == index]
        tokens = [token for piece in own for token in piece.tokens]
        assert len(tokens) == len(whole) - hidden and own[-1].prompt_tokens == len(ids)
        assert hidden or tokens.pop(0).logprob is None
        chosen = expected[range(len(whole) - 1), whole[1:]]
        assert [token.logprob for token in tokens] == pytest.approx(chosen.tolist(), abs=2e-3)
        tops = [[other.logprob for other in token.top] for token in tokens]
        np.testing.assert_allclose(tops, expected.topk(3).values, atol=2e-3)


async def test_any_of_the_models_end_tokens_ends_the_text_and_is_not_in_it(gpt2, monkeypatch):
    made = gpt2.greedy("Why?", 12)
    monkeypatch.setattr(gpt2.backend.tokenizer, "ends", frozenset([made[-1]]))
    before = made[: made.index(made[-1])]
    async with connected(gpt2.backend) as (connection, _):
        pieces = await pieces_of(connection, "Why?", max_tokens=50)
    assert "".join(piece.text for piece in pieces) == gpt2.tokenizer.decode(before)
    assert (pieces[-1].finish, pieces[-1].new_tokens) == ("end", len(before) + 1)


async def test_a_text_over_the_window_is_refused_unless_it_may_be_truncated(gpt2):
    long = list(range(300))
    async with connected(gpt2.backend) as (connection, _):
        for prompt, count in ((long, None), (long[:250], 7)):
            with pytest.raises(QueryError, match=f"is 256 tokens, but the prompt has {len(prompt)}"):
                await pieces_of(connection, prompt, max_tokens=count)
        with pytest.raises(QueryError, match="token id in the prompt: 60,000 is outside"):
            await pieces_of(connection, [60_000])
        assert (await pieces_of(connection, long[:250]))[-1].new_tokens == 6
        pieces = await pieces_of(connection, long, max_tokens=80, truncate=True)
    assert pieces[0].text == gpt2.text(long[-256:], 1)
    assert pieces[-1].truncated and pieces[-1].new_tokens == 80


async def test_a_challenge_waits_one_step_at_most_and_a_caller_that_goes_frees_the_cache(gpt2):
    model, let_one_pass, seen = Watched(gpt2.backend), threading.Semaphore(0), []
    model.before_pass = lambda: (seen.append("pass"), let_one_pass.acquire())
    model.predict = lambda *args: (seen.append("challenge"), gpt2.backend.predict(*args))[1]
    # One key for both, and one seat for its queries: generation must not take it.
    admission = Admission(Policy(max_queue=2, max_streams=2), lambda _: 1)
    async with connected(model, admission=admission) as (connection, service):
        try:
            answer = connection.generate(GenerationRequest(["a"], 200))
            let_one_pass.release(2)
            await anext(answer)
            await until(lambda: len(seen) == 3)
            challenge = asyncio.create_task(connection.forward(Query(np.array([[1, 2, 3]]), 4)))
            await until(lambda: admission.queue)
            let_one_pass.release()
            await challenge
            assert seen[:4] == ["pass"] * 3 + ["challenge"] and service.generator.cached_bytes > 0
            await answer.aclose()
            await until(lambda: not admission.generations)
        finally:
            let_one_pass.release(1_000)
        await until(lambda: service.generator.cached_bytes == 0)
        assert model.passes <= 6


async def test_generation_obeys_admission(gpt2):
    async with connected(gpt2.backend, admission=Admission(Policy(open=False))) as (connection, _):
        for call in (pieces_of(connection, "a"), connection.tokenize("a")):
            with pytest.raises(QueryError) as caught:
                await call
            assert caught.value.kind is FailureKind.DENIED


async def test_a_failure_of_the_model_reaches_its_callers_and_the_next_call_works(gpt2):
    model = Watched(gpt2.backend)

    def fail_once():
        if model.passes == 3:
            model.passes += 1
            raise torch.OutOfMemoryError

    model.before_pass = fail_once
    async with connected(model) as (connection, _):
        with pytest.raises(QueryError, match="OutOfMemoryError"):
            await pieces_of(connection, "a", max_tokens=9)
        pieces = await pieces_of(connection, "a", max_tokens=9)
    assert "".join(piece.text for piece in pieces) == gpt2.text("a", 9)


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 0.7), (1, 0.3), (1e-5, 1)])
def test_sampling_follows_transformers_warpers(temperature, top_p):
    from transformers import TemperatureLogitsWarper, TopPLogitsWarper

    logits = torch.tensor([[0.5, 2, -torch.inf, 1, -1, 1.5]])
    warped = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(float(temperature))(None, logits))
    generator = np.random.default_rng(0)
    counts = collections.Counter(
        sample(logits[0].numpy(), temperature, top_p, generator) for _ in range(3_000)
    )
    expected = warped.softmax(-1)[0].tolist()
    assert [counts[token] / 3_000 for token in range(6)] == pytest.approx(expected, abs=0.03)
    assert all(expected[token] > 0 for token in counts)


def test_a_nan_is_never_sampled_from():
    with pytest.raises(QueryError, match="NaN"):
        sample(np.array([0, np.nan, 1], np.float32), 0, 1, np.random.default_rng())


def test_text_comes_in_whole_characters_and_never_shows_part_of_a_stop_string():
    dice = random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(dice.choices("ab地😀", k=dice.randint(1, most))) for most in (12, 4, 4))
        data, detokenizer, sent = text.encode(), Detokenizer(stops), ""
        for at in range(len(data)):
            sent += detokenizer.add(data[at : at + 1], final=at == len(data) - 1)
            if detokenizer.stopped:
                break
        # The stop that is complete first, and of two that end together, the longer.
        found = sorted((text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text)
        assert (sent, detokenizer.stopped) == ((text[: found[0][1]], True) if found else (text, False))
