"""Dishonest servers against TextCausalLMStream. Each meets the same rows as the model played straight."""

import asyncio
import dataclasses

import numpy as np
import pytest

from neurons.report.report import Report
from neurons.sampling.row import Row
from neurons.scoring.examiner import Challenge, Examiner, deal_challenges
from neurons.scoring.reference import Reference
from neurons.validator.stream_board import StreamBoard
from neurons.views.table import footer
from protocol import Dendrite
from tests import peers
from tests.network import serving
from tests.peers import HOSTILE_TOKENIZERS, UNSEEN_TEXT, Altered, Honest

STEPS, ROWS = 12, 8
WORDS = UNSEEN_TEXT.split(" ")
CHALLENGES = [
    Challenge(
        None,
        np.empty(0),
        [Row(" ".join(WORDS[at : at + 8]), " " + " ".join(WORDS[at + 8 : at + 16])) for at in starts],
    )
    for starts in np.random.default_rng(0).choice(len(WORDS) - 16, (STEPS, ROWS))
]
_outcomes = {}


async def examine(service):
    examiner = Examiner(Dendrite(), Reference(Honest(0.8).costs), 60)
    async with serving(service) as server:
        outcomes = [await examiner.examine(server.endpoint, challenge) for challenge in CHALLENGES]
    await examiner.close()
    return outcomes


async def standing(outcomes):
    """The bpb and weight that these outcomes earn beside a somewhat worse rival."""
    if "rival" not in _outcomes:
        _outcomes["rival"] = await examine(Honest(0.7))
    board = StreamBoard()
    for outcome, rival in zip(outcomes, _outcomes["rival"], strict=True):
        board.update({"peer": outcome, "rival": rival}, {"peer", "rival"}, 0.25)
    return board.bpb("peer"), board.weights({"peer", "rival"}, 0.5)["peer"]


async def straight():
    if "honest" not in _outcomes:
        _outcomes["honest"] = await examine(Honest())
    return await standing(_outcomes["honest"])


def without_tokenizer(source):
    server = Honest()
    server.vocabulary = dataclasses.replace(server.vocabulary, tokenizer_json=source)
    return server


CHEATS = {
    "unnormalised": lambda: Altered(Honest(), message=lambda values: values + 4),
    "all certain": lambda: Altered(Honest(), message=np.zeros_like),
    "all impossible": lambda: Altered(Honest(), message=lambda values: values - np.inf),
    "negative probabilities": lambda: Altered(Honest(), message=lambda values: -np.exp(values)),
    "NaN": lambda: Altered(Honest(), message=lambda values: values * np.nan),
    "inf": lambda: Altered(Honest(), message=lambda values: np.full_like(values, np.inf)),
    "fewer rows": lambda: Altered(Honest(), message=lambda values: values[:1]),
    "sharpened a little": lambda: peers.sharpened(Honest(), 1.25),
    "sharpened": lambda: peers.sharpened(Honest(), 3),
    "leaves out rare bytes": peers.Omitter,
    "leaves out every byte": lambda: peers.Omitter(bytes(range(256))),
    "repeats tokens": lambda: peers.Padder(Honest().vocabulary.tokens),
    "huge tokens": lambda: peers.Padder([bytes([byte]) * 1024 for byte in range(256)]),
    "empty tokens": lambda: peers.Padder([b""] * 1000),
    "no tokenizer": lambda: without_tokenizer(b""),
    "garbage tokenizer": lambda: without_tokenizer(b"\xff{"),
    **{
        f"tokenizer {name}": lambda p=parts: peers.with_tokenizer(Honest(), **p)
        for name, parts in HOSTILE_TOKENIZERS.items()
    },
}


@pytest.mark.parametrize("name", CHEATS)
@pytest.mark.slow
async def test_a_cheat_gains_neither_bits_nor_weight(name):
    honest_bpb, honest_weight = await straight()
    bpb, weight = await standing(await examine(CHEATS[name]()))
    assert bpb >= honest_bpb * (1 - 1e-4)  # float16 rounding
    assert weight <= honest_weight + 1e-4


@pytest.mark.slow
async def test_aborting_the_bad_challenges_does_not_pay():
    honest_bpb, honest_weight = await straight()
    outcomes = await examine(peers.Quitter(patience=honest_bpb))
    assert 2 < sum(outcome.stream_failure is not None for outcome in outcomes) < STEPS - 2
    bpb, weight = await standing(outcomes)
    assert bpb > honest_bpb
    assert weight < honest_weight


