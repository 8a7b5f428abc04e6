"""A result in plain words, for the terminal and the page alike. It stays short however many entered."""

from collections.abc import Iterator, Sequence

from neurons.report.comparison import Comparison, Entrant
from neurons.report.details import Detail, standout_documents
from neurons.report.standings import Lead, Measure, Open, Standings, scored
from neurons.scoring.paired import LEAST_ROWS, Interval
from neurons.views.standouts import is_notable
from utils.log import listed, many

MOST_NAMES = 4
SIZES = ((0.01, "slight"), (0.05, "moderate"), (float("inf"), "large"))  # by the share of the bits
SCALE = "For scale: 6-bit weights cost a small model under 1%, and half its layers about 8%."
STOPS = {
    "decided": "Decided",
    "limit": "Stopped at its limit",
    "text": "Ran out of text",
    "tokenizer": "Stopped, since no more text could settle it,",
    "interrupted": "Interrupted",
    "failed": "Stopped by a failure",
}
KINDS = {"text": "row of text", "completion": "completion", "answer": "answer", "question": "question"}
NOT_PROVED = (
    "Signatures cannot show that the referee chose the text fairly, kept it from every entrant, "
    "ran only this comparison or did not end it early; nor that a server ran the model that it names."
)


def figure(found: Interval | None, measure: Measure, sign: str = "") -> str:
    if not found:
        return "-"
    if measure.is_quiz:
        return f"{100 * found.value:{sign}z.1f}{'' if sign else '%'} ± {100 * min(1, found.width):.1f}"
    return f"{found.value:{sign}z.4f} ± {found.width:.4f}"


def amount(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.{int(size < 1e3)}f} kB"


def percent(share: float) -> str:
    return f"{abs(share):.{1 if abs(share) >= 0.01 else 2}%}"


def progress(result: Comparison) -> Iterator[str]:
    """A line for text and one for questions, on the two that lead."""
    standings = Standings(result)
    for overall in (measure for measure in standings.measures if not measure.part):
        if not (ranked := standings.ranked(overall)) or not (level := overall.level(ranked[0])):
            continue
        done = f"{level.rows:>4} {'questions' if overall.is_quiz else 'rows'}, {amount(ranked[0].shown):>6}"
        if len(ranked) == 1:
            yield f"{done}: {ranked[0].name} {_alone(overall, ranked[0])}"
            continue
        parts = [overall] if overall.is_quiz else [each for each in standings.measures if not each.is_quiz]
        leads = (standings.lead(measure, *ranked[:2]) for measure in parts)
        gaps = (
            f"{lead.measure.part} {figure(lead.gap, overall, '+')} {lead.verdict}".lstrip() for lead in leads
        )
        yield f"{done}: {ranked[0].name} against {ranked[1].name}: {'; '.join(gaps)}"


def conclusion(result: Comparison) -> list[str]:
    return [headline(result), *findings(result)]


def headline(result: Comparison) -> str:
    standings = Standings(result)
    first = standings.measures[0]
    if not standings.ranked(first) or standings.has_failed:
        return "There is no verdict."
    return _gate(result) if result.gate else _best(standings, first)


def findings(result: Comparison, details: Sequence[Detail] = ()) -> Iterator[str]:
    """How large and how sure the lead is, who is best in each part, and what would settle the rest."""
    standings = Standings(result)
    for overall in (
        measure for measure in standings.measures if not measure.part and not standings.has_failed
    ):
        if result.gate:
            yield from _gate_findings(standings, overall)
        elif standings.ranked(overall):
            lead = next(iter(standings.contenders(overall) or standings.leads(overall)), None)
            parts = [_best(standings, overall)] * (overall != standings.measures[0])
            if words := " ".join([*parts, *([_lead(result, lead)] if lead else [])]):
                yield words
        if bests := _bests(standings, overall.is_quiz):
            yield f"Best in each {'subject' if overall.is_quiz else 'domain'}: {'; '.join(bests)}."
        if unsettled := [each for each in standings.open if each.measure.is_quiz == overall.is_quiz]:
            yield from _to_settle(result, unsettled)
    pools = result.terms.pools.values()
    copies, rows = sum(pool.near_copies for pool in pools), sum(sum(pool.rows) for pool in pools)
    if copies > 0.1 * rows:
        yield (
            f"{copies:,} of the text's {rows:,} rows are near-copies of others, so this is less sure than it "
            "says. More varied text would mend that."
        )
    yield from _standouts(result, details)
    if failed := [each for each in result.entrants if each.failure is not None]:
        causes = [f"{each.name} ({each.failure})" for each in failed]
        yield f"Failed, and so without a verdict: {listed(causes)}."


