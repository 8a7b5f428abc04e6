"""The tokenizer of a GGUF file."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import llama_cpp
import tokenizers
from loguru import logger

from neurons.model.failures import first_line
from neurons.model.gguf.chat import ChatTemplate
from neurons.model.gguf.llama import SAFE_CHARS, LlamaModel
from neurons.model.gguf.tokenizer_json import PROBES, closest_tokenizer
from neurons.model.tokenizer import Tokenizer
from protocol.errors import InputError
from protocol.synapse import MAX_TOKEN_BYTES, MAX_VOCAB_SIZE
from protocol.vocab.segment import SPACE_MARK
from protocol.vocab.spelling import find_spelling


class GgufTokenizer(Tokenizer):
    def __init__(self, name: str, path: Path, model: LlamaModel) -> None:
        if model.size > MAX_VOCAB_SIZE:
            raise InputError(f"{name} has {model.size:,} tokens; the limit is {MAX_VOCAB_SIZE:,}.")
        self._model, vocab = model, model.vocab
        self.tokens = tuple(model.piece(token, MAX_TOKEN_BYTES) for token in range(model.size))
        self.declared_bos = self._known(llama_cpp.llama_vocab_bos(vocab))
        self.eos = self._known(llama_cpp.llama_vocab_eos(vocab))
        adds_bos = llama_cpp.llama_vocab_get_add_bos(vocab)
        self.bos = [self.declared_bos] if adds_bos and self.declared_bos is not None else []
        self.spelling = find_spelling(lambda text: list(map(self._text_of, self._native(text))))
        self.kind = self.spelling.name
        self._converted = self._convert(name, path)
        ids = range(model.size)
        self.ends = frozenset(token for token in ids if llama_cpp.llama_vocab_is_eog(vocab, token))
        self.special_names = {token: self._text_of(token) for token in ids if not self.tokens[token]}
        template = llama_cpp.llama_model_chat_template(model.pointer, None) or b""
        marks = ("" if mark is None else self._text_of(mark) for mark in (self.declared_bos, self.eos))
        self._template = ChatTemplate(template.decode(errors="replace"), *marks)
        self.has_chat_template = self._template.is_known

    def describe(self) -> bytes:
        return self._converted.to_str().encode() if self._converted else b""

    def encode(self, text: str) -> list[int]:
        """By the declared tokenizer, so that a context is cut as its span will be."""
        return list(self._converted.encode(text).ids) if self._converted else self._native(text)

    def encode_special(self, text: str) -> list[int]:
        """By llama.cpp itself, but for a text that is too long for it."""
        bos = self.bos if text.startswith(self._template.bos) else []
        text = text.removeprefix(self._template.bos * len(bos))
        if len(text) <= SAFE_CHARS or not self._converted:
            return [*bos, *self._native(text, special=True)]
        self._converted.encode_special_tokens = False
        try:
            return [*bos, *self.encode(text)]
        finally:
            self._converted.encode_special_tokens = True

    def render_chat(self, messages: Sequence[Mapping[str, str]], *, asks: bool = True) -> str:
        """As llama.cpp does, it adds the model's BOS where the template writes none."""
        if not self.has_chat_template:
            return super().render_chat(messages)
        bos = self._template.bos * len(self.bos)
        return bos + self._template.render(messages, asks).removeprefix(bos)

    def _convert(self, name: str, path: Path) -> tokenizers.Tokenizer | None:
        expected = {text: self._native(text) for text in map(self._spellable, PROBES)}
        try:
            tokenizer, misses = closest_tokenizer(path, dict(self._whole_tokens()), expected)
        except Exception as error:  # noqa: BLE001 - tokenizers raises nothing narrower
            cause = first_line(error)
        else:
            cause = f"it differs from llama.cpp on {misses} of {len(expected)} probe texts"
            if misses <= len(expected) // 2:
                if misses:
                    logger.warning(f"The tokenizer.json made for {name} may cost a few bits: {cause}.")
                return tokenizer
        logger.warning(f"{name} declares no tokenizer.json ({cause}), so its spans are cut by longest match.")
        return None

    def _whole_tokens(self) -> Iterator[tuple[int, tokenizers.AddedToken]]:
        """As llama.cpp has them, which overrules the file on some."""
        control = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        for token in range(len(self.tokens)):
            flags = llama_cpp.llama_vocab_get_attr(self._model.vocab, token)
            if flags & (control | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED):
                added = tokenizers.AddedToken(
                    self._text_of(token),
                    special=bool(flags & control),
                    lstrip=bool(flags & llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP),
                    rstrip=bool(flags & llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP),
                    normalized=False,
                )
                yield token, added

    def _native(self, text: str, *, special: bool = False) -> list[int]:
        return self._model.tokenize(self._spellable(text), special=special)

    def _spellable(self, text: str) -> str:
        """llama.cpp's SentencePiece aborts on a character for which it has no token, and no byte tokens."""
        if llama_cpp.llama_vocab_type(self._model.vocab) != llama_cpp.LLAMA_VOCAB_TYPE_SPM:
            return text
        known = self._pieces

        def is_known(char: str) -> bool:
            piece = SPACE_MARK if char == " " else char
            return piece in known or all(f"<0x{byte:02X}>" in known for byte in piece.encode())

        return "".join(filter(is_known, text))

    @cached_property
    def _pieces(self) -> set[str]:
        return set(map(self._text_of, range(len(self.tokens))))

    def _text_of(self, token: int) -> str:
        return str(llama_cpp.llama_vocab_get_text(self._model.vocab, token), errors="replace")

    def _known(self, token: int) -> int | None:
        return token if 0 <= token < len(self.tokens) else None
