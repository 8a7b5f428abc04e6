"""GPT-2's tokens, which TextCausalLM and TextCausalLMNext speak."""

from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path

import huggingface_hub
from tokenizers import Tokenizer

from protocol.errors import InputError
from protocol.synapse import STANDARD_VOCAB_SIZE, Vocabulary
from protocol.vocab.spelling import BYTE_TO_LETTER, byte_level

REPOSITORY = "openai-community/gpt2"
FILE = "tokenizer.json"
DIGEST = "d49cf083bc6e138b4ba2baf8e9f15d9698ebea9eb8643eb98f14d64c38f404aa"  # of a Vocabulary of its tokens
EOS = STANDARD_VOCAB_SIZE - 1


class StandardVocabulary:
    def __init__(self, path: Path) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"{path} is damaged ({error}). Delete it, and it is fetched again.") from error
        self._tokenizer.encode_special_tokens = True
        self.eos = EOS
        pieces = (self._tokenizer.id_to_token(token) or "" for token in range(self.eos))
        self.tokens: tuple[bytes, ...] = (*map(byte_level, pieces), b"")

    def encode(self, text: str) -> list[int]:
        """The text of a special token is ordinary text."""
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_bytes(self, data: bytes) -> list[int]:
        """As `encode`, for bytes that may begin or end inside a character."""
        if data in self._ids:
            return [self._ids[data]]
        try:
            return self.encode(data.decode())
        except UnicodeDecodeError:
            letters = data.decode("latin-1").translate(BYTE_TO_LETTER)
            return [token.id for token in self._tokenizer.model.tokenize(letters)]

    def decode(self, ids: Iterable[int]) -> bytes:
        return b"".join([self.tokens[token] for token in ids])

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.tokens) if data}


def is_standard(tokens: tuple[bytes, ...], eos: int | None) -> bool:
    """Whether a tokenizer needs no translation. By hash, so that such a server never loads the file."""
    first, extra = tokens[:STANDARD_VOCAB_SIZE], tokens[STANDARD_VOCAB_SIZE:]
    return eos == EOS and not any(extra) and Vocabulary(first).digest.hex() == DIGEST


@cache
def standard_vocabulary() -> StandardVocabulary:
    """From the Hugging Face cache; only the first use on a machine needs the network."""
    path = huggingface_hub.try_to_load_from_cache(REPOSITORY, FILE)
    if not isinstance(path, str):
        try:
            # With no network, a download logs five more tries over half a minute; this fails at once.
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(REPOSITORY, FILE))
            path = huggingface_hub.hf_hub_download(REPOSITORY, FILE)
        except Exception as error:  # the hub passes on its HTTP client's errors, which share no base
            raise InputError(
                f"cannot fetch the standard vocabulary ({FILE} of {REPOSITORY}) from the model hub. "
                "Check the network; it is needed only once."
            ) from error
    return StandardVocabulary(Path(path))
