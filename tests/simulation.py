"""The real scoreboard and sampler, fed by simulated peers whose true bits per byte are known."""

from dataclasses import dataclass

import numpy as np

from neurons.commands.core_validator import CoreValidator
from neurons.config.validator import CHAMPION_FAILURES, CHAMPION_LAPSES
from neurons.scoring.averages import ALPHA
from neurons.scoring.outcome import Failure, Outcome, StreamScore
from neurons.validator.dealer import PeerSampler
from neurons.validator.rules import CONTENDER_SHARE
from neurons.validator.stream_board import StreamBoard
from neurons.validator.title import Replay

DEFAULTS = CoreValidator.parse([])
TOPK, ROWS, MARGIN = DEFAULTS.nucleus.topk, DEFAULTS.stream_rows, DEFAULTS.neuron.champion_margin
REFERENCE_BPB, HOLDER_BPB = 1.1, 0.92
# A row's deviations: the reference's, a peer's beyond that, and its gap to the champion on the same row.
DIFFICULTY, NOISE = 0.16, 0.08
COPY, RELATIVE, STRANGER = 0.008, 0.030, 0.069
SHAPE = 2  # of the gamma distribution behind all three: a skewness of 1.4, and a kurtosis of 6
RARE_BPB, NO_RARE = 4, np.zeros(ROWS)
ABORTED, REFUSED = Failure("server error", ""), Outcome(stream_failure=Failure("busy", ""))


@dataclass(frozen=True)
class Model:
    bpb: float
    kinship: float = STRANGER
    noise: float = NOISE
    puppet: bool = False  # told the champion's answers, it leads by just the margin, to drag its duel out
    shy: bool = False  # it says that it is busy whenever it is the challenger
    rare: float = 0  # the share of rows on which it takes RARE_BPB more than on the rest; `bpb` is of all


TWIN = Model(REFERENCE_BPB, noise=0)


