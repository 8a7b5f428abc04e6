"""The rules of a duel, on the scoreboard alone."""

import math

import numpy as np
import pytest

from neurons.commands.core_validator import CoreValidator
from neurons.corpus.stats import CorpusStats
from neurons.report.summary import decode, encode, summarise
from neurons.scoring.outcome import Failure, Outcome, StreamScore
from neurons.validator import scoreboard
from neurons.validator.reporting import build_report
from neurons.validator.rules import StreamRule
from neurons.validator.title import Replay
from neurons.views.reasons import StreamExplainer
from neurons.views.table import footer, render
from tests.simulation import HOLDER_BPB, Model, Simulation

SIZES = np.full(16, 200)
NOISE = np.resize([-1.0, 1.0], 16)  # each challenge's rows deviate alike, so every figure is known
REFUSED = Outcome(stream_failure=Failure("busy", ""))


def answer(bpb, deviation=0.08, reference=1.0, sizes=SIZES):
    bits = (bpb + deviation * NOISE) * sizes
    return Outcome(
        stream=StreamScore(bits, sizes, (reference + NOISE[::-1] / 10) * sizes, 0.0 * sizes, 640, 1)
    )


def key(name):
    return name.ljust(48, "x")[::-1]


class Ring:
    """A scoreboard whose peers take known bits per byte. The first holds the title."""

    def __init__(self, **peers):
        self.rule = StreamRule(scoreboard.Scoreboard(), CoreValidator.parse([]))
        self.peers = dict([next(iter(peers.items()))])
        self.run(5)
        self.peers = peers
        self.run(5)

    def run(self, steps, replay=None, deviation=0.03, reference=1.0):
        """`replay` stands in for what the challenger would do with the champion's rows."""
        board = self.rule.board
        for _ in range(steps):
            outcomes = {key(name): answer(bpb, reference=reference) for name, bpb in self.peers.items()}
            duel, replayed = self.rule.title.duel, None
            if duel and {duel.champion, duel.challenger} <= outcomes.keys():
                bpb = outcomes[duel.challenger].stream.bits.sum() / SIZES.sum()
                theirs = replay or answer(bpb, 0.08 + deviation)
                replayed = Replay(
                    outcomes[duel.champion].stream.bits * theirs.stream.sizes / SIZES
                    if theirs.stream
                    else NOISE,
                    theirs,
                )
            board.step += 1
            for name in self.peers:
                known = scoreboard.PeerAttendance(len(board.peers), name, 0)
                board.peers.setdefault(key(name), known).last_seen = board.step
            self.rule.update(outcomes, replayed)
        return self

    @property
    def report(self):
        return build_report(self.rule, corpus=CorpusStats(1, 0, 1, 1, False), validator="", network="")

    def __getitem__(self, name):
        return self.report.peer(key(name))

    @property
    def seat(self):
        duel = self.rule.title.duel
        return duel and self.report.peer(duel.challenger).model

    def reasons(self, name):
        summary = decode(encode(summarise(self.report)))
        return " ".join(reason.text for reason in StreamExplainer(summary, key(name), {}).reasons())


def width(rows, deviation, alpha=0.01):
    rho = (-2 * math.log(alpha) + math.log(1 - 2 * math.log(alpha))) / 256
    spread = 2 * (rows * rho + 1) * math.log(math.sqrt(rows * rho + 1) / alpha) / (rows**2 * rho)
    return deviation * math.sqrt(rows / (rows - 1) * spread)


