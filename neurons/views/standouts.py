"""Rows that stand out, in words."""

from collections.abc import Sequence

from neurons.report.report import PeerReport, StandoutDocument
from neurons.report.summary import PeerSummary
from neurons.views.prose import LABEL_CHARS, short_name
from utils.log import many

NOTABLE_SHARE = 0.02  # an honest model has a stray one now and then
NOTABLE_ROWS = 3
SHOWN_DOCUMENTS = 3


def is_notable(standouts: int | None, rows: int) -> bool:
    return (standouts or 0) >= max(NOTABLE_ROWS, NOTABLE_SHARE * rows)


def are_notable(peer: PeerReport | PeerSummary) -> bool:
    """Whether they are enough for a word in the ranking."""
    return is_notable(peer.standout_rows, peer.recent_rows)


def standout_text(peer: PeerReport | PeerSummary) -> str | None:
    """Only a report names the documents."""
    if not peer.standout_rows or peer.bpb_without_standouts is None:
        return None
    where = _documents(peer.standout_documents) if isinstance(peer, PeerReport) else ""
    meaning = " It may have seen that text, or be skilled in its kind." if are_notable(peer) else ""
    return (
        f"It predicts {peer.standout_rows:,} of its last {many(peer.recent_rows, 'row')} far better than the "
        f"rest{where}.{meaning} Without them it would be at about {peer.bpb_without_standouts:.3f} bits "
        "per byte. Its figure and its weight still count them."
    )


def _documents(documents: Sequence[StandoutDocument]) -> str:
    parts = [
        f"{each.rows:,} from document {each.document + 1:,} of {short_name(each.source, LABEL_CHARS)}"
        for each in documents[:SHOWN_DOCUMENTS]
    ]
    if rest := documents[SHOWN_DOCUMENTS:]:
        parts.append(f"{sum(each.rows for each in rest):,} from {many(len(rest), 'other document')}")
    return f": {', '.join(parts)}"
