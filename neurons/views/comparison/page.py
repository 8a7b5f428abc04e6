"""A comparison's result as one HTML page, with no script and nothing from elsewhere."""

from collections.abc import Sequence
from typing import Any

from neurons.report.comparison import Comparison
from neurons.report.details import Detail, by_document, by_row, by_token
from neurons.report.standings import Standings
from neurons.views.comparison import wording
from neurons.views.comparison.terminal import standing
from neurons.views.prose import templates

SHOWN_DOCUMENTS, SHOWN_PASSAGES, SHOWN_CONTEXT_CHARS = 8, 3, 160
FULL_COLOUR_BITS = 6


def comparison_page(result: Comparison, details: Sequence[Detail] = ()) -> str:
    """It holds text only if it is given `details`."""
    standings = Standings(result)
    leads = [lead for measure in standings.measures for lead in standings.leads(measure)]
    # One scale for all the gaps in bits, and one for all those in accuracy.
    reach = {
        is_quiz: max(
            (lead.gap.high for lead in leads if lead.gap and lead.measure.is_quiz == is_quiz), default=0
        )
        or 1
        for is_quiz in (False, True)
    }
    template = templates("neurons.views.comparison").get_template("comparison.html")
    return template.render(
        result=result,
        terms=result.terms,
        standings=standings,
        reach=reach,
        words=wording,
        standing=standing,
        findings=list(wording.findings(result, details)),
        where=_where(standings, details),
    )


def _where(standings: Standings, details: Sequence[Detail]) -> dict[str, Any] | None:
    """The documents and passages on which the leading pair differ most, each way."""
    names = [each.name for each in standings.ranked(standings.measures[0])[:2]]
    if len(names) < 2 or not (rows := by_row(details, *names)):
        return None
    first, second = names
    sides = {
        first: [row for row in rows[:SHOWN_PASSAGES] if row[1] > 0],
        second: [row for row in rows[::-1][:SHOWN_PASSAGES] if row[1] < 0],
    }
    passages = {
        name: [_passage(detail, saved, first, second) for detail, saved in own] for name, own in sides.items()
    }
    return {
        "first": first,
        "second": second,
        "documents": by_document(details, first, second)[:SHOWN_DOCUMENTS],
        "passages": passages,
    }


def _passage(detail: Detail, saved: float, first: str, second: str) -> dict[str, Any]:
    context = detail.row.context
    before = (
        context if isinstance(context, str) else "".join(f"{role}: {said}\n" for role, said in context[-1:])
    )
    parts = [
        (text or "∎", bits, min(1, abs(bits) / FULL_COLOUR_BITS))
        for text, bits in by_token(detail, first, second)
    ]
    return {"detail": detail, "saved": abs(saved), "context": before[-SHOWN_CONTEXT_CHARS:], "parts": parts}
