"""How a model reads a conversation: through its own template, or else as `User:` and `Assistant:` lines.

A conversation is rendered with a marker for its answer. What precedes the marker is the context, and what
follows it ends the turn.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Protocol

from protocol.synapse import MAX_END_TOKENS, MAX_JOINED_BYTES, MAX_MESSAGES, Message, context_size

MARKER = "Answer7q3z"
FIRST_WORDS = ("The", "the", "I", "a")  # of which some token is likely to take in a space before it
BREAK = "\U0010fffd"  # of private use; it keeps a special token's name in a message from being found


class Speaker(Protocol):
    """What is needed of a tokenizer."""

    tokens: tuple[bytes, ...]
    bos: list[int]
    eos: int | None
    special_names: Mapping[int, str]
    has_chat_template: bool

    def encode(self, text: str) -> list[int]: ...
    def encode_special(self, text: str) -> list[int]: ...
    def render_chat(self, messages: Sequence[Mapping[str, str]], *, asks: bool) -> str: ...


class ChatFormat:
    def __init__(self, tokenizer: Speaker) -> None:
        self._tokenizer = tokenizer
        self._ids = {name: token for token, name in tokenizer.special_names.items() if name}
        names = sorted(self._ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._sample = self._rendered([Message("user", "Hello")])
        self.has_template = self._sample is not None

    @cached_property
    def joined(self) -> str:
        """What the first token of an answer holds before the answer."""
        held = (
            self._split(self._encode([Message("user", "Hello")], word), len(word))[1] for word in FIRST_WORDS
        )
        before = max(
            (
                data.decode(errors="ignore")[: -len(word)]
                for data, word in zip(held, FIRST_WORDS, strict=True)
            ),
            key=len,
        )
        return before if len(before.encode()) <= MAX_JOINED_BYTES else ""

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """Those after an answer, up to the first special one. Where the template has none, the EOS."""
        tokenizer = self._tokenizer
        before, after = self._sample or ("", "")
        answered = tokenizer.encode_special(f"{before}Yes")
        following = tokenizer.encode_special(f"{before}Yes{after}")[len(answered) :][:MAX_END_TOKENS]
        for count, token in enumerate(following, 1):
            if not tokenizer.tokens[token]:
                return tuple(following[:count])
            if not tokenizer.tokens[token].isspace():
                break
        return () if tokenizer.eos is None or tokenizer.tokens[tokenizer.eos] else (tokenizer.eos,)

    def context(self, messages: tuple[Message, ...], window: int) -> list[int]:
        """The tokens before the answer. Past the window, the oldest turns go, and leave it some room."""
        ids, limit = self._before_answer(messages), window
        while len(ids) > limit:
            limit = window * 3 // 4
            shorter = without_oldest(messages, context_size(messages) * limit // len(ids))
            if shorter == messages:
                break
            messages, ids = shorter, self._before_answer(shorter)
        return ids

    def _before_answer(self, messages: Sequence[Message]) -> list[int]:
        """With a word after them, since how a tokenizer cuts white space depends on what follows."""
        word = FIRST_WORDS[0]
        return self._split(self._encode(messages, word), len((self.joined + word).encode()))[0]

    def _split(self, ids: list[int], size: int) -> tuple[list[int], bytes]:
        """The tokens that are left once the last `size` bytes are taken off, and the bytes of those taken."""
        taken = b""
        while ids and len(taken) < size and (data := self._tokenizer.tokens[ids[-1]]):
            ids, taken = ids[:-1], data + taken
        return ids, taken

    def _encode(self, messages: Sequence[Message], answer: str) -> list[int]:
        """A message's content never becomes a special token."""
        tokenizer = self._tokenizer
        broken = [
            Message(role, self._special.sub(lambda name: BREAK.join([name[0][0], name[0][1:]]), content))
            for role, content in messages
        ]
        if not (rendered := self._rendered(broken) if self.has_template else None):
            lines = "".join(f"{role.capitalize()}: {content}\n" for role, content in messages)
            return [*tokenizer.bos, *tokenizer.encode(f"{lines}Assistant: {answer}")]
        text = rendered[0] + answer
        if BREAK not in text:
            return tokenizer.encode_special(text)
        parts = enumerate(self._special.split(text))
        return [
            token
            for at, part in parts
            for token in ([self._ids[part]] if at % 2 else tokenizer.encode(part.replace(BREAK, "")))
        ]

    def _rendered(self, messages: Sequence[Message]) -> tuple[str, str] | None:
        """The template's text before and after an answer; None if it has none, or takes no form of these."""
        for form in (
            _forms([*messages, Message("assistant", MARKER)]) if self._tokenizer.has_chat_template else ()
        ):
            with contextlib.suppress(Exception):  # a template is a program, and may raise anything
                text = self._tokenizer.render_chat([message._asdict() for message in form], asks=False)
                before, found, after = text.rpartition(MARKER)
                if found:
                    return before, after
        return None


def without_oldest(messages: tuple[Message, ...], most: int) -> tuple[Message, ...]:
    """Less its oldest turns, until it has at most these bytes. The system's message and the last one stay."""
    kept = first = int(messages[0].role == "system") if messages else 0
    size = context_size(messages)
    while first < len(messages) - 1:
        fits = size <= most and kept + len(messages) - first <= MAX_MESSAGES
        if fits and (first == kept or messages[first].role == "user"):
            break
        first, size = first + 1, size - len(messages[first].content.encode())
    return (*messages[:kept], *messages[first:])


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """As they are; and then for a template that wants a user and an assistant in strict turns."""
    yield messages
    roles = groupby(messages, key=lambda message: "assistant" if message.role == "assistant" else "user")
    turns = [Message(role, "\n\n".join(message.content for message in same)) for role, same in roles]
    yield turns if turns[0].role == "user" else [Message("user", ""), *turns]
