"""A comparison as it is stored: its terms, the signed record, and the figures that follow from that.

A field that a format has added has a default, and a result of an earlier format leaves it unset.
"""

import hashlib
import json
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from neurons.config.compare import MAX_DOMAINS, MAX_ENTRANTS, Confidence, Margin
from neurons.scoring.paired import LEAST_ROWS, LONGEST_MATCH_SHARE, Interval, Verdict, is_in_doubt
from protocol.synapse import MAX_CONTEXT_BYTES, MAX_ROWS

METHOD = 2  # the format of today's results. Each is verified by its own
ANCHOR_BITS = 20  # enough to find a row quickly, and too few to guess its words from

Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2}){0,64}$")]
Size = Annotated[int, Field(ge=1, le=MAX_CONTEXT_BYTES)]
Microbits = Annotated[int, Field(ge=0, lt=1 << 53)]
Stop = Literal["decided", "limit", "text", "tokenizer", "interrupted", "failed"]


class Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, strict=True)


class Party(Stored):
    """An entrant as the terms name it. A local one has no address, hotkey or session."""

    name: str  # its model, with more where two share one
    model: str  # as typed, or as the server declares it
    address: str | None = None
    hotkey: str | None = None
    session: Hex | None = None
    signs: bool = False
    key_held: bool = False  # its hotkey lay in the referee's own wallets
    undeclared_cut: bool = False  # its spans are cut by longest match, and not as its tokenizer would


class Terms(Stored):
    """All that is fixed before the first row."""

    referee: str
    began: str
    nonce: Hex
    entrants: Annotated[list[Party], Field(min_length=1, max_length=MAX_ENTRANTS)]
    domains: Annotated[list[str], Field(max_length=MAX_DOMAINS)]
    margin: Margin
    confidence: Confidence
    max_bytes: int
    max_seconds: float | None
    context_bytes: int
    span_bytes: int
    method: Annotated[int, Field(ge=1, le=METHOD)] = 1
    reused_text: bool = False  # text may have been sent before
    public_text: bool = False

    @property
    def id(self) -> bytes:
        return digest(self, self.method)

    @property
    def alpha(self) -> float:
        """The chance that one interval may miss, so that all the gaps' intervals hold together."""
        pairs = max(1, len(self.entrants) * (len(self.entrants) - 1) // 2)
        return (1 - self.confidence) / (pairs * (1 + len(self.domains)))


class RowRecord(Stored):
    domain: str  # empty where none is named
    context: Hex  # its SHA-256
    span: Hex
    context_bytes: Size
    span_bytes: Size
    anchor: Annotated[int, Field(ge=0, lt=1 << ANCHOR_BITS)]  # for finding the row in its text


class Score(Stored):
    """One entrant's cost on each row of a challenge, with its receipt if it signs."""

    microbits: list[Microbits]
    series: Hex | None = None
    signature: Hex | None = None


class ChallengeRecord(Stored):
    number: int
    rows: Annotated[list[RowRecord], Field(min_length=1, max_length=MAX_ROWS)]
    scores: dict[str, Score]  # by name; an entrant that has failed has none


class Level(Stored):
    bpb: float | None
    bpb_ci: float | None
    rows: int


class Gap(Stored):
    gap: float | None  # the second's bits per byte, less the first's
    gap_ci: float | None
    verdict: Verdict  # of the first
    rows: int


class Attendance(Stored):
    """What only the referee saw of an entrant."""

    shown: NonNegativeInt  # bytes, with contexts and with any challenge that was not finished
    failure: str | None


class Entrant(Attendance, Level):
    name: str
    model: str
    hotkey: str | None
    status: Literal["ok", "failed"]
    signed: bool
    undeclared_cut: bool = False
    domains: dict[str, Level]


class Pair(Gap):
    first: str
    second: str
    domains: dict[str, Gap]


class Comparison(Stored):
    stopped: Stop
    bytes: int
    rows: int
    margin: float
    confidence: float
    assumes_no_collusion: bool
    reused_text: bool = False
    entrants: list[Entrant]
    pairs: list[Pair]
    id: Hex
    terms: Terms
    challenges: list[ChallengeRecord]
    signature: Hex = ""

    def entrant(self, name: str) -> Entrant:
        return next(each for each in self.entrants if each.name == name)


def neighbours(result: Comparison) -> list[Pair]:
    """The pairs that stand next to each other, among the entrants that have not failed."""
    adjacent = set(pairwise(each.name for each in result.entrants if each.status == "ok"))
    return [pair for pair in result.pairs if (pair.first, pair.second) in adjacent]


def telling_pairs(result: Comparison) -> list[Pair]:
    """The neighbours, and any other rival that the first entrant does not beat throughout."""
    adjacent, finished = neighbours(result), sum(each.status == "ok" for each in result.entrants)
    unbeaten = [
        pair
        for pair in result.pairs[: max(0, finished - 1)]
        if any(gap.verdict != "better" for gap in (pair, *pair.domains.values()))
    ]
    return [pair for pair in result.pairs if pair in adjacent or pair in unbeaten]


def is_measured(level: Level, margin: float) -> bool:
    return level.rows >= LEAST_ROWS and level.bpb_ci is not None and level.bpb_ci < margin


def has_failed(result: Comparison) -> bool:
    """Whether too few entrants are left to go on."""
    return sum(each.status == "ok" for each in result.entrants) < min(2, len(result.entrants))


def blames_cut(result: Comparison, pair: Pair, domain: str) -> bool:
    """Whether a cut by longest match could have caused a gap, so that no more text will settle it."""
    gap, doubts = (
        pair.domains.get(domain, pair),
        [doubt(result.entrant(name), domain) for name in (pair.first, pair.second)],
    )
    return gap.gap is not None and is_in_doubt(
        Interval(gap.gap, gap.gap_ci or 0, gap.rows), result.margin, *doubts
    )


def doubt(entrant: Entrant, domain: str) -> float:
    """The bits per byte that it may have lost to a cut by longest match."""
    return LONGEST_MATCH_SHARE * (entrant.domains.get(domain, entrant).bpb or 0) * entrant.undeclared_cut


def open_questions(result: Comparison, *, settleable: bool = False) -> set[str]:
    """The domains in which something is undecided, with "" for the overall figure."""
    if len(result.entrants) == 1:
        levels: dict[str, Level] = {"": result.entrants[0], **result.entrants[0].domains}
        return {domain for domain, level in levels.items() if not is_measured(level, result.margin)}
    return {
        domain
        for pair in neighbours(result)
        for domain, gap in [("", pair), *pair.domains.items()]
        if gap.verdict == "undecided" and not (settleable and blames_cut(result, pair, domain))
    }


def digest(stored: Stored, method: int, *leave_out: str) -> bytes:
    """Of its fields in the format `method`. It does not depend on how a file is laid out."""
    fields = stored.model_dump(exclude=set(leave_out), exclude_unset=method < METHOD)
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).digest()