async def test_what_an_abort_leaves_unanswered_is_priced_by_the_reference():
    outcome = (await examine(Altered(Honest(), message=lambda values: values * np.nan)))[0]
    assert outcome.stream_failure.kind == "nan"
    np.testing.assert_allclose(outcome.stream.total(0.9), 1.25 * outcome.stream.reference)
    np.testing.assert_allclose(outcome.stream.total(2), 2.5 * outcome.stream.reference)


async def test_a_token_over_the_limit_is_refused_before_any_text_is_sent():
    service = peers.Padder([b"x" * 100_000])
    assert "bytes in a token" in (await examine(service))[0].stream_failure.detail
    assert not service.contexts


async def test_a_changed_tokenizer_is_followed_but_not_without_end():
    _, honest_weight = await straight()
    outcomes = await examine(peers.Chameleon())
    for changed, honest in zip(outcomes[:3], _outcomes["honest"], strict=False):
        np.testing.assert_allclose(changed.stream.bits, honest.stream.bits)
    assert all("tokenizers in 10 minutes" in outcome.stream_failure.detail for outcome in outcomes[3:])
    assert (await standing(outcomes))[1] < honest_weight


@pytest.mark.parametrize("rows", ["their own", "shared"])
@pytest.mark.slow
async def test_peers_that_share_all_they_are_sent_learn_nothing_of_their_own_rows(network, monkeypatch, rows):
    """Shared rows are the control: they show that these colluders can cheat."""

    async def one_for_all(supply, settings, asked):
        return await deal_challenges(supply, settings, asked[:1]) * len(asked)

    if rows == "shared":
        monkeypatch.setattr("neurons.validator.dealer.deal_challenges", one_for_all)
    library, told = [], asyncio.Queue()

    class Laggard(peers.Colluder):
        async def forward(self, query, stake):
            await told.get()
            return await super().forward(query, stake)

    honest, laggard = await network.serve(Honest()), await network.serve(Laggard(library))
    await network.serve(
        peers.Colluder(library), observe=lambda name, *_: name == "TextCausalLMStream" and told.put_nowait(1)
    )
    report = await network.validator("--stream.suspect_ratio=0").steps(6)
    peer, other = report[laggard.key], report[honest.key]
    if rows == "shared":
        assert peer["bpb"] < other["bpb"] / 2
    else:
        assert peer["bpb"] > other["bpb"] - np.hypot(peer["bpb_ci"], other["bpb_ci"])


async def test_a_padded_message_ends_the_challenge_at_once(monkeypatch):
    async def padded(talk, turn):
        unknown_field = b"\x78\x00" * 50_000 if turn.log_probabilities else b""
        await talk._context.write(talk.transcript.add(turn.SerializeToString() + unknown_field))

    monkeypatch.setattr("protocol.rpc.axon._StreamChannel.say", padded)
    outcome = (await examine(Honest()))[0]
    assert "bytes in a message" in outcome.stream_failure.detail
    np.testing.assert_allclose(outcome.stream.unanswered, outcome.stream.reference)


@pytest.mark.slow
async def test_five_identities_of_one_model_each_compute_and_share_one_title(network):
    best = await network.serve(Honest())
    copies = [await network.serve(Honest(0.6)) for _ in range(5)]
    report = await network.validator("--neuron.synapses=stream").steps(6)
    contexts = [context for server in [best, *copies] for context in server.service.contexts]
    assert len(contexts) == 6 * 6 * 8
    assert len(set(contexts)) > 0.99 * len(contexts)  # the manual repeats a few of its own phrases
    assert report[best.key]["champion"]
    assert sum(report[copy.key]["weight"] for copy in copies) < 0.5


async def test_a_peer_that_looks_the_text_up_is_suspect_and_earns_nothing(network):
    honest, cheat = await network.serve(Honest()), await network.serve(peers.Librarian([UNSEEN_TEXT]))
    report = await network.validator("--neuron.synapses=stream").step()
    assert [(peer["hotkey"], peer["status"], peer["weight"]) for peer in report["peers"]] == [
        (honest.key, "ok", 1),
        (cheat.key, "suspect", 0),
    ]
    assert "private text" in "".join(footer(Report.model_validate(report)))