def extent(result: Comparison) -> str:
    """Why it stopped, and what it had scored by then."""
    terms, kinds = result.terms, []
    for kind, own in scored(result.challenges, result.quizzes).items():
        count = many(own.count, KINDS[kind]).replace("row of texts", "rows of text")
        sizes = (
            f"{own.span_bytes:,.0f} bytes after a context of {own.context_bytes:,.0f}"
            if own.span_bytes
            else f"{own.context_bytes:,.0f} bytes"
        )
        kinds.append(f"{count} ({sizes}, on average)")
    limits = {
        "bytes": f" of {amount(terms.max_bytes)} shown",
        "seconds": f" of {terms.max_seconds or 0:g} s",
        "quota": ", a server's quota,",
    }
    names = [
        f"{each.name}@{each.commit[:8]}" if each.commit else each.name
        for pool in terms.pools.values()
        for each in pool.sources
    ]
    names += [terms.quiz.source] if terms.quiz else []
    margins = [f"{result.margin:g} bits per byte"] * terms.has_text + [
        f"{100 * terms.accuracy_margin:g} point of accuracy"
    ] * bool(terms.quiz)
    return (
        f"{STOPS[result.stopped]}{limits.get(result.limit or '', '')} after {listed(kinds or ['nothing'])}"
        f"{f', from {listed(names)}' if names else ''}. "
        f"The margin is {listed(margins)}, and the confidence {100 * result.confidence:g}%."
    )


def caveats(result: Comparison) -> Iterator[str]:
    """What rests on the referee's word, or on an assumption."""
    terms, parties, pools = result.terms, result.terms.entrants, result.terms.pools.values()
    signed = {each.name for each in result.entrants if each.signed}
    for sentence, names in {
        "Run by the referee, and so on its word alone: {}.": [
            each.name for each in parties if not each.address
        ],
        "Unsigned, and so on the referee's word alone: {}.": [
            each.name for each in parties if each.address and each.name not in signed
        ],
        "Failed, by the referee's word, and did not sign to the end: {}.": [
            each.name for each in result.entrants if each.signed and each.failure is not None
        ],
        "The referee also held the key of {}.": [
            each.name for each in parties if each.key_held or each.hotkey == terms.referee
        ],
        "With no tokenizer.json, cut by longest match, which can cost 25% of the bits: {}.": [
            each.name for each in parties if each.undeclared_cut and terms.has_text
        ],
        "Public, so that any entrant may have seen it: {}.": [
            each.name for pool in pools for each in pool.sources if each.public
        ],
    }.items():
        if names:
            yield sentence.format(listed(names))
    if result.reused_text:
        yield "Text was reused, so a server may have been sent these rows before."
    if result.assumes_no_collusion:
        yield "The servers saw the same rows, so the result assumes that no two of them collude."
    if skipped := sum(pool.unanswered for pool in pools):
        yield f"Skipped, with no assistant's turn: {many(skipped, 'conversation')}."
    if "answer" in result.scored:
        plain = [each.name for each in parties if not each.template]
        without = (
            f"With no chat template, read as lines of User and Assistant: {listed(plain)}. "
            if plain
            else "Every entrant read the conversations through its own chat template. "
        )
        yield (
            f"{without}Bits on answers reward a matching style as well as knowledge, so a base model can "
            "do well on them; questions (--mcq) are the check on that."
        )


