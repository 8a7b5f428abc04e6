"""The maths, against hand computation."""

import collections
import itertools
import math
import random

import numpy as np
import pytest

from neurons.commands.core_validator import CoreValidator
from neurons.scoring.averages import Ema, Rate, per_byte, student_quantile
from neurons.scoring.outcome import Failure, Outcome, StreamScore
from neurons.scoring.stream import BitCounter, message_bits
from neurons.scoring.topk_losses import ForwardScore, score_reply
from neurons.validator.dealer import PeerSampler
from neurons.validator.next_board import NextBoard
from neurons.validator.reporting import build_report
from neurons.validator.rules import RULES
from neurons.validator.scoreboard import PeerAttendance, Scoreboard, save
from neurons.validator.stream_board import StreamBoard
from neurons.validator.title import Replay
from neurons.views.table import render
from protocol.synapse import LMReply, NextReply, Reply
from protocol.vocab.segment import LACKING, Segment

V = 50_257
STEPS = itertools.count()


def nats(p):
    return -math.log((1 - 1e-4) * p + 1e-4 / V)


def worth(loss):
    return math.sqrt(8.8e13 * max(loss, 1.69) ** (-1 / 0.076))


def next_losses(phrases, held):
    reply = NextReply(
        np.array([[p for _, p in phrases]], np.float32),
        np.array([[len(phrase) for phrase, _ in phrases]], np.uint8),
        np.array([token for phrase, _ in phrases for token in phrase], np.uint16),
    )
    return score_reply(Reply(reply), np.array([[0]]), np.array([held]), 0).losses


def test_nloss_counts_prefixes_and_nvloss_first_tokens():
    phrases = [([7], 0.1), ([7, 8], 0.2), ([7, 9], 0.15), ([7, 8, 9, 1], 0.05), ([8], 0.3), ([7], 0.01)]
    floor = (1 - 0.81) / V
    expected = {"nLoss": nats(0.31 + floor), "nvLoss": nats(0.51 + floor)}
    assert next_losses(phrases, [7, 8, 9]) == pytest.approx(expected)


def test_certainty_in_a_wrong_token_costs_20_04():
    assert next_losses([([1], 1.0)], [2])["nvLoss"] == pytest.approx(20.04, abs=0.01)


def test_the_margin_for_rounding_is_not_worth_claiming():
    honest, padded = (next_losses([([1], 0.5 * s), ([2], 0.5 * s)], [1]) for s in (1, 1.0009))
    assert padded == pytest.approx(honest)


def test_sloss_covers_the_sent_positions_and_vloss_the_first_held_token():
    reply = LMReply(np.array([[[0.5], [0.25], [0.125]]], np.float32), np.array([[[2], [9], [4]]], np.uint16))
    losses = score_reply(Reply(lm=reply), np.array([[1, 2, 3]]), np.array([[4, 5]]), 0).losses
    expected = {"sLoss": (nats(0.5 + 0.5 / V) + nats(0.75 / V)) / 2, "vLoss": nats(0.125 + 0.875 / V)}
    assert losses == pytest.approx(expected)


def answer(*probabilities):
    q = np.array(probabilities)
    return Outcome(ForwardScore({"nvLoss": float(-np.log(q).mean())}, q, 1))


@pytest.mark.parametrize("n", [1, 2, 10, 100])
def test_after_n_equal_scores_the_weighting_ema_is_v_times_one_minus_095_to_the_n(n):
    board = NextBoard()
    for _ in range(n):
        board.update({"a": answer(math.exp(-3))}, ["nvLoss"])
    assert board.peers["a"].earned.total == pytest.approx(worth(3) * (1 - 0.95**n))
    assert board.peers["a"].loss("nvLoss") == pytest.approx(3)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nan_cannot_enter_an_average(bad):
    average = Ema()
    with pytest.raises(ValueError, match="statistic"):
        average.add(bad)
    assert average == Ema()


