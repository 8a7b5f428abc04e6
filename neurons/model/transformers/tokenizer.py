"""One face for every Hugging Face tokenizer, with a Rust or a Python back end."""

from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from neurons.model.tokenizer import Tokenizer
from protocol.errors import InputError
from protocol.synapse import MAX_TOKEN_BYTES, MAX_VOCAB_SIZE
from protocol.vocab.hints import reset_training_options
from protocol.vocab.spelling import SENTENCEPIECE, find_spelling

_PROBE = "a A 1 地"  # any tokenizer keeps some of it


class HubTokenizer(Tokenizer):
    def __init__(self, hf: Any) -> None:
        self.hf = hf
        if hf.is_fast:
            reset_training_options(hf.backend_tokenizer)
        elif hasattr(hf, "sp_model"):
            hf.sp_model._enable_sampling = False
        self.spelling = find_spelling(hf.tokenize)
        self.kind = self.spelling.name + ("" if hf.is_fast else ", Python back end")
        self.eos, self.declared_bos = hf.eos_token_id, hf.bos_token_id
        added = hf.added_tokens_decoder
        self._special = {*hf.all_special_ids, *(token for token in added if added[token].special)}
        self.special_names = {token: hf.convert_ids_to_tokens(token) for token in self._special}
        self.has_chat_template = bool(hf.chat_template)
        self.tokens = self._token_bytes()
        self._reserved = self._special - {hf.unk_token_id}
        self.bos = self._prefix()

    def _prefix(self) -> list[int]:
        """The tokens that it puts before a text."""
        marked, bare = self.hf.encode(_PROBE), self.encode(_PROBE)
        places = (at for at in range(len(marked)) if marked[at : at + len(bare)] == bare)
        return list(marked[: next(places, 0)])

    def _token_bytes(self) -> tuple[bytes, ...]:
        pieces = self.hf.get_vocab()
        tokens = [b""] * (max(pieces.values()) + 1)
        if len(tokens) > MAX_VOCAB_SIZE:
            raise InputError(f"the tokenizer has {len(tokens):,} tokens; the limit is {MAX_VOCAB_SIZE:,}.")
        spell = self.spelling.spell
        for piece, token in pieces.items():
            tokens[token] = spell(piece)
        if self.spelling is not SENTENCEPIECE:
            for token, added in self.hf.added_tokens_decoder.items():
                tokens[token] = added.content.encode()
        for token in self._special:
            tokens[token] = b""
        return tuple(data if len(data) <= MAX_TOKEN_BYTES else b"" for data in tokens)

    def describe(self) -> bytes:
        runs = self.hf.is_fast and not self.spelling.ends_words
        return self.hf.backend_tokenizer.to_str().encode() if runs else b""

    def encode(self, text: str) -> list[int]:
        # A Python back end that is told to split special tokens splits the ordinary added ones too.
        split = self.hf.is_fast or any(name in text for name in self.special_names.values())
        ids: list[int] = self.hf.encode(
            text, add_special_tokens=False, split_special_tokens=split, verbose=False
        )
        if self._reserved.isdisjoint(ids):
            return ids
        # A Unigram model holds "</s>" as a piece like any other, and finds it whatever it is told.
        spelled: list[int] = []
        for token in ids:
            literal = token in self._reserved
            spelled += (
                self._longest_match(self.hf.convert_ids_to_tokens(token).encode()) if literal else [token]
            )
        return spelled

    def encode_special(self, text: str) -> list[int]:
        return list(self.hf.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False))

    def render_chat(self, messages: Sequence[Mapping[str, str]], *, asks: bool = True) -> str:
        try:
            return str(
                self.hf.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=asks)
            )
        except (jinja2.TemplateError, ValueError) as error:
            raise InputError(f"the chat template refuses these messages: {error}") from None
