"""Receipts: a server's signature on one challenge or quiz of a comparison, and on what it cost."""

import hashlib
import json
import secrets
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from protocol import wire_pb2 as wire
from protocol.errors import QueryError
from protocol.rpc.codec import REQUEST, decode_contexts, encode_context, parse
from protocol.synapse import MAX_ROWS, MAX_SPAN_BYTES, Context, context_size, require_within

MICROBITS = 1_000_000  # in a bit; a signature covers integers, which every language writes alike
ID_BYTES = 32
SERIES_BYTES = 16
MAX_COMPARISONS = 10_000


class Ticket(NamedTuple):
    comparison: bytes  # the hash of its terms
    number: int  # of the challenge, from 1


class Opening(NamedTuple):
    vocabulary_digest: bytes  # that the caller expects
    most_bytes: int  # that the stream will take from a quota
    ticket: Ticket | None  # in a comparison


class ClaimedRow(NamedTuple):
    label: str
    context: Context
    span: str
    microbits: int
    ends_turn: bool = False

    def line(self) -> str:
        hashes = sha256(context_data(self.context)), sha256(span := self.span.encode())
        return row_line(
            self.label, *hashes, context_size(self.context), len(span), self.microbits, self.ends_turn
        )


def context_data(context: Context) -> bytes:
    """What is hashed. A conversation's begins with a byte that no text has."""
    return context.encode() if isinstance(context, str) else b"\xff" + json.dumps(context).encode()


def row_line(
    label: str, context: str, span: str, context_bytes: int, span_bytes: int, microbits: int, ends_turn: bool
) -> str:
    """A row as a receipt names it, by the hashes of its text."""
    sizes = f"{context_bytes} {span_bytes} {microbits}"
    return f"{sha256(label.encode())} {context} {span} {sizes}{' end' * ends_turn}"


@dataclass(frozen=True)
class Statement:
    """What a server signs."""

    referee: str
    server: str
    model: str
    session: bytes
    series: bytes
    ticket: Ticket
    lines: Sequence[str]  # of a challenge's rows, or of a quiz

    def text(self) -> bytes:
        lines = [
            *("logitnet/1", "receipt", self.referee, self.server, sha256(self.model.encode())),
            *(self.session.hex(), self.series.hex(), self.ticket.comparison.hex(), str(self.ticket.number)),
            *self.lines,
        ]
        return "\n".join(lines).encode()


class SeriesBook:
    """A server's place in each comparison, so that no challenge is run twice and the better run kept."""

    def __init__(self) -> None:
        self._places: OrderedDict[tuple[str, bytes], tuple[bytes, int]] = OrderedDict()

    def spend(self, referee: str, ticket: Ticket) -> bytes:
        """Use up the ticket's number, and give the series: a forgotten comparison begins another."""
        key = referee, ticket.comparison
        series, last = self._places.get(key, (secrets.token_bytes(SERIES_BYTES), 0))
        if ticket.number != last + 1:
            raise QueryError(
                REQUEST, f"the next challenge of this comparison is {last + 1}, not {ticket.number}"
            )
        self._places[key] = series, ticket.number
        self._places.move_to_end(key)
        if len(self._places) > MAX_COMPARISONS:
            self._places.popitem(last=False)
        return series


def to_microbits(bits: Iterable[float]) -> list[int]:
    return [round(MICROBITS * each) for each in bits]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encode_opening(opening: Opening) -> bytes:
    digest, most, ticket = opening
    fields = ticket._asdict() if ticket else {}
    return wire.Opening(vocabulary_digest=digest, most_bytes=most, **fields).SerializeToString()


def decode_opening(data: bytes) -> Opening:
    message = parse(wire.Opening, data, REQUEST)
    require_within("bytes in a comparison's id", len(message.comparison) or ID_BYTES, ID_BYTES, ID_BYTES)
    ticket = Ticket(message.comparison, message.number) if message.comparison else None
    return Opening(message.vocabulary_digest, message.most_bytes, ticket)


def encode_claim(claim: Sequence[ClaimedRow]) -> wire.Claim:
    fields: Iterable[dict[str, Any]] = (
        row._asdict() | {"context": encode_context(row.context)} for row in claim
    )
    return wire.Claim(rows=[wire.Claim.Row(**row) for row in fields])


def decode_claim(message: wire.Claim) -> list[ClaimedRow]:
    require_within("rows", len(message.rows), 1, MAX_ROWS)
    claim = []
    for row, context in zip(
        message.rows, decode_contexts([row.context for row in message.rows]), strict=True
    ):
        require_within("bytes in a span", len(row.span.encode()), 1, MAX_SPAN_BYTES)
        claim.append(ClaimedRow(row.label, context, row.span, row.microbits, row.ends_turn))
    return claim
