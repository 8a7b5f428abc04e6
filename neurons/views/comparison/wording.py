"""A result in plain words, for the terminal and the page alike."""

import math
from collections.abc import Iterator, Sequence

from neurons.report.comparison import (
    Comparison,
    Gap,
    Level,
    Pair,
    blames_cut,
    is_measured,
    neighbours,
    telling_pairs,
)
from neurons.scoring.paired import LEAST_ROWS, LEVEL_ROWS, standard_errors, widening
from utils.log import many

MOST_ROWS = 10**7  # beyond this, more text is no way to settle a pair
STOPS = {
    "decided": "Decided",
    "limit": "Stopped at its limit",
    "text": "Ran out of text",
    "tokenizer": "Stopped, since no more text could settle it,",
    "interrupted": "Interrupted",
    "failed": "Stopped by a failure",
}
NOT_PROVED = (
    "Signatures cannot show that the referee chose the text fairly, kept it from every entrant, "
    "ran only this comparison or did not end it early; nor that a server ran the model that it names."
)


def figure(value: float | None, width: float | None, sign: str = "") -> str:
    return "-" if value is None else f"{value:{sign}z.4f} ± {width:.4f}"


def amount(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.0f} kB"


def progress(result: Comparison) -> list[str]:
    """A line for each neighbouring pair, or for an entrant alone."""
    lead = f"{result.rows:>4} rows, {amount(max(each.shown for each in result.entrants)):>6}"
    if len(result.entrants) == 1:
        alone = result.entrants[0]
        return [f"{lead}: {alone.name} takes {figure(alone.bpb, alone.bpb_ci)} bits per byte"]
    lines = []
    for pair in neighbours(result):
        gaps = [("", pair), *((f"{name} ", gap) for name, gap in pair.domains.items())]
        parts = (f"{name}{figure(gap.gap, gap.gap_ci, '+')} {gap.verdict}" for name, gap in gaps)
        lines.append(f"{lead}: {pair.first} against {pair.second}: {'; '.join(parts)}")
    return lines


def extent(result: Comparison) -> str:
    return (
        f"{STOPS[result.stopped]}{_limit(result)} after {many(result.rows, 'row')}, "
        f"with {amount(result.bytes)} scored. "
        f"The margin is {result.margin:g} bits per byte, and the confidence {100 * result.confidence:g}%."
    )


def _limit(result: Comparison) -> str:
    if result.stopped != "limit":
        return ""
    terms = result.terms
    room = terms.max_bytes - max(each.shown for each in result.entrants)
    least = max(1, len(terms.domains)) * (terms.context_bytes + 1.25 * terms.span_bytes + 64)
    timed_out = terms.max_seconds and room >= least
    return f" of {terms.max_seconds:g} s" if timed_out else f" of {amount(terms.max_bytes)} shown"


def headline(result: Comparison) -> str:
    finished = [each for each in result.entrants if each.status == "ok"]
    if not finished or finished[0].bpb is None or len(finished) == 1 < len(result.entrants):
        return "There is no verdict."
    best = finished[0]
    if len(finished) == 1:
        return f"{best.name} takes {figure(best.bpb, best.bpb_ci)} bits per byte on this text."
    rivals = {pair.second: pair for pair in result.pairs[: len(finished) - 1]}
    close = {name: pair.verdict for name, pair in rivals.items() if pair.verdict != "better"}
    if not close:
        among = "Of those that finished, " if len(finished) < len(result.entrants) else ""
        verdicts = {name: {pair.domains[name].verdict for pair in rivals.values()} for name in best.domains}
        if lost := [name for name, found in verdicts.items() if "worse" in found]:
            return f"{among}{best.name} is best overall, but not on {_listed(lost)}."
        throughout = all(found == {"better"} for found in verdicts.values())
        return f"{among}{best.name} is best {'on this text' if throughout else 'overall'}."
    names, place = _listed([best.name, *close]), " for first place" if len(close) < len(rivals) else ""
    if set(close.values()) == {"level"}:
        return f"{names} are level{place}{' overall' if best.domains else ''}."
    return f"{names} are not yet told apart{place}."


