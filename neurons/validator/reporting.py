"""Building the report from the scoreboard, as a rule sees it."""

import math
import time
from collections import Counter
from typing import Any

from neurons.report.report import (
    DomainReport,
    DuelReport,
    PeerReport,
    ReferenceReport,
    Report,
    StandoutDocument,
    SynergyReport,
)
from neurons.scoring.paired import Interval
from neurons.scoring.topk_losses import LOSSES
from neurons.validator.next_board import NextBoard, NextStanding, pair_key
from neurons.validator.rules import Rule
from neurons.validator.standing import StreamStanding
from neurons.validator.stream_board import StreamBoard
from neurons.validator.title import Duel

GONE_STEPS = 50  # how long a peer that left stays listed, while there are others
SYNERGY_PEERS = 16


def build_report(rule: Rule, **facts: Any) -> Report:
    """`facts` are the fields that no scoreboard knows."""
    board, title, neuron = rule.board, rule.title, rule.settings.neuron
    shares, values = rule.weights(), board.stream.values()
    allowed = {hotkey: peer for hotkey, peer in board.peers.items() if neuron.allows(hotkey)}
    since = max((peer.last_seen for peer in allowed.values()), default=0) - GONE_STEPS
    listed = [hotkey for hotkey, peer in allowed.items() if peer.last_seen >= since or hotkey in title.claims]
    peers = rule.rank(
        [_entry(rule, hotkey, shares.get(hotkey, 0.0), values.get(hotkey)) for hotkey in listed]
    )
    for rank, peer in enumerate(peers, 1):
        peer.rank = rank
    return Report(
        step=board.step,
        rule=neuron.rule,
        time=time.time(),
        timeout=rule.timeout,
        champion=title.champion,
        claimant=next(iter(title.claims), None),
        token_bytes=board.stream.token_bytes,
        champion_share=neuron.champion_share,
        champion_margin=neuron.champion_margin,
        duels=[_duel(duel) for duel in [title.duel, *title.results] if duel],
        domains=[name for name in board.domains if name],
        reference=ReferenceReport(model=board.stream.reference or None, bpb=board.stream.reference_bpb),
        peers=peers,
        synergy=_synergy(board.next, [peer.hotkey for peer in peers[:SYNERGY_PEERS]]),
        **facts,
    )


def _entry(rule: Rule, hotkey: str, weight: float, value: float | None) -> PeerReport:
    board, peer = rule.board, rule.board.peers[hotkey]
    forward = board.next.peers.get(hotkey) or NextStanding()
    stream = board.stream.peers.get(hotkey) or StreamStanding()
    failure, warmth, other = rule.condition(hotkey)
    status, detail = "ok" if warmth else "new", None
    if peer.last_seen < board.step:
        status, detail = "gone", "it has stopped, or its record has expired"
    elif failure:
        status, detail = failure.kind, failure.detail
    elif other and not other.unasked:
        detail = f"{rule.other_synapses}, which sets no weight: {other.kind}: {other.detail}"
    losses: dict[str, Any] = {name: forward.loss(name) for name in LOSSES}
    bpb, bpb_ci = board.stream.figures(hotkey, board.domains)
    duel = rule.title.duel_of(hotkey)
    return PeerReport(
        uid=peer.uid,
        hotkey=hotkey,
        model=peer.model,
        status=status,
        detail=detail,
        weight=weight,
        updates=peer.updates,
        failures=peer.failures,
        missed=peer.missed.mean,
        warmth=warmth,
        bpb=bpb,
        bpb_ci=bpb_ci,
        own_ci=stream.excess.interval if stream.levels else None,
        domains={name: _domain(board.stream, hotkey, name) for name in board.domains if name},
        duel=_duel(duel) if duel else None,
        changed=stream.changed,
        champion=hotkey == rule.title.champion,
        answers=stream.answers,
        value=value if stream.record.mass else None,
        title=stream.title.total if stream.title.mass else None,
        streamTime=stream.seconds.mean,
        nSyn=forward.synergy,
        nShap=forward.shapley,
        earned=forward.earned.total if forward.earned.mass else None,
        nTime=forward.seconds.mean,
        **losses,
        **_gap(rule, hotkey),
        **_standouts(board.stream, hotkey, stream),
    )


def _gap(rule: Rule, hotkey: str) -> dict[str, Any]:
    """A peer's bpb less the champion's: from their duel, or else from own rows without the common term."""
    champion = rule.title.champion
    own, other = (rule.board.stream.peers.get(key or "") for key in (hotkey, champion))
    if hotkey == champion or not (own and own.levels and other and other.levels):
        return {}
    gap = rule.title.reign.gap(hotkey) or Interval(
        own.excess.mean - other.excess.mean, math.hypot(own.excess.interval, other.excess.interval), 0
    )
    return {"gap": gap.value, "gap_ci": gap.width, "gap_rows": gap.rows}


def _standouts(board: StreamBoard, hotkey: str, standing: StreamStanding) -> dict[str, Any]:
    recent = [level.recent for level in standing.levels.values() if level.recent.judged]
    if not recent:
        return {}
    counts = Counter(document for rows in recent for document in rows.standouts)
    return {
        "standout_rows": counts.total(),
        "recent_rows": sum(rows.judged for rows in recent),
        "standout_documents": [
            StandoutDocument(source=file, document=number, rows=rows)
            for (file, number), rows in counts.most_common()
        ],
        "bpb_without_standouts": board.bpb_without_standouts(hotkey),
    }


def _domain(board: StreamBoard, hotkey: str, name: str) -> DomainReport:
    bpb, bpb_ci = board.figures(hotkey, [name])
    return DomainReport(bpb=bpb, bpb_ci=bpb_ci)


def _duel(duel: Duel) -> DuelReport:
    gap = duel.gap
    return DuelReport(
        challenger=duel.challenger,
        champion=duel.champion,
        step=duel.step,
        rows=duel.rows,
        gap=gap.value if gap else None,
        gap_ci=gap.width if gap else None,
        state=duel.state,
        ending=duel.ending,
        rows_needed=None if duel.ending else duel.rows_needed,
    )


def _synergy(board: NextBoard, hotkeys: list[str]) -> SynergyReport:
    pairs = [[board.pairs.get(pair_key(first, second)) for second in hotkeys] for first in hotkeys]
    matrix = [[pair.synergy if pair else None for pair in row] for row in pairs]
    return SynergyReport(hotkeys=hotkeys, matrix=matrix)
