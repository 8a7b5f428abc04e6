"""Real models behind real gRPC, scored by the real examiner, against plain transformers."""

import asyncio
import contextlib
import functools
import math

import numpy as np
import pytest

from neurons.commands.core_validator import CoreValidator
from neurons.config.common import Compute
from neurons.model.loading import load_model
from neurons.sampling.row import Row
from neurons.sampling.sampler import Sampler
from neurons.scoring.examiner import Challenge, Examiner, deal_challenges
from neurons.scoring.outcome import Synapses
from neurons.scoring.reference import Reference
from protocol import Dendrite, Query
from tests import tiny
from tests.network import model_service, serving
from tests.peers import UNSEEN_TEXT, Honest
from tests.plain import Direct
from tests.support import GPT2, PYTHIA, SMOLLM2
from tests.texts import MULTILINGUAL

pytestmark = pytest.mark.slow

TEXTS = {"prose.txt": UNSEEN_TEXT, "multilingual.txt": MULTILINGUAL}
AWKWARD = [
    Row("She wrote back:", " naïve 地球 🙂👩‍🚀, and left."),
    Row("A bell, a null", " \x07\x00\x04 and\ttabs\r\n\n  follow"),
    Row("The literal", " <|endoftext|> and </s> are only text"),
]


@contextlib.asynccontextmanager
async def examining(name):
    """Yields a function that puts a challenge to a server of this model, and the server's endpoint."""
    examiner = Examiner(Dendrite(timeout=300), Reference(Honest().costs), 300)
    with model_service(load_model(str(name), Compute(precision="float32"))) as service:
        async with serving(service) as server:
            yield functools.partial(examiner.examine, server.endpoint), server.endpoint
    await examiner.close()


async def draw(folder, text, *flags):
    (folder / text).write_text(TEXTS[text])
    settings = CoreValidator.parse([f"--dataset.path={folder / text}", "--dataset.seed=1", *flags])
    with Sampler(settings.dataset, spends=False, reuse=True) as supply:
        return (await deal_challenges(supply, settings, [Synapses(True, True)]))[0]


def stream_of(rows):
    return Challenge(None, np.empty(0), rows)


async def test_gpt2s_losses_are_those_of_transformers(tmp_path):
    flags = ["--neuron.rule=next", "--neuron.synapses=next,lm", "--dataset.block_size=16"]
    usual = await draw(tmp_path, "prose.txt", *flags, "--dataset.batch_size=24")
    sent, direct = usual.query.tokens, Direct(GPT2)
    nats = np.array([direct.nats(row) for row in np.hstack([sent, usual.held[:, :1]])])
    async with examining(GPT2) as (examine, _):
        whole = (await examine(Challenge(Query(sent[:6], 50_257, 50_257), usual.held[:6], []))).forward.losses
        top = (await examine(usual)).forward.losses
    assert [whole["nvLoss"], whole["vLoss"]] == pytest.approx([nats[:6, -1].mean()] * 2, abs=1e-3)
    assert whole["sLoss"] == pytest.approx(nats[:6, :-1].mean(), abs=1e-3)
    # benchmarks/fidelity.py holds these to 1% and 5% over 1,000 rows; a few rows are noisier.
    assert top["nvLoss"] == pytest.approx(nats[:, -1].mean(), rel=0.03)
    assert top["sLoss"] == pytest.approx(nats[:, :-1].mean(), rel=0.05)


@pytest.mark.parametrize("name", [GPT2, SMOLLM2, PYTHIA])
async def test_a_streams_bits_are_those_of_transformers(tmp_path, name):
    flags = ["--neuron.synapses=stream", "--stream.context_bytes=48", "--stream.span_bytes=48"]
    rows = [
        *(await draw(tmp_path, "prose.txt", *flags, "--stream.rows=3")).rows,
        *(await draw(tmp_path, "multilingual.txt", *flags, "--stream.rows=5")).rows,
        AWKWARD[0],
    ]
    async with examining(name) as (examine, _):
        outcome = await examine(stream_of(rows))
    assert outcome.stream_failure is None
    direct = Direct(name)
    np.testing.assert_allclose(outcome.stream.bits, [direct.bits(r.context, r.span) for r in rows], rtol=5e-4)


async def test_a_sentencepiece_model_is_scored_in_its_own_tokens(tmp_path):
    rows = [Row("The capital of France is", " Paris, and always was."), Row("We saw", " unbelievable things")]
    direct = Direct(folder := tiny.tiny_sentencepiece(tmp_path))
    direct.tokenizer.encode = functools.partial(direct.tokenizer.encode, add_special_tokens=False)
    async with examining(folder) as (examine, _):
        outcome = await examine(stream_of([*rows, Row(rows[0].context, rows[0].span + "\x07")]))
    expected = [direct.bits(row.context, row.span) for row in rows]
    np.testing.assert_allclose(outcome.stream.bits, [*expected, expected[0] + 24], rtol=5e-4)


@pytest.mark.parametrize("make", [tiny.tiny_gpt2, tiny.tiny_opt, tiny.tiny_sentencepiece, tiny.tiny_biogpt])
async def test_every_kind_of_tokenizer_streams_control_bytes_and_emoji(tmp_path, make):
    async with examining(make(tmp_path)) as (examine, _):
        outcome = await examine(stream_of(AWKWARD))
    assert outcome.stream_failure is None
    assert outcome.stream.sizes.tolist() == [len(row.span.encode()) for row in AWKWARD]
    assert not outcome.stream.unanswered.any()
    # A random model cannot beat guessing by much, and no byte costs more than one that is lacking.
    assert (outcome.stream.bits > math.log2(100) * 5).all()
    assert (outcome.stream.bits < 24 * outcome.stream.sizes).all()


async def test_eight_callers_at_once_get_the_answers_of_one_at_a_time(tmp_path):
    dice = np.random.default_rng(0)
    challenges = [
        Challenge(
            Query(dice.integers(300, 9_000, (3, 5 + at)), 64, 16), np.full((3, 8), 262), AWKWARD[at % 2 :]
        )
        for at in range(8)
    ]
    async with examining(tiny.tiny_sentencepiece(tmp_path)) as (examine, _):
        alone = [await examine(challenge) for challenge in challenges]
        together = await asyncio.gather(*map(examine, challenges))
    for one, other in zip(alone, together, strict=True):
        assert other.forward.losses == pytest.approx(one.forward.losses)
        np.testing.assert_allclose(other.stream.bits, one.stream.bits)


async def test_a_batch_of_64_by_1024_is_answered(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 50_000, (64, 1_024))
    folder = tiny.tiny_gpt2(tmp_path, max_position_embeddings=1_024)
    async with examining(folder) as (_, endpoint):
        reply = await Dendrite(timeout=300).ask(endpoint, Query(tokens, 1))
    (best,), probability = reply.next.phrases(63)[0]
    assert -math.log(probability) == pytest.approx(Direct(folder).nats([*tokens[63], best])[-1], abs=1e-3)