@pytest.mark.parametrize(
    ("lead", "deviation", "wait"), [(0.3, 0.03, 64), (0.07, 0.03, 172), (0.01, 0.03, 1_024), (0.07, 0.4, 172)]
)
def test_the_title_passes_whole_once_the_lead_is_past_the_margin_and_has_held(lead, deviation, wait):
    clear = next(step for step in range(4, 999) if lead - width(16 * step, deviation) > 0.002)
    steps = max(clear, math.ceil(wait / 16))
    ring = Ring(old=0.9, new=0.9 - lead).run(steps - 1, deviation=deviation)
    duel = ring["new"].duel
    assert (duel.state, duel.rows, ring["old"].champion) == ("open", 16 * (steps - 1), True)
    assert (duel.gap, duel.gap_ci) == pytest.approx((-lead, width(duel.rows, deviation)))
    assert duel.rows_needed == wait
    [line] = [line for line in footer(ring.report) if "challenges" in line]
    assert f"UID 1 challenges UID 0: ahead by {lead:.4f}±{duel.gap_ci:.4f} in {duel.rows:,} rows" in line
    assert (f"must hold until {wait:,} rows" in line) == (wait > duel.rows)
    assert ("interval must be 0.002 ahead" in line) == (wait <= duel.rows)

    ring.run(1, deviation=deviation)
    assert (ring["new"].rank, ring["new"].duel.state, ring["new"].gap) == (1, "won", None)
    assert (ring["old"].gap, ring["old"].gap_ci) == pytest.approx((lead, width(16 * steps, deviation)))
    values = ring["new"].value + ring["old"].value
    assert ring["new"].weight == pytest.approx(0.5 + ring["new"].value / values / 2)
    assert ring.report.claimant is None
    assert any("UID 1 took the title from UID 0" in line for line in footer(ring.report))


def test_a_peer_that_is_ahead_of_the_champion_hears_so_and_how_its_duel_stands():
    def check(name, words):
        assert "It is ahead of the champion" in ring.reasons(name) and "copy" not in ring.reasons(name)
        assert words in ring.reasons(name)

    ring = Ring(owner=0.9)
    ring.peers |= {"best": 0.8, "next": 0.82}
    ring.run(2)
    check("best", "once it has 5 answers, and has 2")
    ring.run(3 + 4)
    check("best", "its duel is under way, and it wins if its lead holds")
    check("next", "it waits for its turn")
    assert footer(ring.report)[1].startswith("UID 1 is ahead of the champion, UID 0, but must win a duel")
    ring.run(1, Outcome(stream=answer(0.8).stream, stream_failure=Failure("timeout", "")))
    check("best", f"may challenge again from step {ring.report.step + 20}")
    assert ring.run(10)["next"].champion  # and a new champion may be challenged at once
    assert ring.seat == "best" and "challenge again" not in ring.reasons("best")


def test_the_table_says_why_the_title_is_not_with_the_lowest_figure():
    assert len(footer(Ring(owner=0.9, worse=1.0).report)) == 2  # the legend and the corpus
    ring = Ring(owner=0.9, near=0.899)
    assert "UID 1 has the lowest figure, but is not yet told apart" in footer(ring.report)[1]
    assert "was behind the champion" in footer(ring.run(4, answer(0.95)).report)[1]
    del ring.peers["owner"]
    legend, news, *_ = footer(ring.run(1).report)
    assert legend.startswith("+ stands in") and render(ring.report, False, 80)[2].plain.startswith("+1")
    assert news.startswith("The champion, UID 0, has stopped, so UID 1 stands in")
    assert ring["near"].weight == 1 and "slowly" not in ring.reasons("near")


def test_a_gap_is_printed_as_it_was_measured_and_says_which_rows_it_is_from():
    ring = Ring(owner=10.501, worse=12.237)
    assert "12.237 ±" in ring.reasons("worse") and "The gap of 1.736 is" in ring.reasons("worse")
    ring = Ring(owner=0.9, rival=0.901).run(4, answer(2.636))
    assert "each on its own rows" in ring.reasons("rival")
    assert "The gap on the 64 rows that both had in a duel, 1.736, is" in ring.reasons("rival")


def test_a_copy_loses_waits_twenty_steps_and_starts_from_nothing():
    ring = Ring(owner=0.9, copy=0.9).run(4, deviation=0)
    assert (ring["copy"].duel.state, ring["copy"].duel.rows) == ("lost", 64)
    assert ring.run(19).seat is None
    assert (ring.run(1).seat, ring["copy"].duel.rows) == ("copy", 0)


def test_a_lead_of_just_the_margin_is_lost_at_4096_rows():
    duel = Ring(owner=0.9, puppet=0.898).run(256)["puppet"].duel
    assert (duel.ending, duel.rows) == ("limit", 4_096)


def test_the_seat_goes_by_own_rows_and_is_kept_unless_another_is_shown_better():
    ring = Ring(owner=0.9, worse=1.0, near=0.901, nearer=0.899)
    assert ring.seat == "nearer"
    ring.peers["close"] = 0.895
    assert ring.run(30).seat == "nearer"
    ring.peers["best"] = 0.8
    assert ring.run(5).seat == "best"
    assert [peer.model for peer in ring.report.peers if peer.duel] == ["best"]
    assert Ring(owner=0.9, worse=1.0).seat is None


