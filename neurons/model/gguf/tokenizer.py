"""The tokenizer of a GGUF file."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import llama_cpp
import tokenizers
from loguru import logger
from transformers import TokenizersBackend

from neurons.model.failures import first_line
from neurons.model.gguf.llama import LlamaModel
from neurons.model.gguf.tokenizer_json import PROBES, closest_tokenizer
from neurons.model.tokenizer import Tokenizer
from neurons.model.transformers.tokenizer import HubTokenizer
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
        self._template = llama_cpp.llama_model_chat_template(model.pointer, None)
        self.has_chat_template = bool(self._template and self._converted)

    def describe(self) -> bytes:
        return self._converted.to_str().encode() if self._converted else b""

    def encode(self, text: str) -> list[int]:
        """By the declared tokenizer, so that a context is cut as its span will be."""
        return list(self._converted.encode(text).ids) if self._converted else self._native(text)

    def encode_special(self, text: str) -> list[int]:
        return self._for_prompts.encode_special(text) if self._converted else self.encode(text)

    def render_chat(self, messages: Sequence[Mapping[str, str]], *, asks: bool = True) -> str:
        if not self.has_chat_template:
            return super().render_chat(messages)
        return self._for_prompts.render_chat(messages, asks=asks)

    @cached_property
    def _for_prompts(self) -> HubTokenizer:
        """The same tokenizer in transformers, which can run the file's chat template."""
        vocab = self._model.vocab
        marks = {"bos_token": self._known(llama_cpp.llama_vocab_bos(vocab)), "eos_token": self.eos}
        named = {key: self._text_of(token) for key, token in marks.items() if token is not None}
        template = (self._template or b"").decode(errors="replace")
        return HubTokenizer(
            TokenizersBackend(tokenizer_object=self._converted, chat_template=template, **named)
        )

    def _convert(self, name: str, path: Path) -> tokenizers.Tokenizer | None:
        expected = {text: self._native(text) for text in map(self._spellable, PROBES)}
        try:
            tokenizer, misses = closest_tokenizer(path, expected)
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

    def _native(self, text: str) -> list[int]:
        return self._model.tokenize(self._spellable(text))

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
