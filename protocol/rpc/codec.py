"""Bytes on the wire to checked values, and back. Every decoder refuses with a QueryError."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from protocol import wire_pb2 as wire
from protocol.errors import FailureKind, QueryError
from protocol.synapse import (
    MAX_CONTEXT_BYTES,
    MAX_PHRASE_TOKENS,
    MAX_ROWS,
    MAX_TOKEN_BYTES,
    MAX_VOCAB_SIZE,
    MAX_VOCABULARY_BYTES,
    STANDARD_VOCAB_SIZE,
    LMReply,
    NextReply,
    Query,
    Reply,
    Vocabulary,
    require_within,
)

ROUNDING = 1e-3  # how far over 1 a row's probabilities may add up
REQUEST, REPLY = FailureKind.BAD_REQUEST, FailureKind.BAD_REPLY

M = TypeVar("M", bound=Message)


def parse(message: type[M], data: bytes, blame: FailureKind) -> M:
    try:
        return message.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise QueryError(blame, f"not a valid {message.__name__} message") from None


def pack(values: Any, dtype: str) -> bytes:
    return np.asarray(values, dtype).tobytes()


def unpack(data: bytes, dtype: str, shape: tuple[int, ...], name: str, blame: FailureKind) -> NDArray[Any]:
    """A read-only view of `data`, so a false shape never allocates anything."""
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    if len(data) != needed:
        raise QueryError(blame, f"{name}: {len(data):,} bytes, where shape {list(shape)} takes {needed:,}")
    return np.frombuffer(data, dtype).reshape(shape)


def encode_query(query: Query) -> bytes:
    return wire.Query(
        rows=len(query.tokens),
        tokens=pack(query.tokens, "<u2"),
        next_topk=query.next_topk,
        lm_topk=query.lm_topk,
    ).SerializeToString()


def decode_query(data: bytes) -> Query:
    message = parse(wire.Query, data, REQUEST)
    require_within("rows", message.rows, 1, MAX_ROWS)
    shape = (message.rows, len(message.tokens) // (2 * message.rows))
    tokens = unpack(message.tokens, "<u2", shape, "tokens", REQUEST).astype(np.int64)
    query = Query(tokens, message.next_topk, message.lm_topk)
    query.check()
    return query


def encode_reply(reply: Reply) -> bytes:
    message = wire.Reply()
    if reply.next is not None:
        message.next.k = reply.next.probabilities.shape[-1]
        message.next.probabilities = pack(reply.next.probabilities, "<f4")
        message.next.lengths = pack(reply.next.lengths, "u1")
        message.next.tokens = pack(reply.next.tokens, "<u2")
    if reply.lm is not None:
        message.lm.k = reply.lm.probabilities.shape[-1]
        message.lm.probabilities = pack(reply.lm.probabilities, "<f4")
        message.lm.tokens = pack(reply.lm.tokens, "<u2")
    return message.SerializeToString()


def decode_reply(data: bytes, query: Query) -> Reply:
    """The reply's shapes come from the query, never from the peer."""
    message = parse(wire.Reply, data, REPLY)
    return Reply(
        _decode_next(message.next, query) if query.next_topk else None,
        _decode_lm(message.lm, query) if query.lm_topk else None,
    )


def _decode_next(message: wire.TextCausalLMNext, query: Query) -> NextReply:
    require_within("TextCausalLMNext top-k", message.k, 1, query.next_topk, REPLY)
    shape = (len(query.tokens), message.k)
    probabilities = _probabilities(message.probabilities, shape)
    lengths = unpack(message.lengths, "u1", shape, "phrase lengths", REPLY)
    for length in (lengths.min(), lengths.max()):
        require_within("tokens in a phrase", int(length), 1, MAX_PHRASE_TOKENS, REPLY)
    return NextReply(probabilities, lengths, _standard_tokens(message.tokens, (int(lengths.sum()),)))


