"""A comparison's result as a file, and what its referee and its servers sign."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from neurons.report.comparison import ANCHOR_BITS, METHOD, Comparison, Party, RowRecord, Score, Terms, digest
from neurons.sampling.rows import Row
from neurons.views.comparison.wording import findings, headline
from protocol.errors import InputError
from protocol.formats import Format
from protocol.rpc.receipts import HashedRow, Statement, Ticket, sha256
from protocol.storage import user_path, write_atomic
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
        return "\n- ".join(map(printable, [headline(self), *findings(self)]))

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


def statement(terms: Terms, party: Party, number: int, rows: list[RowRecord], score: Score) -> Statement:
    """What `party` must have signed for a challenge."""
    return Statement(
        referee=terms.referee,
        server=party.hotkey or "",
        model=party.model,
        session=bytes.fromhex(party.session or ""),
        series=bytes.fromhex(score.series or ""),
        ticket=Ticket(terms.id, number),
        rows=[
            HashedRow(row.domain, row.context, row.span, row.context_bytes, row.span_bytes, microbits)
            for row, microbits in zip(rows, score.microbits, strict=True)
        ],
    )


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
    context, span = row.context.encode(), row.span.encode()
    return RowRecord(
        domain=row.domain,
        context=sha256(context),
        span=sha256(span),
        context_bytes=len(context),
        span_bytes=len(span),
        anchor=int(anchors((context + span)[:ANCHORED_BYTES])[0]),
    )


def anchors(text: bytes) -> NDArray[np.uint64]:
    """A short hash of the bytes that follow each position."""
    padded = np.frombuffer(text + bytes(ANCHORED_BYTES), np.uint8).astype(np.uint64)
    return np.asarray(np.convolve(padded, WEIGHTS, "valid") >> np.uint64(64 - ANCHOR_BITS))