def test_synergy_goes_to_peers_that_are_right_on_different_rows():
    board = NextBoard()
    board.update({"a": answer(0.1, 0.001), "b": answer(0.001, 0.1), "c": answer(0.1, 0.001)}, ["nvLoss"])
    pair = (worth(-math.log(0.0505)) - worth(-math.log(0.01))) / 2
    assert [board.peers[key].synergy for key in "abc"] == pytest.approx([pair / 2, pair, pair / 2])
    assert board.peers["b"].shapley == pytest.approx(worth(-math.log(0.01)) + pair)


@pytest.mark.parametrize(
    ("kind", "reached", "median", "charged"),
    [("timeout", True, 6, 6), ("timeout", True, 2, 3), ("nan", True, 6, 20), ("unreachable", False, 6, 3)],
)
def test_refusing_a_batch_counts_as_the_worse_of_running_loss_and_median(kind, reached, median, charged):
    board = NextBoard()
    board.update({"a": answer(math.exp(-3))}, ["nvLoss"])
    refusal = Outcome(forward_failure=Failure(kind, ""), reached=reached)
    board.update({"a": refusal, "b": answer(math.exp(-median))}, ["nvLoss"])
    assert board.peers["a"].loss("nvLoss") == pytest.approx((0.95 * 3 + charged) / 1.95)
    assert board.peers["a"].earned.total == pytest.approx(0.95 * 0.05 * worth(3))


def test_any_message_is_charged_as_a_distribution():
    for seed in range(20):
        message = (np.random.default_rng(seed).normal(size=(1, 9)) * 10.0 ** (seed % 5)).astype(np.float16)
        bits = message_bits(np.repeat(message, 7, 0), np.arange(7), np.full(7, 7))
        assert (2.0**-bits).sum() == pytest.approx(1)


def test_a_ledger_charges_lacking_bytes_and_knows_what_is_unanswered():
    ledger = BitCounter(
        [[Segment(5, 3), Segment(LACKING, 1), Segment(6, 2)], [Segment(7, 4)], [Segment(LACKING, 1)]]
    )
    assert (ledger.bits.tolist(), ledger.tokens.tolist(), ledger.answered.tolist()) == (
        [24, 0, 24],
        [5, 7],
        [0, 0, 1],
    )
    assert ledger.advance().tolist() == [True, False]
    assert (ledger.tokens.tolist(), ledger.answered.tolist()) == ([6], [4, 4, 1])


def test_one_steps_interval_is_students():
    rate, values = Rate(), np.array([1.0, 2, 4, 8, 5, 4])
    rate.add_step(per_byte(values * 10, np.full(6, 10)))
    assert (rate.mean, rate.estimate.interval) == pytest.approx(
        (4, 2.5706 * values.std(ddof=1) / 6**0.5), rel=1e-3
    )
    assert [student_quantile(n) for n in (2, 15, 1000)] == pytest.approx([4.303, 2.131, 1.962], rel=0.01)


def streamed(bpb):
    sizes = np.full(16, 100)
    bits = bpb * sizes + np.resize([-0.1, 0.1], 16)
    return Outcome(stream=StreamScore(bits, sizes, 1.0 * sizes, np.zeros(16), 320, 1))


def race(board, steps, **peers):
    """Each peer takes these bits per byte on any row, or fails."""
    failed = Outcome(stream_failure=Failure("timeout", ""))
    for _ in range(steps):
        outcomes = {key: streamed(bpb) if bpb else failed for key, bpb in peers.items()}
        duel, replay = board.title.duel, None
        if duel and peers.get(duel.champion) and duel.challenger in peers:
            replay = Replay(outcomes[duel.champion].stream.bits, outcomes[duel.challenger])
        board.update(outcomes, {*peers, *board.peers}, 0.25, replay, step=next(STEPS))
    return board.champion


