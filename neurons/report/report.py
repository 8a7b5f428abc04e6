"""A validator's report: the scoreboard as everything else sees it. Unknown values are None."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from neurons.config.validator import CHAMPION_MARGIN, RuleName
from neurons.corpus.stats import CorpusStats
from protocol.formats import Format

FORMAT = Format(advice="The validator's next step writes it again.")


class _Part(BaseModel):
    # Keys may be added within a format, so those that this version does not know are passed on.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, populate_by_name=True, defer_build=True)


DuelState = Literal["open", "won", "lost"]  # as the challenger sees it
DuelEnding = Literal["lead", "no lead", "failed", "limit"]


class DomainReport(_Part):
    bpb: float | None
    bpb_ci: float | None


class DuelReport(_Part):
    """A challenger against the champion, on the same rows."""

    challenger: str  # a hotkey, like the next
    champion: str  # the holder that it was fought against
    step: int  # of its latest rows
    rows: int
    gap: float | None  # the challenger's bpb less the champion's, so a lead is negative
    gap_ci: float | None
    state: DuelState
    ending: DuelEnding | None = None
    rows_needed: int | None = None  # for which the lead of an open duel must hold


class StandoutDocument(_Part):
    source: str  # the file
    document: int  # in the file, from 0
    rows: int


class PeerReport(_Part):
    rank: int = 0
    uid: int
    hotkey: str
    model: str  # its own claim
    status: str
    detail: str | None  # may hold its words
    updates: int
    failures: dict[str, int]
    missed: float | None
    warmth: float
    bpb: float | None
    bpb_ci: float | None
    own_ci: float | None = None  # the part of bpb_ci that is not common to all peers
    gap: float | None = None  # its bpb less the champion's: from their duel, or else from its own rows
    gap_ci: float | None = None
    gap_rows: int | None = None  # of the duel that it is from, or 0 if it is from own rows
    standout_rows: int | None = None  # of `recent_rows`, those that it predicts far better than the others
    recent_rows: int = 0
    standout_documents: list[StandoutDocument] = Field(default_factory=list)  # the most rows first
    bpb_without_standouts: float | None = None
    domains: dict[str, DomainReport] = Field(default_factory=dict)
    duel: DuelReport | None = None  # its latest against this champion, or the one that made it champion
    changed: bool = False  # it predicts unlike before, and `bpb` has not caught up
    tied_with_above: bool = False
    champion: bool
    answers: int
    value: float | None
    title: float | None
    streamTime: float | None
    nLoss: float | None
    nvLoss: float | None
    sLoss: float | None
    vLoss: float | None
    nSyn: float | None
    nShap: float | None
    earned: float | None = Field(validation_alias="nShap!", serialization_alias="nShap!")
    nTime: float | None
    weight: float

    def figure(self, key: str) -> Any:
        """The value under a JSON key."""
        return self.earned if key == "nShap!" else getattr(self, key)


class ReferenceReport(_Part):
    model: str | None
    bpb: float | None


class SynergyReport(_Part):
    hotkeys: list[str]
    matrix: list[list[float | None]]


class Report(_Part):
    format: int = FORMAT.version
    step: int
    rule: RuleName
    time: float
    validator: str
    network: str
    timeout: float
    corpus: CorpusStats
    champion: str | None
    claimant: str | None  # a holder that dropped out, and may come back to the title
    token_bytes: float | None
    champion_share: float
    champion_margin: float = CHAMPION_MARGIN  # the lead that wins a duel
    duels: list[DuelReport] = Field(default_factory=list)  # the open one, then the last few, newest first
    domains: list[str] = Field(default_factory=list)
    reference: ReferenceReport
    peers: list[PeerReport]  # by rank
    synergy: SynergyReport

    def peer(self, hotkey: str) -> PeerReport | None:
        return next((peer for peer in self.peers if peer.hotkey == hotkey), None)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True)
