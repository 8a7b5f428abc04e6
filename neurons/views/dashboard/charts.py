"""What the pages draw: the peers' colours, their curves, and the axes of the bars."""

from collections.abc import Sequence
from typing import Any

from neurons.report.history import History
from neurons.report.report import DuelReport, PeerReport, Report
from neurons.views.prose import short_name
from neurons.views.rules import VIEWS

COLOURS = 8  # in dashboard.css, and so the most peers in a chart
DIGITS = 5


def colours(report: Report) -> dict[str, int]:
    """Of the first in rank, by UID where that is free, so that a peer keeps its colour as ranks change."""
    taken: dict[str, int] = {}
    for peer in sorted(report.peers[:COLOURS], key=lambda peer: peer.uid):
        choices = ((peer.uid + shift) % COLOURS for shift in range(COLOURS))
        taken[peer.hotkey] = next(colour for colour in choices if colour not in taken.values())
    return taken


def curves(report: Report, history: History, peers: Sequence[PeerReport]) -> dict[str, Any]:
    """The data of charts.js: the steps, each peer's line by its hotkey, and the first in rank."""
    found, own, rule = history.curves([peer.hotkey for peer in peers]), colours(report), VIEWS[report.rule]

    def line(peer: PeerReport) -> dict[str, Any]:
        figures = found.peers[peer.hotkey]
        return {
            "uid": peer.uid,
            "label": f"\u2068{short_name(peer.model)}\u2069 (UID {peer.uid})",  # isolated, if right to left
            "colour": own.get(peer.hotkey, "other"),
            "loss": _rounded(figures[rule.loss]),
            "weight": _rounded(_zero_while_away(figures["weight"])),
            "interval": _rounded(figures[rule.interval]) if rule.interval else None,
        }

    return {
        "steps": found.steps,
        "lines": {peer.hotkey: line(peer) for peer in peers},
        "first": [peer.hotkey for peer in report.peers[:COLOURS]],
    }


def _rounded(values: Sequence[float | None]) -> list[float | None]:
    return [value and round(value, DIGITS) for value in values]


def _zero_while_away(weights: Sequence[float | None]) -> list[float | None]:
    """The history has no point for a peer that has left, which earns nothing."""
    joined = next((at for at, weight in enumerate(weights) if weight is not None), len(weights))
    return [*weights[:joined], *(weight or 0.0 for weight in weights[joined:])]


class Axis:
    """Places figures along a bar, in percent, with a little room at each end."""

    def __init__(self, figures: Sequence[float]) -> None:
        room = 0.06 * (max(figures) - min(figures)) or 0.1
        self.low, self.high = min(figures) - room, max(figures) + room

    def __call__(self, figure: float) -> str:
        return f"{100 * min(1, max(0, (figure - self.low) / (self.high - self.low))):.1f}%"


def loss_axis(report: Report) -> Axis:
    """One hopeless peer must not squeeze the rest into a dot."""
    rule = VIEWS[report.rule]
    known = [peer for peer in report.peers if peer.figure(rule.loss) is not None]
    known = [peer for peer in known if peer.status == "ok"] or known
    spans = [(peer.figure(rule.loss), peer.figure(rule.interval) if rule.interval else 0) for peer in known]
    best = min((loss for loss, _ in spans), default=0)
    return Axis(_ends([(loss, interval) for loss, interval in spans if loss <= best + abs(best)]) or [0])


def gap_axis(duels: Sequence[DuelReport], margin: float) -> Axis:
    """Better is to the left, as in the ranking."""
    return Axis([0, -margin, *_ends([(duel.gap, duel.gap_ci) for duel in duels if duel.gap is not None])])


def _ends(spans: Sequence[tuple[float, float | None]]) -> list[float]:
    return [middle + sign * (interval or 0) for middle, interval in spans for sign in (-1, 1)]