def test_the_title_takes_five_answers_a_duel_to_win_and_three_failures_to_lose():
    board = StreamBoard()
    assert race(board, 4, a=1.0) is None
    assert race(board, 1, a=1.0) == "a"
    assert race(board, 9, a=1.0, b=0.9985) == "a"
    assert race(board, 5 + 1_024 // 16 - 1, a=1.0, c=0.997) == "a"
    assert race(board, 1, a=1.0, c=0.997) == "c"
    assert race(board, 2, c=None) == "c"
    assert race(board, 1, c=None) == "b"


@pytest.mark.parametrize(("away", "holder"), [(1, "owner"), (250, "owner"), (302, "copy")])
def test_a_champion_that_restarts_gets_its_title_back_from_a_copy(away, holder):
    board = StreamBoard()
    race(board, 5, owner=1.0)
    race(board, 5, owner=1.0, copy=0.999)
    for _ in range(away):
        board.update({"copy": streamed(0.999)}, {"copy"}, 0.25)
    assert board.champion == "copy"
    assert race(board, 1, owner=1.0, copy=0.999) == holder


def test_a_successor_that_restarts_gets_its_title_back_too():
    board = StreamBoard()
    race(board, 5, first=0.95)
    for step in range(12):
        present = {"second": 0.9} | ({"copy": 0.899} if step > 5 else {})
        board.update({key: streamed(bpb) for key, bpb in present.items()}, present, 0.25)
    board.update({"copy": streamed(0.899)}, {"copy"}, 0.25)
    assert (board.champion, list(board.title.claims)) == ("copy", ["first", "second"])
    assert race(board, 1, second=0.9, copy=0.899) == "second"


def test_a_champion_that_was_beaten_while_away_stays_beaten():
    board = StreamBoard()
    race(board, 5, owner=1.0)
    race(board, 5, owner=None, better=0.95)
    assert race(board, 3, owner=1.0, better=0.95) == "better"


def test_a_champion_cannot_keep_its_title_on_a_third_of_the_work():
    board = StreamBoard()
    race(board, 5, idler=1.0)
    holders = [race(board, 1, idler=None if step % 3 else 1.0, worker=1.0) for step in range(60)]
    assert set(holders[15:]) == {"worker"}


def test_a_suspect_owes_ten_clean_answers_and_a_refusal_clears_nothing():
    board = StreamBoard()
    race(board, 20, cheat=0.5, honest=1.0)
    for bpb in (0.01, None, *[0.5] * 9):
        assert race(board, 1, cheat=bpb, honest=1.0) == "honest"
        assert board.weights({"cheat", "honest"}, 0.5) == {"honest": 1}
    race(board, 1, cheat=0.5, honest=1.0)
    assert board.values()["cheat"] == pytest.approx(0.05 * worth(0.5 * math.log(2) * 5))


def test_a_weak_newcomer_gains_nothing_by_failing_first():
    sizes = np.full(4, 100)
    abort = Outcome(
        None, None, StreamScore(0.0 * sizes, sizes, 1.0 * sizes, 1.0 * sizes, 80, 1), Failure("nan", "")
    )
    refusal = Outcome(forward_failure=Failure("busy", ""))
    streams, forwards = StreamBoard(), NextBoard()
    for step in range(10):
        streams.update(
            {"honest": streamed(4), "sly": abort if step < 4 else streamed(4)}, {"honest", "sly"}, 0.25
        )
        weak, good = answer(1e-4), answer(0.1)
        forwards.update(
            {"honest": weak, "sly": refusal if step < 4 else weak, "a": good, "b": good}, ["nvLoss"]
        )
    assert streams.bpb("sly") == pytest.approx(4)
    assert streams.values()["sly"] < streams.values()["honest"]
    assert forwards.peers["sly"].earned.total < forwards.peers["honest"].earned.total


def test_weight_is_half_title_and_half_value():
    board = StreamBoard()
    race(board, 8, a=0.9, b=1.0)
    a, b = (worth(bpb * math.log(2) * 5) for bpb in (0.9, 1.0))
    assert board.weights({"a", "b"}, 0.5) == pytest.approx({"a": 0.5 + a / (a + b) / 2, "b": b / (a + b) / 2})
    assert board.weights({"a", "b"}, 1) == {"a": 1, "b": 0}


def test_another_reference_restarts_the_bits_and_keeps_the_value():
    board = StreamBoard("old")
    race(board, 5, a=0.9)
    assert board.use_reference("new")
    assert (board.bpb("a"), board.weights({"a"}, 0.5)) == (None, {"a": 1})


def table(board, rule, width=80):
    corpus = {"documents": 3, "short_documents": 2, "epoch": 1, "bytes_left": 5, "public": False}
    ruling = RULES[rule](board, CoreValidator.parse([f"--neuron.rule={rule}"]))
    report = build_report(ruling, corpus=corpus, validator="", network="local")
    return [line.plain for line in render(report, False, width)]


def test_the_table_sorts_numbers_as_numbers_and_fits_80_columns():
    name = "some-organisation/a-very-long-model-name-地球-"
    board = Scoreboard(step=1, peers={f"{n:08}": PeerAttendance(n, name + str(n), 1) for n in (10, 100, 9)})
    race(board.stream, 1, **{key: int(key) for key in board.peers})
    board.next.update({key: answer(0.1) for key in board.peers}, ["nvLoss"])
    for key, peer in board.next.peers.items():
        peer.earned.total = int(key)
    for rule, order in ("stream", ["9", "10", "100"]), ("next", ["100", "10", "9"]):
        lines = table(board, rule)
        assert [line.split()[1] for line in lines[2:5]] == order
        assert max(map(len, lines)) <= 80
        assert "2 skipped as under two tokens" in lines[-1]


def test_neighbours_within_their_error_are_marked():
    board = Scoreboard(step=1, peers={key * 8: PeerAttendance(at, key, 1) for at, key in enumerate("abc")})
    race(board.stream, 1, **dict(zip(board.peers, (0.9, 0.9005, 1.0), strict=True)))
    assert [line.split()[0] for line in table(board, "stream")[2:5]] == ["1", "~2", "3"]


def test_sampling_visits_all_peers_evenly():
    for seed in range(30):
        dice = random.Random(seed)
        peers, count = {str(at) for at in range(dice.randint(2, 50))}, dice.randint(1, 20)
        sampler, visits = PeerSampler(seed), collections.Counter(dict.fromkeys(peers, 0))
        for _ in range(40):
            drawn = sampler.draw(peers, count)
            assert len(set(drawn)) == len(drawn) == min(count, len(peers))
            visits.update(drawn)
            assert max(visits.values()) - min(visits.values()) <= 1


def test_a_stream_of_new_keys_does_not_starve_the_old():
    sampler = PeerSampler(0)
    drawn = [
        key for step in range(200) for key in sampler.draw({"old", *(f"{step}.{n}" for n in range(4))}, 2)
    ]
    assert drawn.count("old") > 40


def test_the_table_drops_empty_columns_before_it_shortens_a_name():
    board = Scoreboard(step=1, peers={"longname": PeerAttendance(0, "n" * 36, 1)})
    race(board.stream, 1, longname=0.9)
    assert "nLoss" in table(board, "stream", 120)[1]
    _, header, row, *_ = table(board, "stream")
    assert "nLoss" not in header and "n" * 36 in row and len(row) <= 80


def test_the_scoreboard_keeps_a_fixed_number_of_pairs_for_each_peer(tmp_path):
    board, sampler, peers = Scoreboard(), PeerSampler(0), {f"{at:048}" for at in range(300)}
    for _ in range(60):
        board.next.update({key: answer(0.1) for key in sampler.draw(peers, 20)}, ["nvLoss"])
    save(board, tmp_path)
    assert len(board.next.pairs) == 8 * 300 and (tmp_path / "scoreboard.json").stat().st_size < 1e6
