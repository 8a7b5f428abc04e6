"""A row: what a model reads and what it is charged for; and the rows of a conversation or a prompt."""

from dataclasses import dataclass, field
from typing import Literal

from neurons.corpus.document import Document
from neurons.model.chat import without_oldest
from neurons.sampling.cuts import text_of
from neurons.sampling.passages import Passage
from protocol.synapse import MAX_CONTEXT_BYTES, Context, Message, context_size

RowKind = Literal["text", "completion", "answer"]


@dataclass(frozen=True)
class Row:
    context: Context
    span: str
    ends_turn: bool = False  # whether the span is followed by the end of a turn, which is charged too
    kind: RowKind = "text"
    domain: str = ""
    stratum: int = 0
    weight: int = 1  # the rows that it stands for
    source: Passage | None = field(default=None, compare=False, repr=False)

    @property
    def size(self) -> int:
        """The bytes that a server is shown."""
        return context_size(self.context) + len(self.span.encode())

    @property
    def target(self) -> tuple[Context, str, bool]:
        """What its cut into tokens depends on."""
        return self.context, self.span, self.ends_turn


def longest_span(usual: int) -> int:
    return round(1.25 * usual)


def responses(document: Document) -> list[int]:
    """Where each thing to score begins, in characters: an assistant's turns, or all that follows a prompt."""
    text, middle = document.text, document.prompt_chars
    if document.turns:
        return [
            start for role, start, end in document.turns if role == "assistant" and text[start:end].strip()
        ]
    return [middle] if text[middle:].strip() and not document.is_short else []


def response_row(
    document: Document, start: int, context_bytes: int | None = None, span_bytes: int | None = None
) -> Row:
    """The row of one of its `responses`, within these limits. One that is cut short ends no turn."""
    text, most = document.text, min(context_bytes or MAX_CONTEXT_BYTES, MAX_CONTEXT_BYTES)
    if not document.turns:
        start -= (
            text[:start].endswith(" ") and not text[start].isspace()
        )  # a word's token begins with its space
        return Row(
            _last(text[:start], most),
            _first(text[start:], span_bytes),
            kind="completion" if start else "text",
        )
    earlier = [Message(role, text[first:last]) for role, first, last in document.turns if first < start]
    answer = text[start : document.turns[len(earlier)].end].strip()
    span = _first(answer, span_bytes)
    return Row(_newest(tuple(earlier), most), span, span == answer, "answer")


def _newest(messages: tuple[Message, ...], most: int) -> tuple[Message, ...]:
    """Whole turns go. The system's message and the last are cut only at the protocol's limit."""
    messages = without_oldest(messages, most)
    if context_size(messages) <= MAX_CONTEXT_BYTES:
        return messages
    return tuple(Message(role, _last(content, MAX_CONTEXT_BYTES // 2)) for role, content in messages)


def _first(text: str, most: int | None) -> str:
    data = text.encode()
    return data[: text_of(data).cut(most)].decode() if most else text


def _last(text: str, most: int) -> str:
    data = text.encode()
    return data[text_of(data).within(len(data) - most, len(data))[0] :].decode()
