"""Why one validator gives a peer its weight, in sentences, with the costliest cause first."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from neurons.config.validator import CHAMPION_ANSWERS, CHAMPION_LAPSES
from neurons.report.summary import PeerSummary, Summary, short_key
from neurons.scoring import credit
from neurons.scoring.averages import ALPHA
from neurons.views.duels import WAIT, Names, is_ahead, name, prospect
from neurons.views.prose import estimate
from neurons.views.remedies import remedy
from utils.log import many

WARM = 0.95
OFTEN = 0.2  # past this, what failures are charged also spoils the loss, so they come before it
RUNNER_UP = 0.5  # so that warming up comes before a lost title only while it alone will double the weight
NEW_STEPS = 5


@dataclass(frozen=True)
class Reason:
    cause: str
    text: str
    kept: float = math.inf  # about the share of the weight that this leaves; inf for a mere fact


class Explainer(ABC):
    """The reasons that every rule shares."""

    def __init__(self, summary: Summary, hotkey: str, names: Names) -> None:
        self.summary, self.peer, self.names = summary, summary.standings[short_key(hotkey)], names

    def reasons(self) -> list[Reason]:
        found = [*self.failures(), *self.standing(), *self.title(), *self.warmth(), *self.speed()]
        return sorted(found, key=lambda reason: reason.kept)

    def name(self, key: str) -> str:
        return name(self.names, key)

    @abstractmethod
    def loss(self, of: PeerSummary) -> str: ...

    @abstractmethod
    def against(self, leader: PeerSummary, gap: float, both: str) -> Iterator[Reason]:
        """What it costs to be `gap` behind the leader. `both` gives the two losses in words."""

    def failures(self) -> Iterator[Reason]:
        peer = self.peer
        if peer.status == "gone":
            yield Reason("gone", "It has stopped, or its record has expired, so it earns nothing.", 0)
        failing = peer.status not in ("ok", "new", "gone")
        if not failing and not peer.failures:
            return
        kinds = sorted(peer.failures, key=peer.failures.__getitem__, reverse=True)
        kind = peer.status if failing else kinds[0]
        meaning, fix = remedy(kind)
        if kind == "timeout":
            meaning += f" for the timeout of {self.summary.timeout:g} s"
        counts = ", ".join(f"{kind} {peer.failures[kind]:,}" for kind in kinds)
        record = f"{sum(peer.failures.values()):,} of {many(peer.updates, 'step')} failed ({counts})"
        if failing:
            yield Reason(kind, f"It {meaning}: {record}, and a failed step earns nothing. {fix}", 0)
        elif peer.missed < 1 - WARM:
            yield Reason("old failures", f"{record}, but too long ago to cost much now.")
        else:
            text = f"At times it {meaning}: {record}, which now costs {peer.missed:.0%} of its value. {fix}"
            yield Reason(kind, text, 0 if peer.missed >= OFTEN else 1 - peer.missed)

    def standing(self) -> Iterator[Reason]:
        peer, leader = self.peer, self.summary.leader
        if peer.loss is None or leader is None or leader.loss is None or peer.answers == 0:
            return
        if peer is leader:
            yield Reason("leader", f"It has the lowest loss: {self.loss(peer)}.", 1)
            return
        gap = peer.loss - leader.loss
        both = f"{self.loss(peer)}, against {leader.loss:.3f} for the leader, {self.name(leader.key)}"
        if gap < 0:
            yield Reason("level", f"While it answered, it was ahead: {both}.", 1)
        else:
            yield from self.against(leader, gap, both)

    def title(self) -> Iterator[Reason]:
        yield from ()

    def warmth(self) -> Iterator[Reason]:
        peer = self.peer
        if peer.warmth >= WARM:
            yield Reason("warm", f"Its average is fully warmed up, after {many(peer.updates, 'step')}.")
            return
        if not peer.updates:
            yield Reason("new", "It is new, and has not been asked yet. Its weight starts at zero.", 0)
            return
        # Weights are shares, so warming up costs only as far as others are ahead.
        warmest = max(other.warmth for other in self.summary.peers)
        kept = peer.warmth / warmest if warmest else 1
        left = math.ceil(math.log((1 - WARM) / (1 - peer.warmth)) / math.log(1 - ALPHA))
        progress = f"after {many(peer.updates, 'step')} its average is {peer.warmth:.0%} warmed up"
        rest = f"It reaches {WARM:.0%} once it has been asked in {many(left, 'step')} more."
        if kept >= WARM:
            yield Reason("warming", f"{progress.capitalize()}, like those of the others. {rest}")
        else:
            why = "It is new: weight starts at zero, and"
            if peer.updates > NEW_STEPS:
                why = "It has been scored in fewer steps than others, having joined later or been away:"
            text = f"{why} {progress}, against {warmest:.0%} for the warmest."
            # With so few answers, the loss says little yet.
            early = peer.answers < CHAMPION_ANSWERS and kept < RUNNER_UP
            yield Reason("new", f"{text} {rest}", 0 if early else kept)

    def speed(self) -> Iterator[Reason]:
        if (seconds := self.peer.seconds) is not None:
            yield Reason(
                "speed",
                f"An answer takes {seconds:g} s of the {self.summary.timeout:g} s allowed. "
                "Within that, speed does not count.",
            )


class StreamExplainer(Explainer):
    @property
    def champion(self) -> PeerSummary | None:
        return self.summary.standings.get(self.summary.champion or "")

    def loss(self, of: PeerSummary) -> str:
        return f"{estimate(of.loss, of.interval)} bits per byte"

    def standing(self) -> Iterator[Reason]:
        if self.peer.changed:
            text = "It predicts unlike before, as after a restart with other weights. Its loss is catching up"
            yield Reason("changed", f"{text}, and until then no gap to it is called significant.", 1)
        yield from super().standing()

    def against(self, leader: PeerSummary, gap: float, both: str) -> Iterator[Reason]:
        peer, rival, nats = self.peer, self.champion, math.log(2) * (self.summary.token_bytes or 1)
        gap, error, shared = self.distance(leader)
        chance = f"(chance explains {max(error, 0.001):.3f})"
        the_gap = f"The gap of {abs(gap):.3f}"
        if shared:
            both += ", each on its own rows"
            the_gap = f"The gap on the {many(shared, 'row')} that both had in a duel, {abs(gap):.3f},"
        if peer.changed or leader.changed:
            yield Reason(
                "level", f"It is at {both}. One of the two has changed, so the gap says little yet.", 1
            )
        elif gap < -error:
            yield Reason("level", f"It is at {both}. {the_gap} is in its favour {chance}.", 1)
        elif gap <= error:
            yield Reason(
                "level", f"It is level with the best: {both}. {the_gap} is not significant {chance}.", 1
            )
        else:
            worth = credit.value((peer.loss or 0) * nats) / credit.value((leader.loss or 0) * nats)
            text = (
                f"Its model predicts worse: {both}. That leaves it {worth:.0%} of the leader's value. "
                f"{the_gap} is significant {chance}."
            )
            costs_title = self.summary.champion_share and rival and self.behind(rival)
            yield Reason("worse", text, min(worth, RUNNER_UP) if costs_title else worth)

    def distance(self, other: PeerSummary) -> tuple[float, float, int | None]:
        """The peer's loss less another's, how much of that chance explains, and the shared rows behind it."""
        peer = self.peer
        if other is self.champion and peer.gap is not None:
            return peer.gap, peer.gap_ci or 0, peer.gap_rows
        if peer is self.champion and other.gap is not None:
            return -other.gap, other.gap_ci or 0, other.gap_rows
        errors = [(one.interval if one.own_ci is None else one.own_ci) or 0 for one in (peer, other)]
        return (peer.loss or 0) - (other.loss or 0), math.hypot(*errors), 0

    def behind(self, other: PeerSummary) -> bool:
        """Whether the peer is significantly worse than `other`."""
        gap, error, _ = self.distance(other)
        return gap > error and not (self.peer.changed or other.changed)

    def title(self) -> Iterator[Reason]:
        peer, champion, share = self.peer, self.champion, self.summary.champion_share
        if not share:
            return
        prize = f"the champion's {share:.0%} of the weight"
        if self.summary.claimant == peer.key:
            text = f"It dropped out while it held {prize}, and gets that back once it answers steadily again"
            yield Reason("champion", f"{text}, unless another peer has beaten it by then.", RUNNER_UP)
        elif champion is not peer and peer.missed * peer.warmth > CHAMPION_LAPSES:
            text = f"A peer that fails over {CHAMPION_LAPSES:.0%} of its recent steps cannot hold {prize}."
            yield Reason("champion", text, 1)
        elif champion is None:
            yield Reason("no champion", f"Nobody holds {prize} yet; that takes {CHAMPION_ANSWERS} answers.")
        elif champion is peer:
            yield self.as_holder(prize)
        else:
            yield self.as_rival(champion, prize)

    def as_holder(self, prize: str) -> Reason:
        summary = self.summary
        present = (other for other in summary.peers if other.status != "gone")
        held = (self.peer.title or 0) / (sum(other.title or 0 for other in present) or 1)
        text = f"It holds the title, and with it {prize}, until it loses a duel."
        if summary.claimant:
            text = (
                f"It stands in for {self.name(summary.claimant)}, and so has {prize}. That holder dropped "
                "out, and takes it back if it returns soon, unbeaten."
            )
        if held < WARM:
            text += f" The share passes from the last holder slowly, and {held:.0%} of it has so far."
        return Reason("holds title", text, 1 if held >= WARM else 1 - summary.champion_share * (1 - held))

    def as_rival(self, champion: PeerSummary, prize: str) -> Reason:
        peer, holder = self.peer, f"{self.name(champion.key)} holds {prize}"
        needs = (
            f"To take it, a peer needs {CHAMPION_ANSWERS} answers, and to win a duel on the holder's own "
            f"rows by a lead whose whole interval is over {self.summary.champion_margin:g}. That lead {WAIT}."
        )
        if peer.loss is None or not peer.answers:
            return Reason("champion", f"{holder}. {needs}")
        if self.behind(champion):
            return Reason("champion", f"{holder}. {needs}", 1)
        stands = prospect(self.summary, peer, self.names)
        if is_ahead(peer, champion):
            return Reason("champion", f"It is ahead of the champion; {stands}. {holder}. {needs}", RUNNER_UP)
        if not (peer.changed or champion.changed):
            holder += ", and a copy or a model that cannot be told from it does not take that away"
        return Reason("champion", f"{holder}. {needs} As for this peer, {stands}.", RUNNER_UP)


LEVEL_VALUE = 0.95  # there is no interval, so a value this near the leader's counts as the same


class NextExplainer(Explainer):
    def loss(self, of: PeerSummary) -> str:
        return f"{of.loss:.3f} nats of nvLoss"

    def against(self, leader: PeerSummary, gap: float, both: str) -> Iterator[Reason]:
        worth = credit.value(self.peer.loss or 0) / credit.value(leader.loss or 0)
        if worth < LEVEL_VALUE:
            text = f"Its model predicts worse: {both}. That is worth {worth:.0%} of the leader's value."
            yield Reason("worse", f"{text} This rule has no interval to test the gap with.", worth)
        else:
            yield Reason("level", f"It is level with the best: {both}. The gap of {gap:.3f} is small.", 1)