def _best(standings: Standings, overall: Measure) -> str:
    best, result = standings.ranked(overall)[0], standings.result
    subject = (
        "these questions"
        if overall.is_quiz
        else "these conversations"
        if set(result.scored) - {"question"} == {"answer"}
        else "this text"
    )
    if len(standings.finished) == 1:
        return f"{best.name} {_alone(overall, best)} on {subject}."
    parts = [each for each in standings.measures if each.part and not each.is_quiz and not overall.is_quiz]
    if rivals := standings.contenders(overall):
        names = listed([best.name, *(lead.second.name for lead in rivals)])
        place = " for first place" * (len(rivals) + 1 < len(standings.finished))
        where = f" on {subject}" if overall.is_quiz or result.terms.quiz else ""
        if {lead.verdict for lead in rivals} == {"level"}:
            return f"{names} are level{place}{where or ' overall' * bool(parts)}."
        return f"{names} are not yet told apart{place}{where}."
    among = "Of those that finished, " * (len(standings.finished) < len(result.entrants))
    others = [each for each in standings.finished if each is not best]
    verdicts = {part.part: {standings.lead(part, best, other).verdict for other in others} for part in parts}
    if lost := [name for name, found in verdicts.items() if "worse" in found]:
        return f"{among}{best.name} is best overall, but not on {listed(lost)}."
    throughout = all(found == {"better"} for found in verdicts.values())
    return f"{among}{best.name} is best {f'on {subject}' if throughout else 'overall'}."


def _alone(measure: Measure, entrant: Entrant) -> str:
    level = figure(measure.level(entrant), measure)
    return f"scores {level}" if measure.is_quiz else f"takes {level} bits per byte"


def _gap(lead: Lead) -> str:
    assert lead.gap
    size = figure(lead.gap._replace(value=abs(lead.gap.value)), lead.measure, "-")
    return f"{size} {'points' if lead.measure.is_quiz else 'bits per byte'}"


def _lead(result: Comparison, lead: Lead) -> str:
    first, second, measure = lead.first, lead.second, lead.measure
    if not lead.gap:
        return ""
    if measure.is_quiz:
        words = (
            f"{first.name} gets {first.accuracy or 0:.1%} right and {second.name} {second.accuracy or 0:.1%}"
        )
    else:
        words = f"{first.name} needs {percent(lead.share)} fewer bits than {second.name}"
        words = words if lead.gap.value else f"{first.name} needs the same bits as {second.name}"
    sure = f"{100 * result.confidence:g}% sure"
    if lead.verdict == "better":
        size = "" if measure.is_quiz else next(f"{word} " for most, word in SIZES if lead.share < most)
        return f"{words}: a {size}lead of {_gap(lead)}, and {sure}."
    if lead.verdict == "level":
        return f"{words}. It is {sure} that their gap, {_gap(lead)}, is too small to matter."
    cause = "a cut by longest match could have caused" if lead.blames_cut else "is not yet sure"
    return f"{words}: a lead of {_gap(lead)}, which {cause}."


def best_in(standings: Standings, part: Measure) -> str:
    """Who is best in one domain or subject."""
    leads, rivals = standings.leads(part), standings.contenders(part)
    if not leads or not leads[0].gap:
        return "no figure"
    if not rivals:
        by = f"{100 * leads[0].gap.value:.1f} points" if part.is_quiz else percent(leads[0].share)
        return f"{leads[0].first.name}, by {by}"
    names = listed([leads[0].first.name, *(lead.second.name for lead in rivals)])
    state = "level" if {lead.verdict for lead in rivals} == {"level"} else "not told apart"
    return state if len(rivals) == len(leads) else f"{names}, {state}"


def _bests(standings: Standings, is_quiz: bool) -> list[str]:
    """The parts that nobody has won are only counted, once they are many."""
    parts = [
        each for each in standings.measures if each.part and each.is_quiz == is_quiz and standings.leads(each)
    ]
    named = (
        parts if len(parts) <= 2 * MOST_NAMES else [each for each in parts if not standings.contenders(each)]
    )
    rest = [f"nobody clearly in {len(parts) - len(named)} others"] * (len(named) < len(parts))
    has_winner = not is_quiz or any(not standings.contenders(each) for each in parts)
    return ([f"{part.part}: {best_in(standings, part)}" for part in named] + rest) * has_winner