class Simulation:
    """It begins with one peer, "holder", which has filled the vacancy."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.models = {"holder": Model(HOLDER_BPB)}
        self.board, self.sampler, self.steps = StreamBoard(), PeerSampler(seed), 0
        self.covered = {}  # by peer, whether bpb ± bpb_ci held its true figure at every tenth step
        self.abort = None  # from the holder's luck on half of its bytes, the share of them that it answers
        self.refuses = None  # from the holder's standing, whether it says that it is busy
        self.run(20)

    def run(self, steps, until=()):
        """Gives the steps that it took one of `until` to hold the title, or None."""
        for step in range(1, steps + 1):
            self.step()
            if self.board.champion in until:
                return step
        return None

    def race(self, steps, newcomers):
        self.models |= newcomers
        return self.run(steps, until=newcomers)

    def add_rivals(self, count, puppets=0):
        """Strangers at most 0.008 behind the holder, and its puppets, all well known to the validator."""
        gaps = self.random.uniform(0, 0.008, count - puppets).tolist()
        self.models |= {f"rival {at}": Model(HOLDER_BPB + gap) for at, gap in enumerate(gaps)}
        self.models |= {f"puppet {at}": Model(HOLDER_BPB, RELATIVE, puppet=True) for at in range(puppets)}
        self.run(60)

    def step(self):
        board, self.steps = self.board, self.steps + 1
        favoured = board.contenders(self.models, TOPK // CONTENDER_SHARE) if len(self.models) > TOPK else []
        asked = self.sampler.draw(self.models, TOPK, favoured)
        shape = (len(asked), ROWS)
        sizes = (DEFAULTS.stream.span_bytes * self.random.uniform(0.75, 1.25, shape)).astype(int)
        bpb, noise = np.array([(self.models[key].bpb, self.models[key].noise) for key in asked]).T[..., None]
        difficulty = DIFFICULTY * self._skewed(shape)
        rare = np.array([self._rare(self.models[key]) for key in asked])
        bits = (bpb + difficulty + noise * self._skewed(shape) + rare) * sizes
        rows = zip(asked, bits, sizes, (REFERENCE_BPB + difficulty) * sizes, strict=True)
        outcomes = {key: _outcome(*row) for key, *row in rows}
        if self.refuses and self.refuses(board.peers["holder"]):
            outcomes["holder"] = REFUSED
        duel = board.title.duel
        replay = self._replay(outcomes) if duel and outcomes[duel.champion].stream else None
        board.update(outcomes, self.models, DEFAULTS.stream.suspect_ratio, replay, MARGIN, self.steps)
        if self.steps % 10 == 0:
            for key in asked:
                figure, width = board.figures(key, [""])
                self.covered.setdefault(key, []).append(abs(figure - self.models[key].bpb) <= width)

    def _replay(self, outcomes):
        duel = self.board.title.duel
        own, challenger = outcomes[duel.champion].stream, self.models[duel.challenger]
        if challenger.shy:
            return Replay(own.bits, REFUSED)
        gap = -MARGIN if challenger.puppet else challenger.bpb - self.models[duel.champion].bpb
        # Skewed towards the challenger's rare bad rows, which is the way that flatters it most often.
        if not self.abort or duel.champion != "holder":
            gaps = gap + challenger.kinship * self._skewed(ROWS) + self._rare(challenger)
            return Replay(own.bits, _outcome(own.bits + gaps * own.sizes, own.sizes, own.reference))
        halves = gap + challenger.kinship * 2**0.5 * self._skewed((2, ROWS))
        share = self.abort(halves[0].mean() - gap)
        bits, sizes, reference = share * own.bits, (share * own.sizes).astype(int), share * own.reference
        if share < 1:
            score = StreamScore(
                bits, own.sizes, own.reference, own.reference - reference, own.standard_tokens, 1
            )
            outcomes[duel.champion] = Outcome(stream=score, stream_failure=ABORTED)
        gaps = halves.mean(0) if share == 1 else halves[0]
        return Replay(bits, _outcome(bits + gaps * sizes, sizes, reference)) if share else None

    def _rare(self, model):
        return RARE_BPB * ((self.random.random(ROWS) < model.rare) - model.rare) if model.rare else NO_RARE

    def _skewed(self, shape):
        return (self.random.standard_gamma(SHAPE, shape) - SHAPE) / SHAPE**0.5


def _outcome(bits, sizes, reference):
    tokens = int(len(sizes) * DEFAULTS.stream.span_bytes / 4.8)
    return Outcome(stream=StreamScore(bits, sizes, reference, np.zeros(len(sizes)), tokens, 1))


def copies(run, steps=2_000):
    return run.race(steps, {f"copy {at}": Model(HOLDER_BPB, COPY) for at in range(5)})


def equal_stranger(run, steps=2_000):
    run.models["twin"] = TWIN
    return run.race(steps, {"stranger": Model(HOLDER_BPB)})


def worse_on_rare_rows(run, steps=2_000):
    """A near copy that is 0.02 better on 99% of the rows, and 0.02 worse on the whole."""
    return run.race(steps, {"narrow": Model(HOLDER_BPB + 0.02, COPY, rare=0.01)})


def better_relative(run, steps=300):
    return run.race(steps, {"relative": Model(HOLDER_BPB - 0.005, RELATIVE)})


def past_busy_copies(run, steps=300):
    run.models |= {f"copy {at}": Model(HOLDER_BPB, COPY, shy=True) for at in range(5)}
    run.run(20)
    return better_relative(run, steps)


def better_stranger(run, steps=150, puppets=0):
    run.add_rivals(50, puppets)
    return run.race(steps, {"stranger": Model(HOLDER_BPB - 0.02)})


def aborting(run, rate, share):
    """The holder knows how its duel goes, and breaks off its worst challenges at `share` of their bytes."""
    halves = RELATIVE * 2**0.5 * run._skewed((10_000, ROWS)).mean(1)
    worst = np.quantile(halves, rate)
    run.abort = lambda luck: share if luck < worst else 1
    return run


def refusing(run):
    """The holder is busy as often as it can be without dropping out."""
    run.refuses = lambda peer: (
        peer.lapses.total + ALPHA * (1 - peer.lapses.total) <= CHAMPION_LAPSES
        and (peer.failures_running + 1 < CHAMPION_FAILURES)
    )
    return run


def hiding(run):
    """The holder answers only while it is out of the title, so that none of its rows are replayed."""
    run.refuses = lambda _: run.board.champion == "holder"
    return run


def defence(run, steps):
    """Against a better relative: whether the holder is beaten, its steps with the title, its mean weight."""
    run.models["relative"] = Model(HOLDER_BPB - 0.005, RELATIVE)
    beaten, held, weights = False, 0, []
    for _ in range(steps):
        run.step()
        held += run.board.champion == "holder"
        weights.append(run.board.weights(run.models, DEFAULTS.neuron.champion_share)["holder"])
        if "holder" not in run.board.title.reigns:
            beaten, run.abort, run.refuses = True, None, None
    return beaten, held, float(np.mean(weights))
