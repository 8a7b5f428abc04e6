"""Why one validator gives a peer its weight, in sentences, with the costliest cause first."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from neurons.diagnosis.remedies import remedy
from neurons.validator import credit
from neurons.validator.averages import ALPHA
from neurons.validator.stream_board import CHAMPION_ANSWERS, CHAMPION_LAPSES
from neurons.validator.summary import Standing, Summary, short_key
from utils.log import many

WARM = 0.95
OFTEN = 0.2  # past this, what failures are charged also spoils the loss, so they come before it
RUNNER_UP = 0.5  # so that warming up comes before a lost title only while it alone will double the weight
LEVEL = 0.95  # under `next`, which has no interval, a value this near the leader's counts as the same
MAX_NAME_CHARS = 48


@dataclass(frozen=True)
class Reason:
    cause: str
    text: str
    kept: float = math.inf  # about the share of the weight that this leaves; inf for a mere fact


def label(uid: int, model: str) -> str:
    return f"UID {uid} ({model[:MAX_NAME_CHARS]})"


def reasons(summary: Summary, hotkey: str, names: Mapping[str, str]) -> list[Reason]:
    """`names` gives peers' labels by their short keys. The summary must list `hotkey`."""
    peer = summary.standings[short_key(hotkey)]
    case = _Case(summary, peer, names)
    found = [*case.failures(), *case.standing(), *case.title(), *case.warmth(), *case.speed()]
    return sorted(found, key=lambda reason: reason.kept)


@dataclass(frozen=True)
class _Case:
    summary: Summary
    peer: Standing
    names: Mapping[str, str]

    def name(self, other: Standing) -> str:
        return self.names.get(other.key, f"hotkey …{other.key}")

    @property
    def champion(self) -> Standing | None:
        return self.summary.standings.get(self.summary.champion or "")

    def loss(self, of: Standing) -> str:
        if self.summary.rule == "next":
            return f"{of.loss:.3f} nats of nvLoss"
        return f"{of.loss:.3f} ± {of.interval or 0:.3f} bits per byte"

    def value(self, loss: float) -> float:
        nats = math.log(2) * (self.summary.token_bytes or 1) if self.summary.rule == "stream" else 1
        return credit.value(loss * nats)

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
        peer, leader, rule = self.peer, self.summary.leader, self.summary.rule
        if peer.loss is None or leader is None or leader.loss is None or peer.answers == 0:
            return
        if peer is leader:
            yield Reason("leader", f"It has the lowest loss: {self.loss(peer)}.", 1)
            return
        gap, worth = peer.loss - leader.loss, self.value(peer.loss) / self.value(leader.loss)
        margin = math.hypot(peer.interval or 0, leader.interval or 0)
        both = f"{self.loss(peer)}, against {leader.loss:.3f} for the leader, {self.name(leader)}"
        if rule == "next" and worth < LEVEL:
            text = f"Its model predicts worse: {both}. That is worth {worth:.0%} of the leader's value."
            yield Reason("worse", f"{text} This rule has no interval to test the gap with.", worth)
        elif rule == "stream" and gap > margin:
            text = (
                f"Its model predicts worse: {both}. The gap of {gap:.3f} is significant (chance explains "
                f"{margin:.3f}), and leaves it {worth:.0%} of the leader's value."
            )
            rival = self.champion
            if not self.summary.champion_share or rival is None or rival is peer:
                yield Reason("worse", text, worth)
            else:
                yield Reason("worse", text, min(worth, RUNNER_UP) if self.behind(rival) else worth)
        elif gap < 0:
            yield Reason("level", f"While it answered, it was ahead: {both}.", 1)
        else:
            verdict = f"not significant (chance explains {margin:.3f})" if rule == "stream" else "small"
            yield Reason("level", f"It is level with the best: {both}. The gap of {gap:.3f} is {verdict}.", 1)

    def behind(self, other: Standing) -> bool:
        """Whether the peer is significantly worse than `other`."""
        gap = (self.peer.loss or 0) - (other.loss or 0)
        return gap > math.hypot(self.peer.interval or 0, other.interval or 0)

    def title(self) -> Iterator[Reason]:
        peer, champion, share = self.peer, self.champion, self.summary.champion_share
        if self.summary.rule != "stream" or not share:
            return
        prize = f"the champion's {share:.0%} of the weight"
        if self.summary.claimant == peer.key:
            text = f"It dropped out while it held {prize}, and gets that back once it answers steadily again"
            yield Reason("champion", f"{text}, unless another peer has beaten it by then.", RUNNER_UP)
        elif champion is not peer and peer.missed * peer.warmth > CHAMPION_LAPSES:
            text = f"A peer that fails over {CHAMPION_LAPSES:.0%} of its recent steps cannot hold {prize}."
            yield Reason("champion", text, 1)
        elif champion is None or champion.loss is None:
            yield Reason("no champion", f"Nobody holds {prize} yet; that takes {CHAMPION_ANSWERS} answers.")
        elif champion is peer:
            held = (peer.title or 0) / (sum(other.title or 0 for other in self.summary.peers) or 1)
            text = f"It holds the title, and with it {prize}."
            if held < WARM:
                text += f" That passes from the last holder slowly, and {held:.0%} of it has so far."
            if self.summary.claimant:
                text += " The last holder dropped out, and takes it back if it returns soon, unbeaten."
            yield Reason("holds title", text, 1 if held >= WARM else 1 - share * (1 - held))
        else:
            needs = (
                f"To take it, a peer needs {CHAMPION_ANSWERS} answers and a loss plus interval under "
                f"{(1 - credit.CHAMPION_MARGIN) * champion.loss:.3f}, which is {credit.CHAMPION_MARGIN:.0%} "
                "below the holder's; or the holder must leave, or keep failing."
            )
            holder = f"{self.name(champion)} holds {prize}"
            if peer.loss is None or not peer.answers:
                yield Reason("champion", f"{holder}. {needs}")
                return
            needs += f" This peer is at {peer.loss + (peer.interval or 0):.3f}."
            if self.behind(champion):
                yield Reason("champion", f"{holder}. {needs}", 1)
            else:
                text = f"{holder}, and a copy or a model that cannot be told from it does not take that away."
                text += f" {needs}"
                yield Reason("champion", text, RUNNER_UP)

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
            text = f"It is new: weight starts at zero, and {progress}, against {warmest:.0%} for the oldest."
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