def findings(result: Comparison) -> Iterator[str]:
    """What stands behind the headline, and what it would take to settle the rest."""
    for pair in telling_pairs(result):
        yield from _pair_findings(result, pair)
    for entrant in result.entrants:
        if entrant.failure is not None:
            rows = many(entrant.rows, "row")
            yield f"{entrant.name} failed after {rows} ({entrant.failure}), so it has no verdict."
        elif len(result.entrants) == 1:
            levels: dict[str, Level] = {"": entrant, **entrant.domains}
            for domain, level in levels.items():
                if level.bpb_ci is not None and not is_measured(level, result.margin):
                    needed = _text_needed(result, domain, level.rows, level.bpb_ci, result.margin, LEAST_ROWS)
                    where = f" on {domain}" if domain else ""
                    yield f"To measure it{where} to within the margin would take {needed}."


def caveats(result: Comparison) -> Iterator[str]:
    """What rests on the referee's word, or on an assumption."""
    parties = result.terms.entrants
    if local := [party.name for party in parties if not party.address]:
        yield f"Run by the referee, and so on its word alone: {_listed(local)}."
    signed = {each.name for each in result.entrants if each.signed}
    if unsigned := [party.name for party in parties if party.address and party.name not in signed]:
        yield f"Unsigned, and so on the referee's word alone: {_listed(unsigned)}."
    if failed := [each.name for each in result.entrants if each.signed and each.failure is not None]:
        yield f"Failed, by the referee's word, and did not sign to the end: {_listed(failed)}."
    if held := [party.name for party in parties if party.key_held or party.hotkey == result.terms.referee]:
        yield f"The referee also held the key of {_listed(held)}."
    if cut := [party.name for party in parties if party.undeclared_cut]:
        yield f"With no tokenizer.json, cut by longest match, which can cost 25% of the bits: {_listed(cut)}."
    if result.terms.public_text:
        yield "The text is public, so any entrant may have seen it."
    elif result.reused_text:
        yield "Text was reused, so a server may have been sent these rows before."
    if result.assumes_no_collusion:
        yield "The servers saw the same rows, so the result assumes that no two of them collude."


def _pair_findings(result: Comparison, pair: Pair) -> Iterator[str]:
    for domain, gap in [("", pair), *pair.domains.items()]:
        if gap.gap is None:
            continue
        ahead, behind = (pair.first, pair.second) if gap.gap >= 0 else (pair.second, pair.first)
        where = f"On {domain}, " if domain else "Overall, " if pair.domains else ""
        size = f"{figure(abs(gap.gap), gap.gap_ci)} bits per byte"
        if gap.verdict == "level":
            yield f"{where}{ahead} and {behind} are level: their gap, {size}, is under the margin."
        elif gap.verdict == "undecided" and blames_cut(result, pair, domain):
            yield f"{where}{ahead} leads {behind} by {size}, which a cut by longest match could have caused."
        elif gap.verdict == "undecided":
            needed = _to_settle(result, domain, gap)
            yield (
                f"{where}{ahead} against {behind} is undecided, at a lead of {size}. "
                f"If that holds, settling it would take {needed}."
            )
        else:
            yield f"{where}{ahead} is better than {behind}, by {size}."


def _to_settle(result: Comparison, domain: str, gap: Gap) -> str:
    assert gap.gap is not None and gap.gap_ci is not None
    size, margin = abs(gap.gap), result.margin
    target, least = (size, LEAST_ROWS) if size >= margin else (margin - size, LEVEL_ROWS)
    return _text_needed(result, domain, gap.rows, gap.gap_ci, target, least)


def _text_needed(result: Comparison, domain: str, rows: int, width: float, target: float, least: int) -> str:
    """The text at which an interval of `width` over `rows` would have narrowed to `target`."""
    alpha, needed = result.terms.alpha, max(least, rows + 1)

    def reach(count: int) -> float:
        return widening(count) * standard_errors(count, alpha) / math.sqrt(count)

    while width * reach(needed) / reach(rows) >= target:
        if (needed := math.ceil(1.05 * needed)) > MOST_ROWS:
            return "another --compare.margin"
    dealt = [row for challenge in result.challenges for row in challenge.rows if domain in ("", row.domain)]
    size = needed * sum(row.context_bytes + row.span_bytes for row in dealt) / len(dealt)
    shown = size * (len(result.terms.domains) if domain else 1)
    limit = (
        f", and --compare.max_bytes {round(1.1 * shown, -3):.0f}" if shown > result.terms.max_bytes else ""
    )
    return f"a run on about {amount(size)} of {domain or 'text'}{limit}"


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
