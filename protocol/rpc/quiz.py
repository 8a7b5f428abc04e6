"""The Answer call: whole questions out, and a distribution over each one's choices back. No key is sent."""

import json
from collections.abc import Sequence
from typing import NamedTuple, cast, get_args

import numpy as np

from protocol import wire_pb2 as wire
from protocol.errors import FailureKind, QueryError
from protocol.rpc.codec import REPLY, REQUEST, pack, parse, unpack
from protocol.rpc.receipts import ID_BYTES, Ticket, sha256
from protocol.synapse import MAX_CHOICES, MAX_CONTEXT_BYTES, MAX_ROWS, Asked, Method, require_within

Shares = list[list[float]]  # for each question, of each choice; float32 holds them exactly


class Quiz(NamedTuple):
    questions: Sequence[Asked]
    commitment: bytes  # to the right answers
    ticket: Ticket


class SignedSheet(NamedTuple):
    method: Method
    shares: Shares
    series: bytes
    signature: bytes


def question_hash(question: Asked) -> str:
    return sha256(json.dumps(question).encode())


def sheet_lines(commitment: bytes, method: str, hashes: Sequence[str], shares: Shares) -> list[str]:
    """What a receipt says of a quiz."""
    replies = (f"{question} {pack(own, '<f8').hex()}" for question, own in zip(hashes, shares, strict=True))
    return [f"quiz {commitment.hex()} {method}", *replies]


def encode_quiz(quiz: Quiz) -> bytes:
    questions = [wire.Quiz.Question(**each._asdict()) for each in quiz.questions]
    return wire.Quiz(
        questions=questions, commitment=quiz.commitment, **quiz.ticket._asdict()
    ).SerializeToString()


def decode_quiz(data: bytes) -> Quiz:
    message, questions = parse(wire.Quiz, data, REQUEST), []
    require_within("questions", len(message.questions), 1, MAX_ROWS)
    for name in ("comparison", "commitment"):
        require_within(f"bytes in its {name}", len(getattr(message, name)), ID_BYTES, ID_BYTES)
    for each in message.questions:
        require_within("choices", len(each.choices), 2, MAX_CHOICES)
        questions.append(Asked(each.text, tuple(each.choices)))
    require_within("bytes in a quiz", sum(each.size for each in questions), 0, MAX_CONTEXT_BYTES)
    return Quiz(questions, message.commitment, Ticket(message.comparison, message.number))


def encode_sheet(sheet: SignedSheet) -> bytes:
    receipt = wire.Receipt(series=sheet.series, signature=sheet.signature)
    shares = pack([share for own in sheet.shares for share in own], "<f4")
    return wire.Sheet(method=sheet.method, shares=shares, receipt=receipt).SerializeToString()


def decode_sheet(data: bytes, questions: Sequence[Asked]) -> SignedSheet:
    """Its receipt is not checked."""
    message, counts = parse(wire.Sheet, data, REPLY), [len(each.choices) for each in questions]
    if message.method not in get_args(Method):
        raise QueryError(REPLY, "it names no known way of answering")
    values = unpack(message.shares, "<f4", (sum(counts),), "the choices' shares", REPLY)
    if not np.isfinite(values).all():
        raise QueryError(FailureKind.NAN, "a reply to a question holds NaN or inf")
    if values.min() < 0 or values.max() > 1:
        raise QueryError(REPLY, "a choice's share is not between 0 and 1")
    shares = [own.tolist() for own in np.split(values, np.cumsum(counts)[:-1])]
    if not all(map(any, shares)):
        raise QueryError(REPLY, "a reply to a question has no mass")
    return SignedSheet(
        cast(Method, message.method), shares, message.receipt.series, message.receipt.signature
    )
