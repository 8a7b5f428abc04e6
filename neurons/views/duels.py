"""Duels in words: in a report's footer, and in how one peer stands against the champion."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from neurons.report.report import DuelEnding, DuelReport, PeerReport, Report
from neurons.report.summary import DuelSummary, Summary, short_key
from utils.log import many

SHOWN_RESULTS = 3

VERDICTS: dict[DuelEnding, str] = {
    "lead": "took the title from {}",
    "no lead": "lost to {}",
    "failed": "lost to {} by failing",
    "limit": "lost to {} at the row limit",
}


def lead(gap: float | None, gap_ci: float | None, rows: int) -> str:
    if gap is None or gap_ci is None:
        return f"{many(rows, 'row')} in"
    return f"lead {-gap:z.4f}±{gap_ci:.4f} in {many(rows, 'row')}"


def verdict(ending: DuelEnding, champion: str) -> str:
    """What the challenger did."""
    return VERDICTS[ending].format(champion)


def duel_lines(report: Report) -> list[str]:
    """The duel under way, and then the last few results."""
    finished = [duel for duel in report.duels if duel.state != "open"]
    under_way = [duel for duel in report.duels if duel.state == "open"]
    return [_line(report, duel) for duel in under_way + finished[:SHOWN_RESULTS]]


def _line(report: Report, duel: DuelReport) -> str:
    challenger, champion = _name(report, duel.challenger), _name(report, duel.champion)
    figures = lead(duel.gap, duel.gap_ci, duel.rows)
    if duel.ending is None:
        return f"Duel: {challenger} challenges {champion}: {figures}; must clear {report.champion_margin:g}"
    return f"Step {duel.step}: {challenger} {verdict(duel.ending, champion)}: {figures}"


def _name(report: Report, hotkey: str) -> str:
    peer = report.peer(hotkey)
    return f"UID {peer.uid}" if peer else f"{hotkey[:8]}…"


@dataclass(frozen=True)
class Contest:
    """Its fields are keys of `explain --json`."""

    gap: float | None = None
    gap_ci: float | None = None
    changed: bool = False
    domains: dict[str, dict[str, float | None]] = field(default_factory=dict)  # only a report has them
    duels: list[str] = field(default_factory=list)  # the open one, and the last few that the peer fought

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each is a heading and a text."""
        if self.gap is not None:
            doubt = "; it has changed, so that says little yet" if self.changed else ""
            yield "Gap to the champion", f"{_estimate(self.gap, self.gap_ci, '+z.3f')} bits per byte{doubt}"
        if self.domains:
            figures = [f"{name} {_estimate(own['bpb'], own['bpb_ci'])}" for name, own in self.domains.items()]
            yield "Bits per byte by domain", ", ".join(figures)
        for duel in self.duels:
            yield "Duel", duel


def contest(
    summary: Summary | None, hotkey: str, names: Mapping[str, str], entry: PeerReport | None
) -> Contest:
    """`names` gives peers' labels by their short keys, and `entry` is the peer's, if a report is at hand."""
    key = short_key(hotkey)
    if summary is None or key not in summary.standings:
        return Contest()
    peer = entry or summary.standings[key]
    under_way = [duel for duel in summary.duels if not duel.ending]
    fought = [duel for duel in summary.duels if duel.ending and key in (duel.challenger, duel.champion)]
    duels = [_sentence(duel, summary, names) for duel in under_way + fought[:SHOWN_RESULTS]]
    domains = {name: own.model_dump() for name, own in entry.domains.items()} if entry else {}
    return Contest(peer.gap, peer.gap_ci, peer.changed, domains, duels)


def _sentence(duel: DuelSummary, summary: Summary, names: Mapping[str, str]) -> str:
    challenger, champion = (names.get(key, f"hotkey …{key}") for key in (duel.challenger, duel.champion))
    figures = lead(duel.gap, duel.gap_ci, duel.rows)
    if duel.ending:
        return f"At step {duel.step:,}, {challenger} {verdict(duel.ending, champion)}: {figures}."
    return f"{challenger} challenges {champion}: {figures}. It must clear {summary.champion_margin:g}."


def _estimate(value: float | None, interval: float | None, spec: str = "z.3f") -> str:
    return "unknown" if value is None else f"{value:{spec}} ± {max(interval or 0, 0.001):.3f}"
