"""The summary that a validator signs and publishes with its weights, so that servers can learn why.

It holds numbers and our own status words alone: a peer could echo the challenge in any text of its own, and
the names of the validator's files are private.
"""

import itertools
import zlib
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from neurons.config.validator import CHAMPION_MARGIN, RuleName
from neurons.report.report import DuelEnding, DuelReport, PeerReport, Report
from protocol.formats import Damaged, Format, NewerFormat
from protocol.network.records import MAX_SUMMARY_BYTES

KEY_CHARS = 8  # the end of a hotkey: 47 bits, of which 16 are its checksum
MAX_PEERS = 8_192
MAX_DUELS = 16
MAX_INFLATED_BYTES = 2 << 20

Key = Annotated[str, Field(pattern=rf"^[0-9A-Za-z]{{{KEY_CHARS}}}$")]
Word = Annotated[str, Field(pattern=r"^[a-z ]{1,20}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 40)]
Share = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=-1e6, le=1e6)]


def _add_columns(stored: dict[str, Any]) -> None:
    """From format 1, which a stored registry may hold, with or without some of these."""
    count = len(stored["peers"]["key"])
    unknown = ["own_ci", "gap", "gap_ci", "gap_rows", "standout_rows", "bpb_without_standouts"]
    columns = dict.fromkeys(unknown) | {"changed": False, "recent_rows": 0}
    stored["peers"] = {name: [value] * count for name, value in columns.items()} | stored["peers"]
    stored["duels"] = [duel | {"rows_needed": None} for duel in stored.get("duels", [])[: MAX_DUELS + 1]]
    stored |= {"claimant": None, "champion_margin": CHAMPION_MARGIN, "token_bytes": None} | stored


FORMAT = Format([_add_columns])


class SummaryError(ValueError):
    """A summary cannot be read. The message is our own, and says why."""


