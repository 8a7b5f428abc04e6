"""What a back end's tokenizer offers: every token's bytes, and text as tokens."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType

import tokenizers

from neurons.model.chat import ChatFormat
from protocol.errors import InputError
from protocol.synapse import MAX_VOCABULARY_BYTES, Context, Vocabulary
from protocol.vocab.hints import find_hints, open_tokenizer
from protocol.vocab.segment import LACKING, SPACE_MARK, Segment, Segmenter, as_charged, text_to_cut
from protocol.vocab.spelling import Spelling

# Bytes that are no whole character, as surrogateescape shows them, with the space that would lead them.
_STRAY_BYTES = re.compile("( ?[\udc80-\udcff]+)")


class Tokenizer(ABC):
    tokens: tuple[bytes, ...]  # a special token has no bytes
    bos: list[int]  # what every row begins with
    declared_bos: int | None = None  # the BOS that it names, whether or not it adds one
    eos: int | None
    spelling: Spelling
    kind: str  # in a few words
    ends: frozenset[int] = frozenset()  # tokens that end a generated text, beside `eos`
    special_names: Mapping[int, str] = MappingProxyType({})  # how each special token is written
    has_chat_template = False
    has_own_cut = True  # false where `encode` is itself the longest match

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """What a server declares. Without a tokenizer.json, callers cut a span by longest match."""
        described = self.describe()
        if len(described) + sum(len(data) + 4 for data in self.tokens) > MAX_VOCABULARY_BYTES:
            described = b""
        undeclared = not described and self.has_own_cut and max(map(len, self.tokens)) > 1
        return Vocabulary(
            self.tokens, described, undeclared, self.chat.joined, self.chat.end_tokens, self.chat.has_template
        )

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self)

    @abstractmethod
    def describe(self) -> bytes:
        """A tokenizer.json that cuts text as it does, or nothing."""

    @property
    def start(self) -> int:
        """What stands in a row that would otherwise be empty."""
        return (self.eos or 0) if self.declared_bos is None else self.declared_bos

    def choose_bos(self, wanted: bool | None) -> None:
        """Follow --neuron.bos."""
        if wanted is False:
            self.bos, self.declared_bos = [], None
        elif wanted and not self.bos:
            if self.declared_bos is None:
                raise InputError("--neuron.bos: this model's tokenizer declares no BOS token.")
            self.bos = [self.declared_bos]

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """No special token is added, and the text of one is ordinary text."""

    def encode_special(self, text: str) -> list[int]:
        """As `encode`, but a special token's name is that token. For prompts, never for scored text."""
        return self.encode(text)

    def render_chat(self, messages: Sequence[Mapping[str, str]], *, asks: bool = True) -> str:
        """As a text with any BOS, which `asks` for the assistant's next turn. Raises InputError."""
        raise InputError("the model has no chat template")

    def encode_bytes(self, data: bytes) -> list[int]:
        """As `encode`, for bytes that may hold parts of characters. These never become U+FFFD."""
        ids: list[int] = []
        for stray, part in enumerate(_STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            if part:
                ids += (
                    self._longest_match(part.encode(errors="surrogateescape"))
                    if stray % 2
                    else self.encode(part)
                )
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.tokens[token] for token in ids).decode(errors="replace")

    def spells(self, ids: Iterable[int], text: str) -> bool:
        """Whether `ids` give the text back, but for the space that some families put at one end."""
        spelled = self.decode(ids)
        if SPACE_MARK not in text:
            spelled = spelled.replace(SPACE_MARK, " ")
        return spelled in (text, text + " " if self.spelling.ends_words else " " + text)

    def cut(self, context: Context, span: str, ends_turn: bool = False) -> list[Segment]:
        """The span as a validator cuts it. With no context, it keeps SentencePiece's leading space."""
        context, text = text_to_cut(self.vocabulary, context, span)
        hints = find_hints(self._declared, context, text) if self._declared else []
        data = text.encode()
        begun = self.decode(token for token, _, _ in hints[:3]).startswith((" ", SPACE_MARK))
        if begun and not context and not span.startswith((" ", SPACE_MARK)):
            shifted = [(token, start + bool(at), end + 1) for at, (token, start, end) in enumerate(hints)]
            data, hints = b" " + data, shifted
        return as_charged(self.vocabulary, self._segmenter.cut(data, hints), span, ends_turn)

    @cached_property
    def _declared(self) -> tokenizers.Tokenizer | None:
        source = self.vocabulary.tokenizer_json
        return open_tokenizer(source) if source else None

    def _longest_match(self, data: bytes) -> list[int]:
        """Bytes that the vocabulary lacks are left out."""
        return [piece.token for piece in self._segmenter.cut(data) if piece.token != LACKING]

    @cached_property
    def _segmenter(self) -> Segmenter:
        return Segmenter(Vocabulary(self.tokens))
