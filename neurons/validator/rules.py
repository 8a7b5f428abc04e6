"""The rules that turn a scoreboard into ranks and weights: exact bits per byte, or the 2022 score."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from neurons.config.validator import FIRST_STEPS, SELDOM, RuleName, ValidatorSettings
from neurons.report.report import PeerReport
from neurons.scoring.outcome import Failure, Outcome, Synapses
from neurons.validator.next_board import NextStanding
from neurons.validator.scoreboard import Scoreboard
from neurons.validator.standing import StreamStanding
from neurons.validator.title import Replay, Title

CONTENDER_SHARE = 4  # up to one seat in this many goes to the race for the title


class Condition(NamedTuple):
    """How a peer stands with the synapse that sets its weight."""

    failure: Failure | None
    warmth: float
    other_failure: Failure | None  # of the synapses that set none


class Rule(ABC):
    """What is asked of each peer, and how a scoreboard becomes ranks and weights."""

    other_synapses: ClassVar[str]  # those that set no weight

    def __init__(self, board: Scoreboard, settings: ValidatorSettings) -> None:
        self.board, self.settings = board, settings

    def update(self, outcomes: Mapping[str, Outcome], replay: Replay | None = None) -> None:
        """Every synapse that was asked is scored, so that a change of rule loses nothing."""
        board, settings = self.board, self.settings
        if forwards := {hotkey: outcome for hotkey, outcome in outcomes.items() if outcome.asked_forward}:
            board.next.update(forwards, settings.losses)
        if settings.neuron.asks("stream"):
            streams = {hotkey: outcome for hotkey, outcome in outcomes.items() if outcome.asked_stream}
            ratio, margin = settings.stream.suspect_ratio, settings.neuron.champion_margin
            board.stream.update(streams, board.registered, ratio, replay, margin, board.step)
        board.count({hotkey: self.condition(hotkey).failure for hotkey in outcomes})

    def asks_others(self, hotkey: str) -> bool:
        """Whether the next step also asks this peer the synapses that set no weight."""
        peer = self.board.peers.get(hotkey)
        is_new = peer is None or peer.updates < FIRST_STEPS
        # All peers in the same step, so that they share its text and their synergy can be told.
        return self.settings.neuron.asks_every_step or is_new or (self.board.step + 1) % SELDOM == 0

    def favoured(self, hotkeys: set[str]) -> list[str]:
        """The peers that the next step must ask."""
        return []

    @property
    def title(self) -> Title:
        """The champion and its duels; vacant under a rule that has none."""
        return Title()

    @abstractmethod
    def synapses(self, hotkey: str) -> Synapses:
        """What the next step asks of a peer, if it asks it."""

    @property
    @abstractmethod
    def timeout(self) -> float: ...

    @abstractmethod
    def condition(self, hotkey: str) -> Condition: ...

    @abstractmethod
    def weights(self) -> dict[str, float]: ...

    @abstractmethod
    def rank(self, peers: list[PeerReport]) -> list[PeerReport]:
        """Best first."""


class NextRule(Rule):
    other_synapses = "TextCausalLMStream"

    @property
    def timeout(self) -> float:
        return self.settings.dendrite.timeout

    def synapses(self, hotkey: str) -> Synapses:
        return Synapses(forward=True, stream=self.settings.neuron.asks("stream") and self.asks_others(hotkey))

    def condition(self, hotkey: str) -> Condition:
        own = self.board.next.peers.get(hotkey) or NextStanding()
        other = self.board.stream.peers.get(hotkey) or StreamStanding()
        return Condition(
            own.failure, own.earned.mass, other.failure if self.settings.neuron.asks("stream") else None
        )

    def weights(self) -> dict[str, float]:
        return self.board.next.weights(self.board.registered)

    def rank(self, peers: list[PeerReport]) -> list[PeerReport]:
        return sorted(peers, key=lambda peer: (peer.status == "gone", -(peer.earned or 0), peer.uid))


class StreamRule(Rule):
    other_synapses = "TextCausalLMNext/TextCausalLM"

    @property
    def timeout(self) -> float:
        return self.settings.stream.timeout

    def favoured(self, hotkeys: set[str]) -> list[str]:
        return self.board.stream.contenders(hotkeys, self.settings.nucleus.topk // CONTENDER_SHARE)

    @property
    def title(self) -> Title:
        return self.board.stream.title

    def synapses(self, hotkey: str) -> Synapses:
        return Synapses(forward=any(self.settings.topk) and self.asks_others(hotkey), stream=True)

    def condition(self, hotkey: str) -> Condition:
        own = self.board.stream.peers.get(hotkey) or StreamStanding()
        other = self.board.next.peers.get(hotkey) or NextStanding()
        return Condition(own.failure, own.record.mass, other.failure if self.settings.losses else None)

    def weights(self) -> dict[str, float]:
        return self.board.stream.weights(self.board.registered, self.settings.neuron.champion_share)

    def rank(self, peers: list[PeerReport]) -> list[PeerReport]:
        def place(peer: PeerReport) -> tuple[float, ...]:
            crowned = peer.champion and self.settings.neuron.champion_share > 0
            bpb = math.inf if peer.bpb is None else peer.bpb
            return not crowned, {"ok": 0, "new": 1, "gone": 3}.get(peer.status, 2), bpb, peer.uid

        ranked = sorted(peers, key=place)
        for above, peer in itertools.pairwise(ranked):
            if above.status == peer.status == "ok" and above.bpb is not None and peer.bpb is not None:
                chance = math.hypot(above.own_ci or 0, peer.own_ci or 0)
                peer.tied_with_above = above.changed or peer.changed or abs(peer.bpb - above.bpb) <= chance
        return ranked


RULES: dict[RuleName, type[Rule]] = {"stream": StreamRule, "next": NextRule}
