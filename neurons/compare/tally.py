"""From challenges to figures and verdicts. The referee and `verify` both count with this."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations

import numpy as np

from neurons.compare.result import Result
from neurons.report.comparison import (
    Attendance,
    ChallengeRecord,
    Entrant,
    Gap,
    Level,
    Pair,
    Stop,
    Terms,
    doubt,
)
from neurons.scoring.paired import (
    LEAST_DOMAIN_ROWS,
    RatioSums,
    estimate,
    verdict,
)
from protocol.rpc.receipts import MICROBITS

Sums = dict[str, RatioSums]  # by domain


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
            reused_text=terms.reused_text,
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
                    undeclared_cut=party.undeclared_cut,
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
        return Pair(
            first=first.name,
            second=second.name,
            domains={domain: self._gap(first, second, domain) for domain in self.terms.domains},
            **self._gap(first, second, "").model_dump(),
        )

    def _gap(self, first: Entrant, second: Entrant, domain: str) -> Gap:
        """In one domain, or in all. An entrant that failed keeps its figures, and gets no verdict."""
        sums = [each for name, each in self._gaps[first.name, second.name].items() if domain in ("", name)]
        if not (found := estimate(sums, self.terms.alpha)):
            return Gap(gap=None, gap_ci=None, verdict="undecided", rows=sum(each.rows for each in sums))
        judged = first.status == second.status == "ok" and all(
            each.rows >= LEAST_DOMAIN_ROWS for each in sums
        )
        outcome = verdict(found, self.terms.margin, doubt(first, domain), doubt(second, domain))
        return Gap(
            gap=found.value, gap_ci=found.width, verdict=outcome if judged else "undecided", rows=found.rows
        )
