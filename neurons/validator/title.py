"""The title: duels on shared rows, who may fight the next, and holders that drop out and come back."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from neurons.config.validator import CHAMPION_ANSWERS, LONGEST_WAIT_ROWS, LOSER_STEPS
from neurons.report.report import DuelEnding, DuelState
from neurons.scoring.averages import Ema, Estimate
from neurons.scoring.outcome import Outcome, StreamScore
from neurons.scoring.paired import LEAST_ROWS, Interval, RatioSums, interval
from neurons.validator.standing import StreamStanding

DUEL_ALPHA = 0.01
MOST_ROWS = 4_096
SAFE_LEAD = 12  # lead × rows, which three unseen rows, each 4 bits a byte the other way, would not undo
REFUSAL_STEPS = 1  # so that the seat goes to another, if there is one
MOST_CLAIMS = 3
CLAIM_ANSWERS = 50  # as champion, to earn back a claim that was used
CLAIM_STEPS = 300  # how long a holder that dropped out, and was not beaten, may come back to its title
RESULTS = 5


@dataclass(frozen=True)
class Replay:
    """The champion's rows, as far as it answered them, put to the challenger."""

    champion_bits: NDArray[np.float64]  # [rows]
    outcome: Outcome  # the challenger's


@dataclass
class Duel:
    """One owner may have both sides. So it decides the order of its pair, and nothing about a third peer."""

    challenger: str
    champion: str
    step: int  # of its latest rows
    sums: dict[str, RatioSums] = field(default_factory=dict)  # the challenger's bits less the champion's
    ending: DuelEnding | None = None

    @classmethod
    def begin(cls, challenger: str, champion: str, step: int, domains: Collection[str]) -> "Duel":
        return cls(challenger, champion, step, {name: RatioSums() for name in domains})

    @property
    def state(self) -> DuelState:
        if self.ending is None:
            return "open"
        return "won" if self.ending == "lead" else "lost"

    @property
    def rows(self) -> int:
        return sum(sums.rows for sums in self.sums.values())

    @property
    def gap(self) -> Interval | None:
        return interval(self.sums.values(), DUEL_ALPHA)

    @property
    def trusted_gap(self) -> Interval | None:
        """The gap, once there are rows enough for its interval to hold."""
        return self.gap if self.rows >= LEAST_ROWS else None

    @property
    def rows_needed(self) -> int | None:
        """The rows for which its present lead must hold, or None if it has none.

        The interval knows nothing of a rare kind of text that has not come up yet, and that could reverse it.
        """
        gap = self.gap
        if not gap or gap.value >= 0:
            return None
        return max(LEAST_ROWS, math.ceil(min(LONGEST_WAIT_ROWS, SAFE_LEAD / -gap.value)))

    def add(self, champion_bits: NDArray[np.float64], score: StreamScore, margin: float) -> None:
        """Count rows that the challenger finished, and end the duel if they decide it."""
        difference = score.bits - champion_bits
        for name, rows in score.domains.items():
            self.sums[name].add(difference[rows], score.sizes[rows])
        gap, needed = self.trusted_gap, self.rows_needed
        if gap and gap.high < -margin and needed and self.rows >= needed:
            self.ending = "lead"
        elif gap and gap.low > -margin:
            self.ending = "no lead"
        elif self.rows >= MOST_ROWS:
            self.ending = "limit"


def shown_worse(first: Estimate, second: Estimate) -> bool:
    """Whether two peers' own rows show the first to take more bits."""
    return first.mean > second.mean and first.mean - second.mean > math.hypot(first.interval, second.interval)


def surest(levels: Mapping[str, Estimate]) -> str | None:
    """The peer with the lowest bpb + bpb_ci."""
    return min(levels, key=lambda hotkey: levels[hotkey].mean + levels[hotkey].interval, default=None)


@dataclass
class TitleHolder:
    """A duel that is cut short keeps its rows, or losing the seat would be a free way to start again."""

    won: Duel | None = None  # the duel that began it
    seat: str | None = None
    duels: dict[str, Duel] = field(default_factory=dict)  # each challenger's latest
    waiting: dict[str, int] = field(default_factory=dict)  # the last step in which a peer is not seated
    owed: int = 0  # answers, for the claims that it has used

    def use_claim(self) -> bool:
        """False if it has none left: or it could answer only while out of the title, and so never duel."""
        self.owed += CLAIM_ANSWERS
        return self.owed <= MOST_CLAIMS * CLAIM_ANSWERS

    def gap(self, rival: str) -> Interval | None:
        """A rival's bpb less the champion's, if they have shared rows enough."""
        if rival in self.duels and self.duels[rival].trusted_gap:
            return self.duels[rival].trusted_gap
        won = self.won.gap if self.won and self.won.champion == rival else None
        return won._replace(value=-won.value) if won else None

    def unseat(self, until: int) -> None:
        if self.seat:
            self.waiting[self.seat], self.seat = until, None

    def fill_seat(
        self,
        champion: str,
        own: Estimate,
        rivals: Mapping[str, Estimate],
        step: int,
        domains: Collection[str],
    ) -> None:
        """By own rows alone. If duels chose the challenger, the champion's puppets could hold the seat."""
        self.waiting = {hotkey: until for hotkey, until in self.waiting.items() if until > step}
        seated = rivals.get(self.seat or "")
        candidates = {
            hotkey: level
            for hotkey, level in rivals.items()
            if hotkey not in self.waiting
            and (seated is None or shown_worse(seated, level))
            and not shown_worse(level, own)
        }
        if candidates or seated is None:
            self.seat = surest(candidates)
        if self.seat and (self.seat not in self.duels or self.duels[self.seat].ending):
            self.duels[self.seat] = Duel.begin(self.seat, champion, step, domains)

    def forget_results(self, hotkey: str) -> None:
        """Drop the finished duels of a peer that is no longer what it was."""

        def is_stale(duel: Duel) -> bool:
            return duel.ending is not None and hotkey in (duel.challenger, duel.champion)

        self.duels = {key: duel for key, duel in self.duels.items() if not is_stale(duel)}
        if self.won and is_stale(self.won):
            self.won = None


