"""The vocabulary that a predictor declares."""

from numbers import Integral
from typing import Any

from neurons.model.failures import explained
from neurons.model.tokenizer import Tokenizer
from protocol.errors import InputError
from protocol.synapse import MAX_TOKEN_BYTES, MAX_VOCAB_SIZE, MAX_VOCABULARY_BYTES
from protocol.vocab.hints import open_tokenizer
from protocol.vocab.spelling import Spelling

_PROBE = "the cat sat on a mat"


class PredictorTokenizer(Tokenizer):
    """Cuts text by the predictor's `tokenizer_json`, or else by longest match."""

    spelling = Spelling("the predictor's own", str.encode)
    kind, has_own_cut = spelling.name, False

    def __init__(self, name: str, predictor: Any) -> None:
        self._name = name
        self.tokens = self._read_tokens(predictor)
        self.declared_bos, self.eos = self._read_id(predictor, "bos"), self._read_id(predictor, "eos")
        self.bos = [] if self.declared_bos is None else [self.declared_bos]
        described = getattr(predictor, "tokenizer_json", None) or b""
        self._described = described.encode() if isinstance(described, str) else described
        if not isinstance(self._described, bytes):
            raise InputError(f"`tokenizer_json` of {name} must be the text of a tokenizer.json.")
        if len(self._described) + sum(len(data) + 4 for data in self.tokens) > MAX_VOCABULARY_BYTES:
            raise InputError(
                f"the vocabulary of {name} is over the limit of {MAX_VOCABULARY_BYTES >> 20} MiB."
            )
        with explained(name, "tokenizer_json"):
            self._own = open_tokenizer(self._described) if self._described else None
        if self._own:
            fits = max(self._own.get_vocab().values(), default=0) < len(self.tokens)
            if not fits or not self.spells(self.encode(_PROBE), _PROBE):
                raise InputError(f"`tokenizer_json` of {name} does not number its tokens as `tokens` does.")

    def describe(self) -> bytes:
        return self._described

    def encode(self, text: str) -> list[int]:
        if self._own:
            return list(self._own.encode(text, add_special_tokens=False).ids)
        return self._longest_match(text.encode())

    def _read_tokens(self, predictor: Any) -> tuple[bytes, ...]:
        tokens = getattr(predictor, "tokens", None)
        if not isinstance(tokens, list | tuple) or not all(isinstance(data, bytes) for data in tokens):
            raise InputError(f"{self._name} needs `tokens`: a list with the bytes of each token.")
        if not any(tokens) or len(tokens) > MAX_VOCAB_SIZE or max(map(len, tokens)) > MAX_TOKEN_BYTES:
            raise InputError(
                f"`tokens` of {self._name} must hold 1 to {MAX_VOCAB_SIZE:,} tokens that spell something, "
                f"each of at most {MAX_TOKEN_BYTES:,} bytes."
            )
        return tuple(tokens)

    def _read_id(self, predictor: Any, attribute: str) -> int | None:
        token = getattr(predictor, attribute, None)
        if token is None:
            return None
        if not isinstance(token, Integral) or not 0 <= int(token) < len(self.tokens):
            raise InputError(f"`{attribute}` of {self._name} must be a place in its `tokens`, not {token!r}.")
        return int(token)