def test_failing_on_replayed_rows_loses_and_refusing_them_neither_loses_nor_wipes_the_duel():
    ring = Ring(owner=0.9, rival=0.899).run(2).run(1, REFUSED)
    assert (ring.seat, ring.report.duels) == (None, [])
    assert (ring.run(1).seat, ring["rival"].duel.rows) == ("rival", 32)
    ring.run(1, Outcome(stream=answer(0.9).stream, stream_failure=Failure("timeout", "")))
    assert (ring["rival"].duel.ending, ring["rival"].status) == ("failed", "ok")


def test_replayed_rows_move_no_level_and_are_tested_for_look_ups():
    ring = Ring(owner=0.9, rival=0.899).run(3, answer(0.5))
    assert ring["rival"].bpb == pytest.approx(0.899)
    ring.run(1, answer(0.1, sizes=np.full(16, 4)))  # too little to judge by
    assert ring["rival"].status == "ok"
    ring = Ring(owner=0.9, rival=0.899).run(1, answer(0.1))
    assert (ring["rival"].status, ring["rival"].duel.state, ring["owner"].weight) == ("suspect", "lost", 1)


def test_a_duel_waits_for_a_holder_that_drops_out_and_survives_a_restart(tmp_path):
    ring = Ring(owner=0.9, rival=0.897).run(3)
    del ring.peers["owner"]
    ring.run(60)
    assert (ring["rival"].champion, ring["owner"].status, ring.seat) == (True, "gone", None)
    scoreboard.save(ring.rule.board, tmp_path)
    ring.rule.board = scoreboard.load(tmp_path)
    ring.peers["owner"] = 0.9
    ring.run(1)
    assert (ring["owner"].rank, ring["rival"].duel.rows) == (1, 48)
    assert ring["owner"].weight > 0.5


@pytest.mark.parametrize(("answers", "returns"), [(0, 3), (50, 5)])
def test_a_holder_has_three_claims_and_earns_one_back_with_fifty_answers(answers, returns):
    ring, held = Ring(owner=0.9, copy=0.9), []
    for _ in range(5):
        del ring.peers["owner"]
        ring.run(1, deviation=0)
        ring.peers["owner"] = 0.9
        held.append(ring.run(1 + answers, deviation=0)["owner"].champion)
    assert held == [True] * returns + [False] * (5 - returns)


def test_while_a_peer_is_changed_no_gap_to_it_is_called_significant():
    ring = Ring(owner=0.5, other=1.0).run(20)
    assert "is significant" in ring.reasons("other")
    ring.peers["other"] = 0.7
    ring.run(1)
    assert ring["other"].changed and ring["other"].tied_with_above
    assert 0.97 < ring["other"].bpb < 1  # nothing is reset
    assert ring["other"].bpb - ring["other"].bpb_ci < 0.7
    assert "is significant" not in ring.reasons("other")
    assert "UID 1 has changed, and its bpb is catching up" in footer(ring.report)
    assert not ring.run(70)["other"].changed
    assert abs(ring["other"].bpb - 0.7) < ring["other"].bpb_ci


def test_when_added_text_is_of_another_kind_the_interval_reaches_the_new_figure():
    ring = Ring(owner=0.9).run(50)
    ring.peers["owner"] = 1.4
    for _ in range(5):
        peer = ring.run(10, reference=1.5)["owner"]
        assert abs(peer.bpb - 1.4) < peer.bpb_ci


def test_of_peers_with_equal_records_weight_never_rises_down_the_table():
    ring, run = Ring(owner=0.9), Simulation(0)
    run.board.peers.clear()
    run.board.title.forget({"holder"})
    run.models = {key(f"p{at}"): Model(HOLDER_BPB + at / 500) for at in range(8)}
    ring.rule.board.stream = run.board
    ring.rule.board.peers = {name: scoreboard.PeerAttendance(0, "", 10) for name in run.models}
    champions = set()
    for step in range(150):
        run.models[key("p7")] = Model(HOLDER_BPB + (0.014 if step < 30 else -0.03))
        run.step()
        weights = [peer.weight for peer in ring.report.peers]
        assert weights == sorted(weights, reverse=True)
        champions.add(run.board.champion)
    assert len(champions - {None}) > 1