def _decode_lm(message: wire.TextCausalLM, query: Query) -> LMReply:
    require_within("TextCausalLM top-k", message.k, 1, query.lm_topk, REPLY)
    shape = (*query.tokens.shape, message.k)
    return LMReply(_probabilities(message.probabilities, shape), _standard_tokens(message.tokens, shape))


def _probabilities(data: bytes, shape: tuple[int, ...]) -> NDArray[np.float32]:
    values = unpack(data, "<f4", shape, "probabilities", REPLY)
    if not np.isfinite(values).all():
        raise QueryError(FailureKind.NAN, "the probabilities hold NaN or inf")
    if values.min() < 0:
        raise QueryError(REPLY, f"a negative probability, {values.min():.3g}")
    if (total := values.sum(-1, dtype=np.float64).max()) > 1 + ROUNDING:
        raise QueryError(REPLY, f"probabilities add up to {total:.4g}, over 1")
    return values


def _standard_tokens(data: bytes, shape: tuple[int, ...]) -> NDArray[np.uint16]:
    tokens = unpack(data, "<u2", shape, "tokens", REPLY)
    require_within("token id", int(tokens.max()), 0, STANDARD_VOCAB_SIZE - 1, REPLY)
    return tokens


def decode_log_probabilities(data: bytes, shape: tuple[int, int]) -> NDArray[np.float16]:
    """-inf is a probability of 0; NaN and +inf are refused."""
    values = unpack(data, "<f2", shape, "log-probabilities", REPLY)
    if np.isnan(values).any() or np.isposinf(values).any():
        raise QueryError(FailureKind.NAN, "the log-probabilities hold NaN or inf")
    return values


def encode_vocabulary(vocabulary: Vocabulary) -> bytes:
    return wire.Vocabulary(
        lengths=pack([len(token) for token in vocabulary.tokens], "<u4"),
        tokens=b"".join(vocabulary.tokens),
        tokenizer_json=vocabulary.tokenizer_json,
        undeclared_cut=vocabulary.undeclared_cut,
    ).SerializeToString()


def decode_vocabulary(data: bytes) -> Vocabulary:
    require_within("bytes in the vocabulary", len(data), 0, MAX_VOCABULARY_BYTES, REPLY)
    message = parse(wire.Vocabulary, data, REPLY)
    tokens = _split(message.lengths, message.tokens, "token", MAX_VOCAB_SIZE, MAX_TOKEN_BYTES, REPLY)
    return Vocabulary(
        tuple(tokens), message.tokenizer_json, message.undeclared_cut and not message.tokenizer_json
    )


def encode_contexts(contexts: Sequence[str]) -> wire.Contexts:
    encoded = [context.encode() for context in contexts]
    return wire.Contexts(lengths=pack([len(text) for text in encoded], "<u4"), text=b"".join(encoded))


def decode_contexts(message: wire.Contexts) -> list[str]:
    contexts = _split(message.lengths, message.text, "context", MAX_ROWS, MAX_CONTEXT_BYTES, REQUEST)
    try:
        return [context.decode() for context in contexts]
    except UnicodeDecodeError:
        raise QueryError(REQUEST, "a context is not UTF-8") from None


def _split(
    lengths: bytes, joined: bytes, name: str, most: int, longest: int, blame: FailureKind
) -> list[bytes]:
    require_within(f"number of {name}s", len(lengths) // 4, 1, most, blame)
    sizes = unpack(lengths, "<u4", (len(lengths) // 4,), f"{name} lengths", blame)
    require_within(f"bytes in a {name}", int(sizes.max()), 0, longest, blame)
    edges = [0, *sizes.cumsum(dtype=np.int64).tolist()]
    if edges[-1] != len(joined):
        raise QueryError(blame, f"{name} lengths add up to {edges[-1]:,}, but {len(joined):,} bytes came")
    return [joined[start:end] for start, end in itertools.pairwise(edges)]
