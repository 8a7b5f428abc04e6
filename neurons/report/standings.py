"""What a comparison's figures come to: who leads on each measure, what is open, and what would settle it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean

from neurons.report.comparison import ChallengeRecord, Comparison, Entrant, Gap, QuizRecord, Scored, Terms
from neurons.scoring import paired
from neurons.scoring.paired import (
    LEAST_DOMAIN_ROWS,
    LEAST_ROWS,
    LEVEL_ROWS,
    VERDICT_ROWS,
    GateVerdict,
    Interval,
)

OPPOSITE: dict[paired.Verdict, paired.Verdict] = {"better": "worse", "worse": "better"}
NEARLY_ALL = 0.95  # of a pool; another sender may have had a few rows of it


@dataclass(frozen=True)
class Measure:
    """Bits per byte, or accuracy on questions: overall, or in one domain or subject."""

    terms: Terms
    is_quiz: bool = False
    part: str = ""

    @property
    def margin(self) -> float:
        return self.terms.accuracy_margin if self.is_quiz else self.terms.margin

    @property
    def alpha(self) -> float:
        return self.terms.quiz_alpha(self.part) if self.is_quiz else self.terms.alpha

    @property
    def supply(self) -> int | None:
        """The rows or questions that there were in all; None if there were more than a pool holds."""
        if self.is_quiz and self.terms.quiz:
            return sum(count for name, count in self.terms.quiz.subjects.items() if self.part in ("", name))
        pools = [pool for name, pool in self.terms.pools.items() if self.part in ("", name)]
        return sum(sum(pool.rows) for pool in pools) if all(pool.whole for pool in pools) else None

    @property
    def least(self) -> int:
        """For a verdict."""
        if self.terms.method == 1:
            return LEAST_ROWS
        return max(LEAST_ROWS, min(VERDICT_ROWS, int(NEARLY_ALL * (self.supply or 2 * VERDICT_ROWS))))

    def level(self, entrant: Entrant) -> Interval | None:
        if self.is_quiz:
            own = entrant.subjects.get(self.part, entrant)
            value, width, rows = own.accuracy, own.accuracy_ci, own.questions
        else:
            bits = entrant.domains.get(self.part, entrant)
            value, width, rows = bits.bpb, bits.bpb_ci, bits.rows
        return None if value is None or width is None else Interval(value, width, rows)

    def can_judge(self, first: Entrant, second: Entrant) -> bool:
        """Whether both have finished, on enough rows in all and in each domain."""
        level, domains = self.level(first), () if self.is_quiz or self.part else first.domains.values()
        is_enough = (
            level and level.rows >= self.least and all(own.rows >= LEAST_DOMAIN_ROWS for own in domains)
        )
        return bool(is_enough) and first.status == second.status == "ok"

    def doubt(self, entrant: Entrant) -> float:
        """The bits per byte that it may have lost to a cut by longest match."""
        level = self.level(entrant) if entrant.undeclared_cut and not self.is_quiz else None
        return paired.LONGEST_MATCH_SHARE * level.value if level else 0


def measures(terms: Terms) -> list[Measure]:
    text = [Measure(terms, False, part) for part in ["", *terms.domains]] * terms.has_text
    return text + [Measure(terms, True, part) for part in ["", *terms.subjects]] * bool(terms.quiz)


@dataclass(frozen=True)
class Lead:
    """Of one entrant over another; it is negative where the first is behind."""

    measure: Measure
    first: Entrant
    second: Entrant
    gap: Interval | None
    verdict: paired.Verdict

    @property
    def share(self) -> float:
        """Of the second's bits, what the first saves."""
        level = self.measure.level(self.second)
        return self.gap.value / level.value if self.gap and level and level.value else 0

    @property
    def doubts(self) -> tuple[float, float]:
        return self.measure.doubt(self.first), self.measure.doubt(self.second)

    @property
    def blames_cut(self) -> bool:
        """Whether a cut by longest match could have caused it, so that no more text will settle it."""
        return bool(self.gap and paired.is_in_doubt(self.gap, self.measure.margin, *self.doubts))

    @property
    def gate(self) -> GateVerdict:
        """Of the second, with the first as its baseline."""
        if not (self.gap and self.measure.can_judge(self.first, self.second)):
            return "undecided"
        return paired.gate(self.gap, self.measure.margin, *self.doubts)


@dataclass(frozen=True)
class Open:
    """What is not settled yet: a lead, a gate, or a lone entrant's level."""

    measure: Measure
    lead: Lead | None
    rows: int  # that it has had
    needed: int | None  # in all, if its figure holds; None if no text would do


