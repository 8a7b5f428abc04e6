"""Filling a request from passages: with rows to score, and rows of standard tokens."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice, pairwise

import numpy as np
from numpy.typing import NDArray

from neurons.config.validator import StepSettings
from neurons.corpus.document import Turn
from neurons.sampling.cuts import NEAR_BYTES, TextRange, text_of
from neurons.sampling.passages import Passage, unsent_part
from neurons.sampling.row import Row, longest_span, response_row, responses
from neurons.sampling.sent import MIN_PIECE_BYTES, SentText, stand_in
from protocol.errors import InputError
from protocol.synapse import MAX_CONTEXT_BYTES, Message
from protocol.vocab.standard import standard_vocabulary
from utils.shuffle import SeededRandom

JOINT = b"\n\n"  # not EOS, which a server with another tokenizer could not predict as a phrase
TOKEN_BYTES = 5  # a little over English's, so that most token rows fit one passage
AMPLE_TOKEN_BYTES = 8
TELLING_CHARS = 16  # a shorter answer gives nothing away, but after the same message


@dataclass(frozen=True)
class RowRequest:
    """What one step needs. Either count may be 0."""

    token_rows: int
    row_tokens: int
    span_rows: int
    context_bytes: int
    span_bytes: int
    peers: int = 1  # among whom the span rows are dealt
    or_fewer: bool = False  # whether all that is left will do
    prompt_bytes: int = MAX_CONTEXT_BYTES  # the most of a prompt, or of a conversation's earlier turns

    @classmethod
    def for_step(cls, settings: StepSettings, peers: int) -> "RowRequest":
        return cls(
            token_rows=settings.dataset.batch_size * any(settings.topk),
            row_tokens=settings.dataset.block_size + settings.held_tokens,
            span_rows=peers * settings.stream_rows * settings.asks("stream"),
            context_bytes=settings.stream.context_bytes,
            span_bytes=settings.stream.span_bytes,
            peers=max(1, peers),
            prompt_bytes=settings.stream.prompt_bytes,
        )

    @property
    def size(self) -> int:
        """About how many bytes of text it takes."""
        return self.span_rows * self.passage_bytes + self.token_rows * max(
            self.passage_bytes, self.row_tokens * TOKEN_BYTES
        )

    @property
    def passage_bytes(self) -> int:
        return (
            self.context_bytes + self.span_bytes if self.span_rows else max(1, TOKEN_BYTES * self.row_tokens)
        )


@dataclass(frozen=True)
class TextSample:
    tokens: NDArray[np.int64]  # [token_rows, row_tokens] of standard tokens
    rows: list[Row]


def fill(
    request: RowRequest, passages: Iterator[Passage], sent: SentText, random: SeededRandom
) -> TextSample | None:
    """None if the passages run out."""
    tokens = np.zeros((request.token_rows, request.row_tokens), np.int64)
    for at in range(request.token_rows):
        if (ids := _token_row(request.row_tokens, passages, sent)) is None:
            return None
        tokens[at] = ids
    cut = (_span_row(request, passage, sent, random.uniform(at)) for at, passage in enumerate(passages))
    rows, fresh = list[Row](), filter(None, cut)
    while more := list(islice(fresh, request.span_rows - len(rows))):
        rows = _unexposed(rows + more)
    return TextSample(tokens, rows) if len(rows) == request.span_rows or request.or_fewer else None


def fill_by_repeating(
    request: RowRequest, passages: Iterator[Passage], sent: SentText, random: SeededRandom
) -> TextSample:
    """For a corpus that is smaller than one request."""
    texts, rows = [], []
    for at, passage in enumerate(passages):
        texts.append(passage.read().lstrip() + JOINT)
        if request.span_rows and (row := _span_row(request, passage, sent, random.uniform(at))):
            rows.append(row)
        sent.mark(passage.document, passage.start, passage.end)
    if not texts or (request.span_rows and not rows):
        raise InputError("no document is long enough to cut into a context and a span. Give longer text.")
    ids = standard_vocabulary().encode(b"".join(texts).decode()) if request.token_rows else []
    tokens = np.resize(np.array(ids, np.int64), (request.token_rows, request.row_tokens))
    return TextSample(tokens, list(islice(cycle(rows), request.span_rows)))


def _span_row(request: RowRequest, passage: Passage, sent: SentText, chance: float) -> Row | None:
    if passage.exchange:
        return _response_row(request, passage, sent, chance)
    data, context, span = passage.read(), request.context_bytes, request.span_bytes
    if len(data) < context + 0.75 * span:
        # A fixed proportion would tell the server, by the context's length, where the span ends.
        context = round(len(data) * context / (context + span * (0.75 + chance / 2)))
    text, context = text_of(data), min(context, MAX_CONTEXT_BYTES - NEAR_BYTES)
    if not (middle := text.inner_cut(context)):
        return None
    end = text.cut(middle + longest_span(span))
    end = end if end > middle else len(data)
    source = replace(passage, end=passage.start + end)
    sent.mark(source.document, source.start, source.end)
    return Row(data[:middle].decode(), data[middle:end].decode(), source=source)


def _response_row(request: RowRequest, passage: Passage, sent: SentText, chance: float) -> Row | None:
    """One response at random stands for all: a later turn's context would give an earlier answer away."""
    assert passage.exchange
    if not (starts := responses(passage.exchange)):
        return None
    start = starts[int(chance * len(starts))]
    row = response_row(passage.exchange, start, request.prompt_bytes, longest_span(request.span_bytes))
    first = len(passage.exchange.text[:start].encode())
    source = replace(passage, start=first, end=min(passage.end, first + len(row.span.encode())))
    row = replace(row, weight=len(starts), source=source)
    if not is_fresh(row, sent):
        return None
    spend(row, sent)
    return row


