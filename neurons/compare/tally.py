"""From challenges to figures and verdicts. The referee and `verify` both count with this."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations, pairwise

import numpy as np

from neurons.compare.result import (
    Attendance,
    ChallengeRecord,
    Entrant,
    Gap,
    Level,
    Pair,
    Result,
    Stop,
    Terms,
    Verdict,
)
from neurons.scoring.paired import LEAST_ROWS, Interval, RatioSums, interval
from protocol.rpc.receipts import MICROBITS

LEVEL_ROWS = 256  # fewer could miss a difference that shows on few rows
LEAST_DOMAIN_ROWS = 16  # for a domain's variance to be trusted in the overall interval

Sums = dict[str, RatioSums]  # by domain


def widening(rows: int) -> float:
    """The sequence is asymptotic. Unwidened, it misses too often on its first hundred skewed rows."""
    return 1 + 8 / rows


def estimate(domains: list[RatioSums], alpha: float) -> Interval | None:
    found = interval(domains, alpha)
    return found and found._replace(width=found.width * widening(found.rows))


def verdict(gap: Interval, margin: float) -> Verdict:
    """Of the first of two, where `gap` is the second's bits per byte less the first's."""
    size = abs(gap.value)
    if gap.rows >= LEAST_ROWS and size > gap.width and size >= margin:
        return "better" if gap.value > 0 else "worse"
    return "level" if gap.rows >= LEVEL_ROWS and size + gap.width < margin else "undecided"


class Tally:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.challenges: list[ChallengeRecord] = []
        self._domains = terms.domains or [""]
        self._levels: dict[str, Sums] = defaultdict(self._empty)
        self._gaps: dict[tuple[str, str], Sums] = defaultdict(self._empty)

    def add(self, challenge: ChallengeRecord) -> None:
        self.challenges.append(challenge)
        sizes = np.array([row.span_bytes for row in challenge.rows])
        bits = {name: np.array(score.microbits) / MICROBITS for name, score in challenge.scores.items()}
        for domain in self._domains:
            among = np.array([row.domain == domain for row in challenge.rows])
            for name in bits:
                self._levels[name][domain].add(bits[name][among], sizes[among])
            for first, second in combinations(bits, 2):
                gaps = (bits[second] - bits[first])[among]
                self._gaps[first, second][domain].add(gaps, sizes[among])
                self._gaps[second, first][domain].add(-gaps, sizes[among])

    def result(self, stopped: Stop, attendance: Mapping[str, Attendance]) -> Result:
        """As it stands, and not yet signed."""
        terms, entrants = self.terms, self._entrants(attendance)
        rows = [row for challenge in self.challenges for row in challenge.rows]
        remote = sum(party.address is not None for party in terms.entrants)
        return Result(
            stopped=stopped,
            bytes=sum(row.span_bytes for row in rows),
            rows=len(rows),
            margin=terms.margin,
            confidence=terms.confidence,
            assumes_no_collusion=len(entrants) >= 3 and remote >= 2,
            entrants=entrants,
            pairs=[self._pair(first, second) for first, second in combinations(entrants, 2)],
            id=terms.id.hex(),
            terms=terms,
            challenges=self.challenges,
        )

    def _empty(self) -> Sums:
        return {domain: RatioSums() for domain in self._domains}

    def _entrants(self, attendance: Mapping[str, Attendance]) -> list[Entrant]:
        """Best first. Those that failed were scored on other rows than the rest, so they come last."""
        entrants = []
        for party in self.terms.entrants:
            sums, seen = self._levels[party.name], attendance[party.name]
            entrants.append(
                Entrant(
                    name=party.name,
                    model=party.model,
                    hotkey=party.hotkey,
                    status="ok" if seen.failure is None else "failed",
                    signed=party.signs and any(each.rows for each in sums.values()),
                    shown=seen.shown,
                    failure=seen.failure,
                    domains={domain: self._level([sums[domain]]) for domain in self.terms.domains},
                    **self._level(list(sums.values())).model_dump(),
                )
            )
        return sorted(entrants, key=lambda each: (each.status != "ok", each.bpb is None, each.bpb))

    def _level(self, sums: list[RatioSums]) -> Level:
        found, rows = estimate(sums, self.terms.alpha), sum(each.rows for each in sums)
        return Level(bpb=found.value if found else None, bpb_ci=found.width if found else None, rows=rows)

    def _pair(self, first: Entrant, second: Entrant) -> Pair:
        sums, finished = self._gaps[first.name, second.name], first.status == second.status == "ok"
        return Pair(
            first=first.name,
            second=second.name,
            domains={domain: self._gap([sums[domain]], finished) for domain in self.terms.domains},
            **self._gap(list(sums.values()), finished).model_dump(),
        )

    def _gap(self, sums: list[RatioSums], finished: bool) -> Gap:
        """An entrant that failed keeps its figures, and gets no verdict."""
        found = estimate(sums, self.terms.alpha)
        if not found:
            return Gap(gap=None, gap_ci=None, verdict="undecided", rows=sum(each.rows for each in sums))
        judged = finished and all(each.rows >= LEAST_DOMAIN_ROWS for each in sums)
        outcome = verdict(found, self.terms.margin) if judged else "undecided"
        return Gap(gap=found.value, gap_ci=found.width, verdict=outcome, rows=found.rows)


def neighbours(result: Result) -> list[Pair]:
    """The pairs that stand next to each other, among the entrants that have not failed."""
    adjacent = set(pairwise(each.name for each in result.entrants if each.status == "ok"))
    return [pair for pair in result.pairs if (pair.first, pair.second) in adjacent]


def telling_pairs(result: Result) -> list[Pair]:
    """The neighbours, and any other rival that the first entrant does not beat throughout."""
    adjacent, finished = neighbours(result), sum(each.status == "ok" for each in result.entrants)
    unbeaten = [
        pair
        for pair in result.pairs[: max(0, finished - 1)]
        if any(gap.verdict != "better" for gap in (pair, *pair.domains.values()))
    ]
    return [pair for pair in result.pairs if pair in adjacent or pair in unbeaten]


def is_measured(level: Level, margin: float) -> bool:
    return level.rows >= LEAST_ROWS and level.bpb_ci is not None and level.bpb_ci < margin


def has_failed(result: Result) -> bool:
    """Whether too few entrants are left to go on."""
    return sum(each.status == "ok" for each in result.entrants) < min(2, len(result.entrants))


def open_questions(result: Result) -> set[str]:
    """The domains in which something is undecided, with "" for the overall figure."""
    if len(result.entrants) == 1:
        levels: dict[str, Level] = {"": result.entrants[0], **result.entrants[0].domains}
        return {domain for domain, level in levels.items() if not is_measured(level, result.margin)}
    return {
        domain
        for pair in neighbours(result)
        for domain, gap in [("", pair), *pair.domains.items()]
        if gap.verdict == "undecided"
    }