class _Checked(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


class PeerSummary(_Checked):
    key: Key
    status: Word
    weight: Share
    loss: Amount | None  # the rule's: bpb or nvLoss
    interval: Amount | None
    warmth: Share
    title: Share | None
    updates: Count
    answers: Count
    missed: Share  # the running share of steps that failed
    failures: Annotated[dict[Word, Count], Field(max_length=16)]
    seconds: Amount | None
    own_ci: Amount | None
    gap: Amount | None  # its loss less the champion's
    gap_ci: Amount | None
    gap_rows: Count | None  # of the duel that it is from, or 0 if it is from own rows
    changed: bool
    standout_rows: Count | None
    recent_rows: Count
    bpb_without_standouts: Amount | None  # None where none stand out


class DuelSummary(_Checked):
    challenger: Key
    champion: Key
    step: Count
    rows: Count
    gap: Amount | None  # the challenger's loss less the champion's
    gap_ci: Amount | None
    ending: DuelEnding | None  # None while it is open
    rows_needed: Count | None


class Summary(_Checked):
    step: Count
    rule: RuleName
    timeout: Annotated[float, Field(gt=0)]
    champion: Key | None
    claimant: Key | None  # a holder that dropped out, and may come back to the title
    champion_share: Share
    champion_margin: Amount
    duels: Annotated[list[DuelSummary], Field(max_length=MAX_DUELS)]
    token_bytes: Annotated[float, Field(ge=0, le=1e3)] | None
    omitted: Count  # peers that did not fit
    peers: Annotated[list[PeerSummary], Field(max_length=MAX_PEERS)]

    @cached_property
    def standings(self) -> dict[str, PeerSummary]:
        return {peer.key: peer for peer in self.peers}

    @cached_property
    def leader(self) -> PeerSummary | None:
        """The lowest loss among the peers that answered last time."""
        answering = [peer for peer in self.peers if peer.status == "ok" and peer.loss is not None]
        return min(answering, key=lambda peer: peer.loss or 0, default=None)


def short_key(hotkey: str) -> str:
    return hotkey[-KEY_CHARS:]


def summarise(report: Report) -> Summary:
    return Summary(
        step=report.step,
        rule=report.rule,
        timeout=report.timeout,
        champion=report.champion and short_key(report.champion),
        claimant=report.claimant and short_key(report.claimant),
        token_bytes=_round(report.token_bytes, 4),
        champion_share=report.champion_share,
        champion_margin=report.champion_margin,
        duels=[_duel(duel) for duel in report.duels[:MAX_DUELS]],
        omitted=max(0, len(report.peers) - MAX_PEERS),
        peers=[_standing(peer, report.rule) for peer in report.peers[:MAX_PEERS]],
    )


def _standing(peer: PeerReport, rule: RuleName) -> PeerSummary:
    streams = rule == "stream"
    return PeerSummary(
        key=short_key(peer.hotkey),
        status=peer.status,
        weight=_round(peer.weight, 3),
        warmth=round(peer.warmth, 2),
        updates=peer.updates,
        missed=round(peer.missed or 0.0, 2),
        failures=peer.failures,
        own_ci=_round(peer.own_ci, 2),
        gap=_round(peer.gap, 3),
        gap_ci=_round(peer.gap_ci, 2),
        gap_rows=peer.gap_rows,
        changed=peer.changed,
        standout_rows=peer.standout_rows,
        recent_rows=peer.recent_rows,
        bpb_without_standouts=_round(peer.bpb_without_standouts, 4) if peer.standout_rows else None,
        loss=_round(peer.bpb if streams else peer.nvLoss, 4),
        interval=_round(peer.bpb_ci, 2) if streams else None,
        title=round(peer.title or 0.0, 2) if streams else None,
        answers=peer.answers if streams else peer.updates - sum(peer.failures.values()),
        seconds=_round(peer.streamTime if streams else peer.nTime, 2, decimals=0),
    )


def _duel(duel: DuelReport) -> DuelSummary:
    return DuelSummary(
        challenger=short_key(duel.challenger),
        champion=short_key(duel.champion),
        step=duel.step,
        rows=duel.rows,
        gap=_round(duel.gap, 4, decimals=4),
        gap_ci=_round(duel.gap_ci, 4, decimals=4),
        ending=duel.ending,
        rows_needed=duel.rows_needed,
    )


def _round(value: float | None, digits: int, decimals: int = 3) -> Any:
    """To save room: to these significant digits, or as many more as leave the printed `decimals` the same."""
    if value is None:
        return None
    shortened = (float(f"{value:.{count}g}") for count in itertools.count(digits))
    return next(short for short in shortened if round(short, decimals) == round(value, decimals))


def encode(summary: Summary) -> bytes:
    """JSON under zlib, with the peers in columns. Those that do not fit are the healthy ones last in rank."""
    first = {summary.champion, summary.leader and summary.leader.key}
    peers = sorted(summary.peers, key=lambda p: (p.key not in first, p.status == "gone", p.status == "ok"))
    while True:
        fields = summary.model_dump(exclude={"peers"}) | {
            "omitted": summary.omitted + len(summary.peers) - len(peers),
            "peers": {name: [getattr(peer, name) for peer in peers] for name in PeerSummary.model_fields},
        }
        data = zlib.compress(FORMAT.encode(fields, separators=(",", ":")))
        if len(data) <= MAX_SUMMARY_BYTES:
            return data
        peers = peers[: int(0.98 * len(peers) * MAX_SUMMARY_BYTES / len(data))]


def decode(data: bytes) -> Summary:
    """`data` is a stranger's. Keys that this version does not know are ignored."""
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(data, MAX_INFLATED_BYTES)
        return FORMAT.decode(text if inflater.eof else b"", "the summary", _summary)
    except (zlib.error, Damaged):
        raise SummaryError("its summary is damaged" if data else "it published no summary") from None
    except NewerFormat:
        raise SummaryError("its summary has a newer format; upgrade logitnet to read it") from None


def _summary(fields: dict[str, Any]) -> Summary:
    given = fields["peers"]
    columns = {name: given[name][: MAX_PEERS + 1] for name in PeerSummary.model_fields}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return Summary.model_validate(fields | {"peers": rows})