def is_fresh(row: Row, sent: SentText) -> bool:
    """An answer may hold a stock sentence, and is fresh if most of it is: as a message, and as prose."""
    source = row.source
    assert source
    whole = source.document, source.start, source.end
    if not source.exchange:
        return sent.unsent(*whole) == [(source.start, source.end)]
    text, first, last = [part for start, part in _parts(source) if start <= source.start][-1]
    last = min(last, first + source.end - source.start)
    return all(
        2 * sum(stop - begin for begin, stop in free) >= size
        for free, size in [
            (sent.unsent(text, first, last), last - first),
            (sent.unsent(*whole, neighbours=False), source.end - source.start),
        ]
    )


def spend(row: Row, sent: SentText) -> None:
    """An answer spends its whole conversation."""
    assert row.source
    for _, part in _parts(row.source):
        sent.mark(*part)


def _parts(passage: Passage) -> Iterator[tuple[int, tuple[TextRange, int, int]]]:
    """Each message is a text of its own, so that it is known whatever follows, and vouches for no other.

    One that is too short to be known by takes in what precedes it. A short answer, such as a label, takes in
    the whole message before it, since that may end in a stock instruction. Each comes with its start.
    """
    if not (exchange := passage.exchange):
        yield passage.start, (passage.document, passage.start, passage.end)
        return
    text, document, middle = exchange.text, passage.document, exchange.prompt_chars
    turns = exchange.turns or (Turn("user", 0, middle), Turn("assistant", middle, len(text)))
    chars = [edge for _, *ends in turns for edge in ends]
    edges = list(accumulate(len(text[first:last].encode()) for first, last in pairwise([0, *chars])))
    for turn, before, start, end in zip(turns, [0, *edges[::2]], edges[::2], edges[1::2], strict=False):
        left = max(0, min(start, end - MIN_PIECE_BYTES))
        if turn.role == "assistant" and left < start:
            yield start, stand_in(document.read(min(left, before), end))
        else:
            yield (
                start,
                (TextRange(document.source, document.offset + left, end - left), start - left, end - left),
            )


def _unexposed(rows: list[Row]) -> list[Row]:
    """Less any whose answer stands in a conversation that another would send."""
    chats = [row.context for row in rows if isinstance(row.context, tuple)]
    pairs = [pair for chat in chats for pair in zip([None, *chat], chat, strict=False)]
    shown = sorted(
        _telling(before, said.content.strip()) for before, said in pairs if said.role == "assistant"
    )

    def is_shown(context: tuple[Message, ...], span: str) -> bool:
        text = _telling(context[-1] if context else None, span)
        return (at := bisect_left(shown, text)) < len(shown) and shown[at].startswith(text)

    return [row for row in rows if isinstance(row.context, str) or not is_shown(row.context, row.span)]


def _telling(before: Message | None, answer: str) -> str:
    return answer if len(answer) >= TELLING_CHARS or not before else f"{before.content}\0{answer}"


def _token_row(length: int, passages: Iterator[Passage], sent: SentText) -> list[int] | None:
    """Grown leftwards from a passage's end, so that any joint lies far from the held-out tokens."""
    standard, right = standard_vocabulary(), b""
    for passage in filter(
        None, (unsent_part(p, sent, MIN_PIECE_BYTES) if p.exchange else p for p in passages)
    ):
        document, end = passage.document, passage.end
        reach = min(passage.start, max(0, end - AMPLE_TOKEN_BYTES * length - NEAR_BYTES))
        start = min(passage.start, document.within(sent.unsent(document, reach, end)[-1][0], end)[0])
        data = document.read(start, end) + right
        ids = standard.encode(data.decode())[-length:]
        if (used := len(standard.decode(ids)) - len(right)) > 0:
            sent.mark(document, end - used, end)
        if len(ids) == length:
            return ids
        right = JOINT + data.lstrip()
    return None
