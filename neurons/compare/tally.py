"""From challenges and quizzes to figures and verdicts. The referee and `verify` both count with this."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from neurons.compare.result import Result
from neurons.report.comparison import (
    Accuracy,
    Attendance,
    ChallengeRecord,
    Entrant,
    Gap,
    Gate,
    Level,
    Pair,
    Party,
    QuizGap,
    QuizRecord,
    Stop,
    Terms,
)
from neurons.report.standings import Measure, Standings, scored
from neurons.scoring.paired import (
    AnswerSums,
    Interval,
    RatioSums,
    Stratified,
    estimate,
    stands_out,
    verdict,
)
from protocol.rpc.receipts import MICROBITS

Values = NDArray[np.float64]  # for each row or question; NaN where an entrant had failed


class Tally:
    def __init__(
        self, terms: Terms, challenges: Sequence[ChallengeRecord], quizzes: Sequence[QuizRecord] = ()
    ) -> None:
        self._terms, self._challenges, self._quizzes = terms, list(challenges), list(quizzes)
        rows = [row for challenge in challenges for row in challenge.rows]
        self._weights = np.array([row.weight for row in rows], np.int64)
        self._sizes = np.array([row.span_bytes for row in rows], np.int64)
        self._strata: dict[tuple[str, int], list[int]] = {}
        for at, row in enumerate(rows):
            self._strata.setdefault((row.domain, row.stratum), []).append(at)
        self._subjects = np.array([each.subject for quiz in quizzes for each in quiz.questions], object)
        self._bits = {party.name: self._bits_of(party.name) for party in terms.entrants}
        self._right = {party.name: self._right_of(party.name) for party in terms.entrants}

    def result(self, stopped: Stop, attendance: Mapping[str, Attendance]) -> Result:
        """As it stands, unsigned. Those that failed had other rows than the rest, so they come last."""
        terms = self._terms
        entrants = [self._entrant(party, attendance[party.name]) for party in terms.entrants]
        entrants.sort(
            key=lambda each: (each.status != "ok", each.bpb is None, each.bpb or 0, -(each.accuracy or 0))
        )
        result = Result(
            stopped=stopped,
            bytes=int(self._sizes.sum()),
            rows=len(self._sizes),
            margin=terms.margin,
            confidence=terms.confidence,
            assumes_no_collusion=len(entrants) >= 3
            and sum(bool(each.address) for each in terms.entrants) >= 2,
            reused_text=terms.reused_text,
            scored=scored(self._challenges, self._quizzes),
            entrants=entrants,
            pairs=[self._pair(first, second) for first, second in combinations(entrants, 2)],
            id=terms.id.hex(),
            terms=terms,
            challenges=self._challenges,
            quizzes=self._quizzes,
        )
        candidates = [each for each in entrants if terms.baseline not in (None, each.name)]
        standings = Standings(result)
        gates = [Gate(name=each.name, model=each.model, verdict=standings.gate(each)) for each in candidates]
        return result.model_copy(update={"gate": gates})

    @cached_property
    def standouts(self) -> dict[str, NDArray[np.bool_]]:
        """For each entrant, which rows it predicts far better than the median of the others would suggest."""
        found, table = {}, np.array(list(self._bits.values()))
        for at, name in enumerate(self._bits):
            others, found[name] = np.delete(table, at, 0), np.zeros(len(self._sizes), bool)
            if (shared := ~np.isnan(table[at]) & ~np.isnan(others).all(0)).any():
                found[name][shared] = stands_out(table[at, shared], np.nanmedian(others[:, shared], 0))
        return found

    def _bits_of(self, name: str) -> Values:
        paid = [
            each
            for challenge in self._challenges
            if name in challenge.scores
            for each in challenge.scores[name].microbits
        ]
        return np.array([each / MICROBITS for each in paid] + [np.nan] * (len(self._sizes) - len(paid)))

    def _right_of(self, name: str) -> Values:
        right = [
            float(shares.index(max(shares)) == question.answer)
            for quiz in self._quizzes
            if name in quiz.sheets
            for question, shares in zip(quiz.questions, quiz.sheets[name].shares, strict=True)
        ]
        return np.array(right + [np.nan] * (len(self._subjects) - len(right)))

    def _estimate(self, measure: Measure, values: Values) -> tuple[Interval | None, list[int]]:
        """With how many rows each domain has in it."""
        if measure.is_quiz:
            own, answers = (
                values[~np.isnan(values) & ((self._subjects == measure.part) | (not measure.part))],
                AnswerSums(),
            )
            answers.add(own, np.ones(len(own), np.int64))
            return estimate([answers], measure.alpha), [answers.rows]
        domains = [
            self._stratified(name, values)
            for name in self._terms.domains or [""]
            if measure.part in ("", name)
        ]
        return estimate(domains, measure.alpha), [domain.rows for domain in domains]

    def _stratified(self, domain: str, values: Values) -> Stratified:
        """A stratum that has too few rows for a variance, as yet or for good, counts with the next."""
        pool = self._terms.pools.get(domain)
        strata, shares = [RatioSums()], [0.0]
        for number, share in enumerate(pool.shares if pool else [1]):
            if strata[-1].is_measured:
                strata, shares = [*strata, RatioSums()], [*shares, 0]
            rows = np.array(self._strata.get((domain, number), []), np.int64)
            rows = rows[~np.isnan(values[rows])]
            strata[-1].add(self._weights[rows] * values[rows], self._weights[rows] * self._sizes[rows])
            shares[-1] += share
        return Stratified(strata, shares, sum(pool.rows) if pool and not pool.whole else None)

    def _entrant(self, party: Party, seen: Attendance) -> Entrant:
        terms, name = self._terms, party.name

        def level(domain: str) -> Level:
            found, rows = self._estimate(Measure(terms, False, domain), self._bits[name])
            return Level(
                bpb=found.value if found else None, bpb_ci=found.width if found else None, rows=sum(rows)
            )

        def accuracy(subject: str) -> Accuracy:
            found, [count] = self._estimate(Measure(terms, True, subject), self._right[name])
            return Accuracy(
                accuracy=found.value if found else None,
                accuracy_ci=found.width if found else None,
                questions=count,
            )

        overall = dict(level("")) | dict(accuracy(""))
        return Entrant(
            **party.model_dump(include={"name", "model", "hotkey", "template", "commit", "undeclared_cut"}),
            **overall,
            status="ok" if seen.failure is None else "failed",
            signed=party.signs and bool(overall["rows"] or overall["questions"]),
            shown=seen.shown,
            failure=seen.failure,
            domains={domain: level(domain) for domain in terms.domains},
            subjects={subject: accuracy(subject) for subject in terms.subjects},
            choices=next((quiz.sheets[name].method for quiz in self._quizzes if name in quiz.sheets), None),
            standout_rows=int(self.standouts[name].sum())
            if len(terms.entrants) > 1 and terms.has_text
            else None,
        )

    def _pair(self, first: Entrant, second: Entrant) -> Pair:
        terms, saved = self._terms, self._bits[second.name] - self._bits[first.name]

        def gap(is_quiz: bool, part: str) -> Gap:
            """An entrant that failed keeps its figures, and gets no verdict."""
            measure = Measure(terms, is_quiz, part)
            found, rows = self._estimate(
                measure, self._right[first.name] - self._right[second.name] if is_quiz else saved
            )
            if not found:
                return Gap(gap=None, gap_ci=None, verdict="undecided", rows=sum(rows))
            outcome = verdict(found, measure.margin, measure.doubt(first), measure.doubt(second))
            return Gap(
                gap=found.value,
                gap_ci=found.width,
                verdict=outcome if measure.can_judge(first, second) else "undecided",
                rows=found.rows,
            )

        odd = self.standouts[first.name] | self.standouts[second.name]
        rest = self._estimate(Measure(terms), np.where(odd, np.nan, saved))[0] if odd.any() else None
        subjects = {subject: gap(True, subject) for subject in terms.subjects}
        return Pair(
            first=first.name,
            second=second.name,
            **dict(gap(False, "")),
            domains={domain: gap(False, domain) for domain in terms.domains},
            questions=QuizGap(**dict(gap(True, "")), subjects=subjects) if terms.quiz else None,
            gap_without_standouts=rest.value if rest else None,
        )