@dataclass
class Title:
    champion: str | None = None
    claims: dict[str, int] = field(default_factory=dict)  # holders that dropped out, in order: steps left
    reigns: dict[str, TitleHolder] = field(default_factory=dict)  # of the champion, and of those with claims
    results: list[Duel] = field(default_factory=list)  # the last few, newest first

    @property
    def reign(self) -> TitleHolder:
        return self.reigns.get(self.champion or "") or TitleHolder()

    @property
    def duel(self) -> Duel | None:
        """The one under way."""
        return self.reign.duels.get(self.reign.seat or "")

    def duel_of(self, hotkey: str) -> Duel | None:
        """The one that made it champion, or its latest against the champion unless that was cut short."""
        if hotkey == self.champion:
            return self.reign.won
        duel = self.reign.duels.get(hotkey)
        return duel if duel and (duel.ending or hotkey == self.reign.seat) else None

    def fight(self, replay: Replay, peers: Mapping[str, StreamStanding], margin: float, step: int) -> None:
        """Count a replay towards the duel under way."""
        duel, reign, score = self.duel, self.reign, replay.outcome.stream
        assert duel
        if score is None:  # it was sent no text, so it has dodged none
            reign.unseat(step + REFUSAL_STEPS)
            return
        duel.step = step
        if replay.outcome.stream_failure or peers[duel.challenger].suspect:
            duel.ending = "failed"
        else:
            duel.add(replay.champion_bits, score, margin)
        if duel.ending:
            self.results = [duel, *self.results][:RESULTS]
            reign.unseat(step + LOSER_STEPS)
        if duel.state == "won":
            self.champion = duel.challenger
            self.reigns[duel.challenger] = TitleHolder(won=duel, waiting={duel.champion: step + LOSER_STEPS})
            for hotkey, peer in peers.items():
                peer.title = Ema(float(hotkey == duel.challenger), 1.0)

    def settle(
        self,
        peers: Mapping[str, StreamStanding],
        registered: Collection[str],
        domains: Collection[str],
        margin: float,
        step: int,
    ) -> None:
        """End a step: follow holders that come and go, move the title's share, and seat a challenger."""
        fit = {key: peer for key, peer in peers.items() if key in registered and peer.dependable}
        proven = {key: peer.excess for key, peer in fit.items() if peer.answers >= CHAMPION_ANSWERS}
        answering = {key: level for key, level in proven.items() if not peers[key].failure}
        self._hear_claims(answering, margin)
        if self.champion not in fit:
            if self.champion and self.reign.use_claim():
                self.claims[self.champion] = CLAIM_STEPS
            self.champion = surest(answering)
        self.claims = {key: steps for key, steps in self.claims.items() if not peers[key].suspect}
        holders = [*self.claims, *filter(None, [self.champion])]
        self.reigns = {hotkey: self.reigns.get(hotkey) or TitleHolder() for hotkey in holders}
        for hotkey, peer in peers.items():
            peer.title.add(float(hotkey == self.champion))
            if hotkey not in self.reigns:
                peer.title.total = 0.0
        if self.champion and peers[self.champion].levels:
            rivals = {key: level for key, level in proven.items() if key != self.champion}
            self.reign.fill_seat(self.champion, peers[self.champion].excess, rivals, step, domains)

    def _hear_claims(self, answering: Mapping[str, Estimate], margin: float) -> None:
        """Without a claim, one restart would hand the title to a copy, which no duel could take it from."""
        claims: dict[str, int] = {}
        stand_in = answering.get(self.champion or "")
        for hotkey, steps in self.claims.items():
            back = answering.get(hotkey)
            if back is None:
                claims |= {hotkey: steps - 1} if steps else {}
            elif stand_in is None or stand_in.mean + stand_in.interval + margin >= back.mean - back.interval:
                self.champion = hotkey  # back and unbeaten: those after it only stood in for it
                break
        self.claims = claims

    def forget(self, hotkeys: Collection[str]) -> None:
        self.champion = None if self.champion in hotkeys else self.champion
        self.claims = {key: steps for key, steps in self.claims.items() if key not in hotkeys}
        for reign in self.reigns.values():
            reign.duels = {key: duel for key, duel in reign.duels.items() if key not in hotkeys}