class Standings:
    def __init__(self, result: Comparison) -> None:
        self.result, self.terms = result, result.terms
        self.measures = measures(result.terms)
        # A small subject has its figures, and is waited for by nobody.
        self._awaited = [
            m for m in self.measures if not (m.is_quiz and m.part and (m.supply or 0) < LEAST_ROWS)
        ]
        self.finished = [each for each in result.entrants if each.status == "ok"]
        self._pairs = {(pair.first, pair.second): pair for pair in result.pairs}

    @property
    def has_failed(self) -> bool:
        """Whether too few entrants are left to go on."""
        baseline = self.terms.baseline
        lost_baseline = baseline is not None and self.result.entrant(baseline).status != "ok"
        return lost_baseline or len(self.finished) < min(2, len(self.result.entrants))

    def lead(self, measure: Measure, first: Entrant, second: Entrant) -> Lead:
        sign = 1 if (first.name, second.name) in self._pairs else -1
        pair = self._pairs[(first.name, second.name)[::sign]]  # type: ignore[index]
        gap: Gap = pair.domains.get(measure.part, pair)
        if measure.is_quiz and pair.questions:
            gap = pair.questions.subjects.get(measure.part, pair.questions)
        found = None if gap.gap is None else Interval(sign * gap.gap, gap.gap_ci or 0, gap.rows)
        return Lead(
            measure, first, second, found, gap.verdict if sign > 0 else OPPOSITE.get(gap.verdict, gap.verdict)
        )

    def ranked(self, measure: Measure) -> list[Entrant]:
        """Those that finished and have a figure, best first."""
        levels = [(level.value, each) for each in self.finished if (level := measure.level(each))]
        return [each for _, each in sorted(levels, key=lambda pair: -pair[0] if measure.is_quiz else pair[0])]

    def leads(self, measure: Measure) -> list[Lead]:
        """Of the best over each of the others, in order."""
        ranked = self.ranked(measure)
        return [self.lead(measure, ranked[0], other) for other in ranked[1:]]

    def contenders(self, measure: Measure) -> list[Lead]:
        """Its `leads` over the entrants that nobody has beaten, and that so can be first."""
        ranked = self.ranked(measure)
        return [
            lead
            for at, lead in enumerate(self.leads(measure), 1)
            if all(self.lead(measure, above, lead.second).verdict != "better" for above in ranked[:at])
        ]

    def gates(self, candidate: Entrant) -> list[Lead]:
        """Of the baseline over a candidate, on text and on questions."""
        baseline = self.result.entrant(self.terms.baseline or "")
        return [self.lead(measure, baseline, candidate) for measure in self.measures if not measure.part]

    def gate(self, candidate: Entrant) -> GateVerdict:
        verdicts = {lead.gate for lead in self.gates(candidate)}
        return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "undecided"

    @cached_property
    def open(self) -> list[Open]:
        if len(self.result.entrants) == 1:
            return list(self._open_levels())
        if self.terms.baseline is not None:
            candidates = [each for each in self.finished if each.name != self.terms.baseline]
            leads = [
                lead for each in candidates if self.gate(each) == "undecided" for lead in self.gates(each)
            ]
            return [self._open(lead) for lead in leads if lead.gate == "undecided"]
        return [self._open(lead) for lead in self._telling() if lead.verdict == "undecided"]

    def _telling(self) -> Iterator[Lead]:
        """On each measure, the neighbours in the overall order, and all that can be first."""
        for measure in self._awaited:
            order = self.ranked(Measure(self.terms, measure.is_quiz)) or self.finished
            neighbours = [self.lead(measure, *pair) for pair in pairwise(order)]
            rivals = self.contenders(measure) if self.terms.method > 1 else []
            named = [{lead.first.name, lead.second.name} for lead in rivals]
            yield from rivals
            yield from (lead for lead in neighbours if {lead.first.name, lead.second.name} not in named)

    def _open(self, lead: Lead) -> Open:
        measure, gap = lead.measure, lead.gap
        if not gap:
            return Open(measure, lead, 0, measure.least)
        size = gap.value if self.terms.baseline is not None else abs(gap.value)
        if self.terms.baseline is None and size >= measure.margin:
            target, least = size - lead.doubts[gap.value > 0], measure.least
        else:
            target = abs(measure.margin - size)
            least = LEVEL_ROWS if self.terms.baseline is None else measure.least
        if target <= 0:  # within a doubt, which it will be seen to be
            target, least = -target, LEVEL_ROWS
        return Open(measure, lead, gap.rows, paired.rows_needed(gap, target, least, measure.alpha))

    def _open_levels(self) -> Iterator[Open]:
        for measure in self._awaited:
            if not (level := measure.level(self.result.entrants[0])):
                yield Open(measure, None, 0, measure.least)
            elif level.rows < measure.least or level.width >= measure.margin:
                needed = paired.rows_needed(level, measure.margin, measure.least, measure.alpha)
                yield Open(measure, None, level.rows, needed)


def scored(challenges: list[ChallengeRecord], quizzes: list[QuizRecord]) -> dict[str, Scored]:
    sizes: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for row in (row for challenge in challenges for row in challenge.rows):
        sizes[row.kind].append((row.context_bytes, row.span_bytes))
    for question in (question for quiz in quizzes for question in quiz.questions):
        sizes["question"].append((question.bytes, 0))
    return {
        kind: Scored(
            count=len(own), context_bytes=fmean(c for c, _ in own), span_bytes=fmean(s for _, s in own)
        )
        for kind, own in sizes.items()
    }
