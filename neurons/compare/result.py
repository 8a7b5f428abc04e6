"""A comparison's result as a file, and what its referee and its servers sign."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from neurons.corpus.questions import Question
from neurons.report.comparison import (
    ANCHOR_BITS,
    METHOD,
    ChallengeRecord,
    Comparison,
    Party,
    QuestionRecord,
    QuizRecord,
    RowRecord,
    Score,
    Sheet,
    Terms,
    digest,
)
from neurons.sampling.row import Row
from neurons.views.comparison.wording import conclusion
from protocol.errors import InputError
from protocol.formats import Format
from protocol.rpc.quiz import question_hash, sheet_lines
from protocol.rpc.receipts import Statement, Ticket, context_data, row_line, sha256
from protocol.storage import user_path, write_atomic
from protocol.synapse import context_size
from utils.log import printable

# A signed result cannot be migrated. Its terms say by which method it is counted.
FORMAT = Format(
    [lambda _: None] * (METHOD - 1), "It is not a whole result of logitnet compare; get another copy."
)
MAX_FILE_BYTES = 256 << 20
ANCHORED_BYTES = 32  # a shorter row is a whole document, and is padded
WEIGHTS = np.frombuffer(hashlib.shake_128(b"logitnet anchor").digest(8 * ANCHORED_BYTES), "<u8")


class Result(Comparison):
    """What `logitnet compare` found. docs/compare.md describes the fields."""

    def __repr__(self) -> str:
        return f"<Result {self.id[:8]}, {self.stopped}: {', '.join(each.name for each in self.entrants)}>"

    def __str__(self) -> str:
        """The conclusion."""
        return "\n- ".join(map(printable, conclusion(self)))

    def save(self, path: Path | str) -> None:
        write_atomic(user_path(path), encode(self))

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read a result without checking it."""
        try:
            with user_path(path).open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from error
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a result.")
        # Parsed, some megabytes of empty lists would take gigabytes.
        if b'"stopped"' not in data or sum(map(data.count, b"[{")) > 1_000 + len(data) // 16:
            raise InputError(f"{path} is not a comparison's result, which logitnet compare --output writes.")
        return FORMAT.decode(
            data, path, lambda fields: cls.model_validate({k: v for k, v in fields.items() if k != "format"})
        )


def encode(result: Result) -> bytes:
    method = result.terms.method
    return (
        FORMAT.encode({"format": method} | result.model_dump(exclude_unset=method < METHOD), indent=1) + b"\n"
    )


def signed_text(result: Result) -> bytes:
    """What the referee signs."""
    return f"logitnet/1\nresult\n{digest(result, result.terms.method, 'signature').hex()}".encode()


def receipt_text(
    terms: Terms, party: Party, record: ChallengeRecord | QuizRecord, own: Score | Sheet
) -> bytes:
    """What `party` must have signed for a challenge or a quiz."""
    if isinstance(record, ChallengeRecord) and isinstance(own, Score):
        ticket = Ticket(terms.id, record.number)
        lines = [
            row_line(
                label(terms, row),
                row.context,
                row.span,
                row.context_bytes,
                row.span_bytes,
                microbits,
                row.ends_turn,
            )
            for row, microbits in zip(record.rows, own.microbits, strict=True)
        ]
    else:
        assert isinstance(record, QuizRecord) and isinstance(own, Sheet)
        ticket, hashes = quiz_ticket(terms, record.number), [each.question for each in record.questions]
        lines = sheet_lines(commitment(record.salt, record.questions), own.method, hashes, own.shares)
    session, series = bytes.fromhex(party.session or ""), bytes.fromhex(own.series or "")
    return Statement(terms.referee, party.hotkey or "", party.model, session, series, ticket, lines).text()


def label(terms: Terms, row: RowRecord) -> str:
    """All that decides how a row counts. A server signs it, so that nobody can change it afterwards."""
    counts = f"{row.kind} {row.stratum} {row.weight}"
    return row.domain if (terms.method, counts) == (1, "text 0 1") else f"{row.domain}\n{counts}"


def quiz_ticket(terms: Terms, number: int) -> Ticket:
    """Quizzes are numbered apart from challenges."""
    return Ticket(hashlib.sha256(terms.id + b"quiz").digest(), number)


def commitment(salt: str, questions: Sequence[QuestionRecord]) -> bytes:
    """To the right answers, which it does not give away."""
    key = [[each.subject, each.bytes, each.answer] for each in questions]
    return hashlib.sha256(json.dumps([salt, key]).encode()).digest()


def names_apart(parties: Sequence[Party]) -> list[str]:
    """Each is called by its model. Where two share one, a server gets its address, and a repeat a number."""
    counts = Counter(party.model for party in parties)
    names: list[str] = []
    for party in parties:
        base, number = party.model or party.address or "", 1
        if party.model and party.address and counts[party.model] > 1:
            base = f"{party.model} at {party.address}"
        name = base
        while name in names:
            number += 1
            name = f"{base} #{number}"
        names.append(name)
    return names


def row_record(row: Row) -> RowRecord:
    context, span = context_data(row.context), row.span.encode()
    return RowRecord(
        domain=row.domain,
        context=sha256(context),
        span=sha256(span),
        context_bytes=context_size(row.context),
        span_bytes=len(span),
        anchor=0 if row.kind == "answer" else int(anchors((context + span)[:ANCHORED_BYTES])[0]),
        kind=row.kind,
        ends_turn=row.ends_turn,
        stratum=row.stratum,
        weight=row.weight,
    )


def question_record(question: Question) -> QuestionRecord:
    return QuestionRecord(
        subject=question.subject,
        question=question_hash(question.asked),
        bytes=question.asked.size,
        choices=len(question.choices),
        answer=question.answer,
    )


def anchors(text: bytes) -> NDArray[np.uint64]:
    """A short hash of the bytes that follow each position."""
    padded = np.frombuffer(text + bytes(ANCHORED_BYTES), np.uint8).astype(np.uint64)
    return np.asarray(np.convolve(padded, WEIGHTS, "valid") >> np.uint64(64 - ANCHOR_BITS))