def _gate(result: Comparison) -> str:
    for verdict, sentence in (
        ("fail", "The gate fails: {} {} worse than {} by more than the margin."),
        ("undecided", "The gate is undecided: {} {} not shown to be within the margin of {}."),
        ("pass", "The gate passes: {} {} no worse than {}, to within the margin."),
    ):
        if names := [each.name for each in result.gate if each.verdict == verdict]:
            return sentence.format(listed(names), "is" if len(names) == 1 else "are", result.terms.baseline)
    raise AssertionError


def _gate_findings(standings: Standings, overall: Measure) -> Iterator[str]:
    """On the candidates that are furthest behind."""
    baseline = standings.result.entrant(standings.terms.baseline or "")
    for candidate in [each for each in standings.ranked(overall)[::-1] if each is not baseline][:MOST_NAMES]:
        if (lead := standings.lead(overall, baseline, candidate)).gap:
            share = "" if overall.is_quiz else f" ({percent(lead.share)})"
            margin = f"{100 * overall.margin:g}" if overall.is_quiz else f"{overall.margin:g}"
            side = "behind" if lead.gap and lead.gap.value >= 0 else "ahead of"
            gap = f"{candidate.name} is {side} {baseline.name} by {_gap(lead)}{share}"
            yield f"{gap}, with a margin of {margin}: {lead.gate}."


def _to_settle(result: Comparison, unsettled: Sequence[Open]) -> Iterator[str]:
    """For the first of them, which is the nearest to the top."""
    if not (
        need := next(
            (each for each in unsettled if each.rows and not (each.lead and each.lead.blames_cut)), None
        )
    ):
        return
    measure, terms = need.measure, result.terms
    dealt = [
        row for challenge in result.challenges for row in challenge.rows if measure.part in ("", row.domain)
    ]
    if measure.is_quiz and need.rows < LEAST_ROWS:
        takes = f"a run on at least {LEAST_ROWS} questions"
    elif need.needed is None:
        takes = f"another --compare.{'accuracy_' * measure.is_quiz}margin"
    elif measure.is_quiz:
        takes = f"about {need.needed - need.rows:,} more questions, {need.needed:,} in all"
    else:
        size = need.needed * sum(row.context_bytes + row.span_bytes for row in dealt) / len(dealt)
        shown = size * (len(terms.domains) if measure.part else 1) * (2 if terms.quiz else 1)
        takes = f"a run on about {amount(size)} of {measure.part or 'text'}"
        takes += f", and --compare.max_bytes {round(1.1 * shown, -3):.0f}" * (shown > terms.max_bytes)
    what = (
        f"{need.lead.first.name} against {need.lead.second.name}" if need.lead else "it to within the margin"
    )
    where = f" on {measure.part}" * bool(measure.part)
    others = f" {many(len(unsettled) - 1, 'other gap')} also stayed open." * (len(unsettled) > 1)
    yield f"If its figure holds, settling {what}{where} would take {takes}.{others}"


def _standouts(result: Comparison, details: Sequence[Detail]) -> Iterator[str]:
    """Only the referee's own `details` can name the documents."""
    odd = [each for each in result.entrants if is_notable(each.standout_rows, each.rows)]
    for entrant in odd[:2]:
        words = (
            f"{entrant.name} has {many(entrant.standout_rows or 0, 'row')} of {entrant.rows:,} "
            "that it predicts far better than its others, as if it had seen them"
        )
        if documents := standout_documents(details, entrant.name):
            words += f": {listed([f'{count} in {document_name(document)}' for document, count in documents])}"
        pair = next(pair for pair in result.pairs if entrant.name in (pair.first, pair.second))
        if (gap := pair.gap_without_standouts) is not None:
            ahead, behind = (pair.first, pair.second) if gap >= 0 else (pair.second, pair.first)
            words += f". Without such rows, {ahead} leads {behind} by {abs(gap):.4f} bits per byte"
        yield f"{words}."
    if odd[2:]:
        yield f"Rows also stand out for {listed([each.name for each in odd[2:]])}."


def document_name(document: tuple[str, int]) -> str:
    return f"{document[0]} (document {document[1] + 1:,})"
