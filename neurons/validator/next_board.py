"""Running scores from TextCausalLMNext and TextCausalLM, and the weights of the `next` rule."""

import itertools
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from neurons.scoring import credit
from neurons.scoring.averages import Ema, greatest_mean
from neurons.scoring.outcome import Failure, Outcome
from neurons.scoring.topk_losses import NAN_LOSS, loss
from protocol.errors import FailureKind

PAIRS_A_PEER = 8  # past these two, the pair that met longest ago is forgotten
LEAST_PAIRS = 2_016  # every pair of 64 peers


@dataclass
class NextStanding:
    losses: dict[str, Ema] = field(default_factory=dict)
    answered: dict[str, Ema] = field(default_factory=dict)  # the same, over the steps that it answered
    seconds: Ema = field(default_factory=Ema)
    synergy: float | None = None  # of the last step
    shapley: float | None = None  # nShap of the last step
    earned: Ema = field(default_factory=Ema)  # its total is nShap!
    failure: Failure | None = None

    def loss(self, name: str) -> float | None:
        # A weak newcomer's refusals count as the median, and must not flatter it.
        return (
            greatest_mean(self.losses[name], self.answered.get(name, Ema())) if name in self.losses else None
        )


@dataclass
class PairSynergy:
    """Running nvLoss over the steps that two peers shared: of each, and of their averaged prediction."""

    first: Ema = field(default_factory=Ema)
    second: Ema = field(default_factory=Ema)
    mixed: Ema = field(default_factory=Ema)

    @property
    def synergy(self) -> float:
        return credit.synergy(self.first.mean or 0, self.second.mean or 0, self.mixed.mean or 0)


def pair_key(first: str, second: str) -> str:
    return " ".join(sorted([first, second]))


@dataclass
class NextBoard:
    peers: dict[str, NextStanding] = field(default_factory=dict)
    pairs: dict[str, PairSynergy] = field(default_factory=dict)

    def update(self, outcomes: Mapping[str, Outcome], losses: Collection[str]) -> None:
        """`losses` names those that this step's query asks for."""
        scores = [outcome.forward for outcome in outcomes.values() if outcome.forward]
        medians = {
            name: [statistics.median(s.losses[name] for s in scores)] if scores else [] for name in losses
        }
        for hotkey, outcome in outcomes.items():
            peer = self.peers.setdefault(hotkey, NextStanding())
            peer.failure = outcome.forward_failure
            if outcome.forward:
                peer.seconds.add(outcome.forward.seconds)
            for name in losses:
                if (charged := _charge(outcome, name, peer.loss(name), medians[name])) is not None:
                    peer.losses.setdefault(name, Ema()).add(charged)
                if outcome.forward:
                    peer.answered.setdefault(name, Ema()).add(outcome.forward.losses[name])
        if "nvLoss" in losses:
            self._reward(outcomes)

    def _reward(self, outcomes: Mapping[str, Outcome]) -> None:
        answers = {
            hotkey: (outcome.forward.next_token, outcome.forward.losses["nvLoss"])
            for hotkey, outcome in sorted(outcomes.items())
            if outcome.forward and outcome.forward.next_token is not None
        }
        synergies = dict.fromkeys(answers, 0.0)
        for first, second in itertools.combinations(answers, 2):
            key = pair_key(first, second)
            pair = self.pairs[key] = self.pairs.pop(key, PairSynergy())
            pair.first.add(answers[first][1])
            pair.second.add(answers[second][1])
            pair.mixed.add(loss((answers[first][0] + answers[second][0]) / 2))
            share = pair.synergy / (len(answers) - 1)
            synergies[first] += share
            synergies[second] += share
        room = max(LEAST_PAIRS, PAIRS_A_PEER * len(self.peers))
        for key in list(itertools.islice(self.pairs, max(0, len(self.pairs) - room))):
            del self.pairs[key]
        for hotkey in outcomes:
            peer = self.peers[hotkey]
            peer.synergy = synergies.get(hotkey)
            # The running loss, not this step's: value is convex, so one step's would pay for gambling.
            peer.shapley = (
                0.0 if peer.synergy is None else credit.value(peer.loss("nvLoss") or 0) + peer.synergy
            )
            peer.earned.add(peer.shapley)

    def weights(self, registered: Collection[str]) -> dict[str, float]:
        return credit.normalise(
            {key: peer.earned.total for key, peer in self.peers.items() if key in registered}
        )

    def restart_losses(self) -> None:
        """What each peer has earned stays."""
        self.pairs = {}
        for peer in self.peers.values():
            peer.losses, peer.answered = {}, {}

    def forget(self, hotkeys: set[str]) -> None:
        self.peers = {key: peer for key, peer in self.peers.items() if key not in hotkeys}
        self.pairs = {key: pair for key, pair in self.pairs.items() if hotkeys.isdisjoint(key.split())}


def _charge(outcome: Outcome, name: str, running: float | None, median: list[float]) -> float | None:
    """The loss that a step counts as. Refusing a hard batch must not pay."""
    if outcome.forward:
        return outcome.forward.losses[name]
    if not outcome.reached or (outcome.forward_failure and outcome.forward_failure.unasked):
        return None
    if outcome.forward_failure and outcome.forward_failure.kind == FailureKind.NAN:
        return NAN_LOSS
    return max(median + ([] if running is None else [running]), default=None)
