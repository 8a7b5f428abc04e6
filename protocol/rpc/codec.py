"""Bytes on the wire to checked values, and back. Every decoder refuses with a QueryError."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as WireMessage
from numpy.typing import NDArray

from protocol import wire_pb2 as wire
from protocol.errors import FailureKind, QueryError
from protocol.synapse import (
    MAX_CONTEXT_BYTES,
    MAX_END_TOKENS,
    MAX_JOINED_BYTES,
    MAX_MESSAGES,
    MAX_PHRASE_TOKENS,
    MAX_ROWS,
    MAX_STREAM_MESSAGES,
    MAX_TOKEN_BYTES,
    MAX_VOCAB_SIZE,
    MAX_VOCABULARY_BYTES,
    ROLES,
    STANDARD_VOCAB_SIZE,
    Capacity,
    Context,
    LMReply,
    Message,
    NextReply,
    Query,
    Reply,
    Vocabulary,
    context_size,
    require_within,
)

ROUNDING = 1e-3  # how far over 1 a row's probabilities may add up
REQUEST, REPLY = FailureKind.BAD_REQUEST, FailureKind.BAD_REPLY

M = TypeVar("M", bound=WireMessage)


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
        joined=vocabulary.joined,
        end_tokens=vocabulary.end_tokens,
        has_template=vocabulary.has_template,
    ).SerializeToString()


def decode_vocabulary(data: bytes) -> Vocabulary:
    require_within("bytes in the vocabulary", len(data), 0, MAX_VOCABULARY_BYTES, REPLY)
    message = parse(wire.Vocabulary, data, REPLY)
    require_within("number of tokens", count := len(message.lengths) // 4, 1, MAX_VOCAB_SIZE, REPLY)
    sizes = unpack(message.lengths, "<u4", (count,), "token lengths", REPLY)
    require_within("bytes in a token", int(sizes.max()), 0, MAX_TOKEN_BYTES, REPLY)
    edges, joined = [0, *sizes.cumsum(dtype=np.int64).tolist()], message.tokens
    if edges[-1] != len(joined):
        raise QueryError(REPLY, f"token lengths add up to {edges[-1]:,}, but {len(joined):,} bytes came")
    tokens = tuple(joined[start:end] for start, end in itertools.pairwise(edges))
    require_within("joined bytes", len(message.joined.encode()), 0, MAX_JOINED_BYTES, REPLY)
    require_within("number of end tokens", len(message.end_tokens), 0, MAX_END_TOKENS, REPLY)
    for at, token in enumerate(ends := tuple(message.end_tokens), 1):
        require_within("end token", token, 0, count - 1, REPLY)
        if tokens[token].strip() or bool(tokens[token]) == (at == len(ends)):
            raise QueryError(
                REPLY, "a turn must end with a token that has no bytes, after white space at most"
            )
    undeclared = message.undeclared_cut and not message.tokenizer_json
    return Vocabulary(tokens, message.tokenizer_json, undeclared, message.joined, ends, message.has_template)


def encode_context(context: Context) -> wire.Context:
    if isinstance(context, str):
        return wire.Context(text=context)
    return wire.Context(chat=wire.Chat(messages=[wire.Message(**said._asdict()) for said in context]))


def decode_contexts(rows: Sequence[wire.Context]) -> list[Context]:
    require_within("number of contexts", len(rows), 1, MAX_ROWS)
    require_within("messages", sum(len(row.chat.messages) for row in rows), 0, MAX_STREAM_MESSAGES)
    return list(map(_context, rows))


def _context(row: wire.Context) -> Context:
    require_within("messages in a context", len(row.chat.messages), 0, MAX_MESSAGES)
    chat = tuple(Message(said.role, said.content) for said in row.chat.messages)
    if any(role not in ROLES for role, _ in chat):
        raise QueryError(REQUEST, f"a message's role must be one of {', '.join(ROLES)}")
    context = chat if row.HasField("chat") else row.text
    require_within("bytes in a context", context_size(context), 0, MAX_CONTEXT_BYTES)
    return context


def decode_allowance(data: bytes) -> tuple[int | None, Capacity]:
    message = parse(wire.Allowance, data, REPLY)
    if not (message.cache_tokens and message.window and 0 <= message.token_seconds < math.inf):
        raise QueryError(REPLY, "it states no capacity")
    left = message.bytes_left if message.HasField("bytes_left") else None
    return left, Capacity(message.cache_tokens, message.window, message.token_seconds)
