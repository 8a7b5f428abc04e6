"""From passages to rows: of text to score, and of standard tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from neurons.config.validator import StepSettings
from neurons.sampling.cuts import NEAR_BYTES, text_of
from neurons.sampling.passages import Passage
from neurons.sampling.sent import SentText
from protocol.errors import InputError
from protocol.synapse import Message
from protocol.vocab.standard import standard_vocabulary
from utils.shuffle import SeededRandom

JOINT = b"\n\n"  # not EOS, which a server with another tokenizer could not predict as a phrase
TOKEN_BYTES = 5  # a little over English's, so that most token rows fit one passage
AMPLE_TOKEN_BYTES = 8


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

    @classmethod
    def for_step(cls, settings: StepSettings, peers: int) -> "RowRequest":
        return cls(
            token_rows=settings.dataset.batch_size * any(settings.topk),
            row_tokens=settings.dataset.block_size + settings.held_tokens,
            span_rows=peers * settings.stream_rows * settings.asks("stream"),
            context_bytes=settings.stream.context_bytes,
            span_bytes=settings.stream.span_bytes,
            peers=max(1, peers),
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
class Row:
    """What a model reads, and then what it is charged for."""

    context: str
    span: str
    messages: tuple[Message, ...] = ()  # the earlier turns, which stand in place of `context`
    ends_turn: bool = False  # whether the span is followed by the end of a turn, which is charged too
    domain: str = ""
    stratum: int = 0
    weight: int = 1  # the rows that it stands for
    source: Passage | None = field(default=None, compare=False, repr=False)

    @property
    def size(self) -> int:
        """The bytes that a server is shown."""
        return len(self.context.encode()) + len(self.span.encode())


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
    rows = list(islice(filter(None, cut), request.span_rows))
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
    data, context, span = passage.read(), request.context_bytes, request.span_bytes
    if len(data) < context + 0.75 * span:
        # A fixed proportion would tell the server, by the context's length, where the span ends.
        context = round(len(data) * context / (context + span * (0.75 + chance / 2)))
    text = text_of(data)
    if not (middle := text.inner_cut(context)):
        return None
    end = text.cut(middle + round(1.25 * span))
    end = end if end > middle else len(data)
    source = replace(passage, end=passage.start + end)
    sent.mark(source.document, source.start, source.end)
    return Row(data[:middle].decode(), data[middle:end].decode(), source=source)


def _token_row(length: int, passages: Iterator[Passage], sent: SentText) -> list[int] | None:
    """Grown leftwards from a passage's end, so that any joint lies far from the held-out tokens."""
    standard, right = standard_vocabulary(), b""
    for passage in passages:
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
