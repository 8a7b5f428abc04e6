"""A comparison as it is stored: its terms, the signed record, and the figures that follow from that.

A field that a format has added has a default, and a result of an earlier format leaves it unset.
"""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from neurons.config.compare import MAX_DOMAINS, MAX_ENTRANTS, Confidence, Margin
from neurons.sampling.row import RowKind
from neurons.scoring.paired import GateVerdict, Verdict
from protocol.synapse import MAX_CHOICES, MAX_CONTEXT_BYTES, MAX_ROWS, Method

METHOD = 2  # the format of today's results. Each is verified by its own
ANCHOR_BITS = 20  # enough to find a row quickly, and too few to guess its words from

Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2}){0,64}$")]
Size = Annotated[int, Field(ge=0, le=MAX_CONTEXT_BYTES)]
Microbits = Annotated[int, Field(ge=0, lt=1 << 53)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
Stop = Literal["decided", "limit", "text", "tokenizer", "interrupted", "failed"]
Limit = Literal["bytes", "seconds", "quota"]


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
    template: bool | None = None  # whether it has a chat template
    commit: str | None = None  # of a local model on the hub, or else the hash of its weights


class Source(Stored):
    """A file, a folder or a data set, by the last part of its name."""

    name: str
    commit: str | None
    public: bool


class PoolTerms(Stored):
    """The rows of one domain that there were to deal from, stratum by stratum, the oddest first."""

    sources: list[Source]
    rows: Annotated[list[Count], Field(min_length=1, max_length=4)]
    shares: Annotated[list[Share], Field(min_length=1, max_length=4)]  # of their bytes
    whole: bool  # whether they were all of the unsent text
    near_copies: Count
    unanswered: Count  # conversations with no assistant's turn, which were skipped


class QuizTerms(Stored):
    source: str
    subjects: dict[str, Count]  # how many questions each had to deal
    repeats: Count  # that were left out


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
    prompt_bytes: PositiveInt = MAX_CONTEXT_BYTES
    reused_text: bool = False  # text may have been sent before
    pools: dict[str, PoolTerms] = Field(default_factory=dict)  # by domain; without domains, under ""
    quiz: QuizTerms | None = None
    accuracy_margin: Share = 0.01
    baseline: str | None = None  # an entrant's name

    @property
    def id(self) -> bytes:
        return digest(self, self.method)

    @property
    def has_text(self) -> bool:
        return self.method == 1 or bool(self.pools)

    @property
    def subjects(self) -> list[str]:
        """Those that have figures of their own."""
        return list(self.quiz.subjects) if self.quiz and len(self.quiz.subjects) > 1 else []

    @property
    def alpha(self) -> float:
        """The chance that one interval on text may miss, so that all the gaps' intervals hold together."""
        return self._pair_alpha / (1 + len(self.domains))

    def quiz_alpha(self, subject: str) -> float:
        """The same for questions. The subjects share half of it."""
        return self._pair_alpha / (2 * len(self.subjects) if subject else 1 + bool(self.subjects))

    @property
    def _pair_alpha(self) -> float:
        pairs = max(1, len(self.entrants) * (len(self.entrants) - 1) // 2)
        return (1 - self.confidence) / (pairs * max(1, self.has_text + bool(self.quiz)))


class RowRecord(Stored):
    domain: str  # empty where none is named
    context: Hex  # its SHA-256
    span: Hex
    context_bytes: Size
    span_bytes: Annotated[Size, Field(ge=1)]
    anchor: Annotated[int, Field(ge=0, lt=1 << ANCHOR_BITS)]  # for finding the row in its text
    kind: RowKind = "text"
    ends_turn: bool = False
    stratum: Count = 0
    weight: Annotated[Count, Field(ge=1)] = 1


class Receipt(Stored):
    series: Hex | None = None
    signature: Hex | None = None


class Score(Receipt):
    """One entrant's cost on each row of a challenge."""

    microbits: list[Microbits]


class ChallengeRecord(Stored):
    number: int
    rows: Annotated[list[RowRecord], Field(min_length=1, max_length=MAX_ROWS)]
    scores: dict[str, Score]  # by name; an entrant that has failed has none


class QuestionRecord(Stored):
    subject: str
    question: Hex  # the SHA-256 of its text and its shuffled choices
    bytes: Count
    choices: Annotated[int, Field(ge=2, le=MAX_CHOICES)]
    answer: Count  # the place of the right one


class Sheet(Receipt):
    """One entrant's distribution over the choices of each question."""

    method: Method
    shares: list[list[Share]]


class QuizRecord(Stored):
    number: int
    salt: Hex  # it opens the hash of the answers that came with the questions
    questions: Annotated[list[QuestionRecord], Field(min_length=1, max_length=MAX_ROWS)]
    sheets: dict[str, Sheet]


class Level(Stored):
    bpb: float | None
    bpb_ci: float | None
    rows: int


class Accuracy(Stored):
    accuracy: float | None = None
    accuracy_ci: float | None = None
    questions: int = 0


class Gap(Stored):
    gap: (
        float | None
    )  # the second's bits per byte less the first's; or the first's accuracy less the second's
    gap_ci: float | None
    verdict: Verdict  # of the first
    rows: int


class QuizGap(Gap):
    subjects: dict[str, Gap]


class Attendance(Stored):
    """What only the referee saw of an entrant."""

    shown: NonNegativeInt  # bytes, with contexts and with any challenge that was not finished
    failure: str | None


class Entrant(Attendance, Accuracy, Level):
    name: str
    model: str
    hotkey: str | None
    status: Literal["ok", "failed"]
    signed: bool
    domains: dict[str, Level]
    subjects: dict[str, Accuracy] = Field(default_factory=dict)
    choices: str | None = None  # how it answered questions
    template: bool | None = None
    commit: str | None = None
    undeclared_cut: bool = False
    standout_rows: int | None = None  # None where there is no other entrant to hold it against


class Pair(Gap):
    first: str
    second: str
    domains: dict[str, Gap]
    questions: QuizGap | None = None
    gap_without_standouts: float | None = None  # None where neither has any


class Gate(Stored):
    name: str
    model: str
    verdict: GateVerdict


class Scored(Stored):
    """How many rows of one kind, or questions, and their mean bytes."""

    count: int
    context_bytes: float
    span_bytes: float


class Comparison(Stored):
    stopped: Stop
    limit: Limit | None = None  # the one that stopped it
    bytes: int
    rows: int
    margin: float
    confidence: float
    assumes_no_collusion: bool
    reused_text: bool = False
    scored: dict[str, Scored] = Field(default_factory=dict)  # by kind of row, and under "question"
    entrants: list[Entrant]
    pairs: list[Pair]
    gate: list[Gate] = Field(default_factory=list)
    id: Hex
    terms: Terms
    challenges: list[ChallengeRecord]
    quizzes: list[QuizRecord] = Field(default_factory=list)
    signature: Hex = ""

    def entrant(self, name: str) -> Entrant:
        return next(each for each in self.entrants if each.name == name)


def digest(stored: Stored, method: int, *leave_out: str) -> bytes:
    """Of its fields in the format `method`. It does not depend on how a file is laid out."""
    fields = stored.model_dump(exclude=set(leave_out), exclude_unset=method < METHOD)
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).digest()
