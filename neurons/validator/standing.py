"""One peer's record with TextCausalLMStream, from its own rows alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from neurons.config.validator import CHAMPION_FAILURES, CHAMPION_LAPSES, PROBATION_ANSWERS
from neurons.sampling.row import Row
from neurons.scoring.averages import Drift, Ema, Estimate, Rate, greatest_mean, per_byte, plain_mean
from neurons.scoring.outcome import SUSPECT, Failure, StreamScore
from neurons.validator.standouts import RecentRows


@dataclass
class DomainStanding:
    """Running bits per byte in one domain, less the reference's on the same rows."""

    excess: Rate = field(default_factory=Rate)
    finished: Ema = field(default_factory=Ema)  # the same, over the challenges that the peer finished
    recent: RecentRows = field(default_factory=RecentRows)

    @property
    def estimate(self) -> Estimate:
        _, variance, freedom = self.excess.estimate
        # A weak newcomer's aborts are priced before its ratio is known, and must not flatter it.
        return Estimate(greatest_mean(self.excess, self.finished), variance, freedom)


@dataclass
class StreamStanding:
    levels: dict[str, DomainStanding] = field(default_factory=dict)  # by domain
    drift: Drift = field(default_factory=Drift)
    seconds: Ema = field(default_factory=Ema)
    record: Ema = field(default_factory=Ema)  # towards 1 for an answer, and 0 for a failure
    title: Ema = field(default_factory=Ema)
    answers: int = 0
    failures_running: int = 0
    lapses: Ema = field(default_factory=Ema)  # towards 1 on failure
    failure: Failure | None = None
    probation: int = 0  # the clean answers that a suspect peer still owes

    @property
    def suspect(self) -> bool:
        return self.probation > 0

    @property
    def changed(self) -> bool:
        return self.drift.since is not None

    @property
    def dependable(self) -> bool:
        steady = self.failures_running < CHAMPION_FAILURES and self.lapses.total <= CHAMPION_LAPSES
        return steady and not self.suspect

    @property
    def excess(self) -> Estimate:
        """Its bits per byte less the reference's, over all domains. It needs a challenge."""
        return plain_mean([level.estimate for level in self.levels.values()])

    def add_challenge(self, bits: NDArray[np.float64], score: StreamScore, finished: bool) -> None:
        """`bits` [rows] includes the price of what it left unanswered."""
        excess = bits - score.reference
        steps = {name: per_byte(excess[rows], score.sizes[rows]) for name, rows in score.domains.items()}
        if finished:
            self._watch(plain_mean(list(steps.values())))
            self.probation = max(0, self.probation - 1)
        for name, step in steps.items():
            level = self.levels[name] = self.levels.get(name) or DomainStanding()
            level.excess.add_step(step)
            if finished:
                level.finished.add(step.mean)

    def add_rows(self, rows: Sequence[Row], score: StreamScore) -> None:
        """Those of a challenge that it finished, and that has been added."""
        for name, at in score.domains.items():
            self.levels[name].recent.add(rows[at], score.bits[at], score.reference[at], len(score.domains))

    def _watch(self, step: Estimate) -> None:
        """Finished challenges are held against their own kind, since the price of an abort is no change."""
        levels = self.levels.values()
        if means := [level.finished.mean for level in levels if level.finished.mean is not None]:
            usual = sum(level.excess.step_variance for level in levels) / len(levels) ** 2
            _, variance, freedom = self.excess
            self.drift.add(step, usual, Estimate(sum(means) / len(means), variance, freedom))

    def add_result(self, failure: Failure | None, seconds: float | None) -> None:
        """Note whether a challenge was answered; `seconds` is None if it never began."""
        if not self.suspect:
            self.failure = failure
        self.lapses.add(float(failure is not None))
        self.record.add(float(self.failure is None))
        if seconds is not None and not self.failure:
            self.answers += 1
            self.failures_running = 0
            self.seconds.add(seconds)
        else:
            self.failures_running += 1

    def mark_suspect(self, ratio: float) -> None:
        self.probation, self.record, self.title = PROBATION_ANSWERS, Ema(), Ema()
        self.failure = Failure(
            SUSPECT,
            f"took {ratio:.0%} of the reference's bits, so it has very likely seen this text. "
            "Give --dataset.path private text",
        )

    def restart_levels(self) -> None:
        self.levels, self.drift, self.answers = {}, Drift(), 0
