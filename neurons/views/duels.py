"""The title in words: its duels, what a challenger still needs, and why the champion is not the best."""

from collections.abc import Mapping

from neurons.config.validator import CHAMPION_ANSWERS, CHAMPION_FAILURES, LONGEST_WAIT_ROWS, LOSER_STEPS
from neurons.report.report import DuelEnding, DuelReport
from neurons.report.summary import DuelSummary, PeerSummary, Summary
from utils.log import many

SHOWN_RESULTS = 3

VERDICTS: dict[DuelEnding, str] = {
    "lead": "took the title from {}",
    "no lead": "lost to {}",
    "failed": "lost to {} by failing",
    "limit": "lost to {} at the row limit",
}
WAIT = f"must also hold, for up to {LONGEST_WAIT_ROWS:,} rows, in case a rare kind of text reverses it"

Names = Mapping[str, str]  # peers' labels by their short keys


def name(names: Names, key: str) -> str:
    return names.get(key, f"hotkey …{key}")


def side(gap: float) -> str:
    """A gap is told by this word and its size, so that it has no sign to differ from place to place."""
    return "ahead" if gap < 0 else "behind"


def gap_source(gap_rows: int | None) -> str:
    """A clause to follow a gap. A stored report may not say."""
    if gap_rows:
        return f", on the {many(gap_rows, 'row')} that both had in a duel"
    return "" if gap_rows is None else ", each on its own rows"


def lead(duel: DuelReport | DuelSummary) -> str:
    """How the challenger stands."""
    if duel.gap is None or duel.gap_ci is None:
        return f"{many(duel.rows, 'row')} in"
    return f"{side(duel.gap)} by {abs(duel.gap):.4f}±{duel.gap_ci:.4f} in {many(duel.rows, 'row')}"


def to_win(duel: DuelReport | DuelSummary, margin: float) -> str:
    """What the challenger of an open duel still needs."""
    clear = f"To win, its whole interval must be {margin:g} ahead"
    if duel.rows_needed is None or duel.rows_needed <= duel.rows:
        return f"{clear}."
    hold = f"hold until {duel.rows_needed:,} rows, in case rare text reverses it"
    if _is_waiting(duel, margin):
        return f"That lead is enough, but must {hold}."
    return f"{clear}, and such a lead must {hold}."


def _is_waiting(duel: DuelReport | DuelSummary, margin: float) -> bool:
    return (duel.gap or 0) + (duel.gap_ci or 0) < -margin and (duel.rows_needed or 0) > duel.rows


def duel_sentences(summary: Summary, names: Names, key: str | None = None) -> list[str]:
    """The duel under way, and then the last few results, of one peer if `key` is given."""
    under_way = [duel for duel in summary.duels if not duel.ending]
    fought = [duel for duel in summary.duels if duel.ending and key in (None, duel.challenger, duel.champion)]
    return [_sentence(duel, summary, names) for duel in under_way + fought[:SHOWN_RESULTS]]


def _sentence(duel: DuelSummary, summary: Summary, names: Names) -> str:
    challenger, champion = name(names, duel.challenger), name(names, duel.champion)
    if duel.ending:
        return f"At step {duel.step:,}, {challenger} {VERDICTS[duel.ending].format(champion)}: {lead(duel)}."
    return f"{challenger} challenges {champion}: {lead(duel)}. {to_win(duel, summary.champion_margin)}"


def is_ahead(peer: PeerSummary, champion: PeerSummary) -> bool:
    """By more than chance explains."""
    return (peer.gap or 0) < -(peer.gap_ci or 0) and not (peer.changed or champion.changed)


def prospect(summary: Summary, peer: PeerSummary, names: Names) -> str:
    """A clause on where a rival stands with its duel."""
    under_way = next((duel for duel in summary.duels if not duel.ending), None)
    if under_way and under_way.challenger == peer.key:
        waits = _is_waiting(under_way, summary.champion_margin)
        return "its duel is under way" + ", and it wins if its lead holds" * waits
    if peer.status != "ok":
        return "it can challenge only while it answers"
    if peer.answers < CHAMPION_ANSWERS:
        return f"it may challenge once it has {CHAMPION_ANSWERS} answers, and has {peer.answers}"
    for duel in summary.duels:
        lost = duel.ending and {duel.challenger, duel.champion} == {peer.key, summary.champion}
        if lost and (again := duel.step + LOSER_STEPS) > summary.step:
            return f"having lost a duel, it may challenge again from step {again:,}"
    if under_way:
        return f"it waits for its turn, since {name(names, under_way.challenger)} is the challenger now"
    return "it is not the challenger now"


def title_news(summary: Summary, names: Names) -> str | None:
    """One sentence on why the title is not simply with the best peer, where it is not."""
    champion, leader = summary.standings.get(summary.champion or ""), summary.leader
    if summary.claimant:
        status = getattr(summary.standings.get(summary.claimant), "status", "gone")
        fate = {"gone": "has stopped", "ok": "has dropped out"}.get(status, f"is failing ({status})")
        meanwhile = f"{name(names, champion.key)} stands in" if champion else "the title is vacant"
        holder = name(names, summary.claimant)
        return f"The champion, {holder}, {fate}, so {meanwhile} until it is back."
    if champion is None:
        return None
    holder = f"champion, {name(names, champion.key)},"
    if champion.status != "ok":
        limit = f"{CHAMPION_FAILURES} failures running"
        return f"The {holder} failed its last step ({champion.status}), and drops out after {limit}."
    if ahead := [peer for peer in summary.peers if peer.status == "ok" and is_ahead(peer, champion)]:
        best = min(ahead, key=lambda peer: peer.gap or 0)
        must = f"but must win a duel to take the title: {prospect(summary, best, names)}"
        return f"{name(names, best.key)} is ahead of the {holder} {must}."
    if leader is None or leader.loss == champion.loss:
        return None
    lowest = f"{name(names, leader.key)} has the lowest figure"
    if leader.gap_rows and (leader.gap or 0) > (leader.gap_ci or 0):
        return f"{lowest} on its own rows, but was behind the {holder} on the rows that both had."
    return (
        f"{lowest}, but is not yet told apart from the {holder} which keeps the title until it loses a duel."
    )
