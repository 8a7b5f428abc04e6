"""A tokenizer.json for a GGUF file, which holds none.

transformers makes the vocabulary and merges. How text is split first is code in llama.cpp, not data in the
file, so the known ways are tried against llama.cpp's own tokens.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers.integrations.gguf import gguf_tokenizer_mapping as mapping

PROBES = (
    "The quick brown fox doesn't jump; THEY'RE over the lazy dog's back, and I'll say (so).",
    " It began with a space, in 1987, at 3.14159 or 1,000,000 km/h:  42   7 x86_64 1234567890",
    "def parseHTTPRequest(self, n=100):\n    if n >= 10:\n\t\treturn {'a': [1, 2]}  # ok\n\n\n    pass\r\n",
    "rows:\n  1. one\n    22\n\n3 https://example.org/a_b?c=1&d=two.\n\n/usr/bin $5 + <b>x</b>...\n}\n",
    "Café naïve über Straße — “quoted”, señor. Привет, мир! Ελληνικά Cửa Việt",
    "日本語のテキスト、中文文本。한국어 2024年 नमस्ते दुनिया مرحبا بالعالم 🙂🚀",
    "\n\nA line   with   gaps \n and an end  ",
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CJK = "[一-龥ࠀ-一가-퟿]+"
# Splits in several stages, which transformers does not know.
_SPLITS = (
    (r"\p{N}", _GPT2),  # SmolLM, StarCoder, Command R
    (r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, "[0-9][0-9][0-9]"),  # Falcon
    (r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", _DEEPSEEK3),
    ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"),  # DeepSeek Coder
    (r" ?[^(\s|.,!?…。，、।۔،)]+",),  # BLOOM
    (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"),  # a file that names no way
)


def closest_tokenizer(
    path: Path, whole: dict[int, AddedToken], expected: dict[str, list[int]]
) -> tuple[Tokenizer, int]:
    """The tokenizer that gives the tokens expected for the most texts, and the number that it misses.

    `whole` holds the tokens that llama.cpp finds before it splits a text.
    """
    architecture, described, _ = mapping.get_gguf_tokenizer(str(path))
    converted, _ = mapping.convert_gguf_tokenizer(architecture, described)
    tokenizer, ways = Tokenizer(converted.model), _sentencepiece_ways
    if described["tokenizer_type"] == "gpt2":
        # transformers respells added tokens as bytes, and so loses GPT-NeoX's runs of spaces.
        vocabulary = {piece: token for token, piece in enumerate(described["tokens"])}
        tokenizer, ways = Tokenizer(models.BPE(vocabulary, mapping.get_merges(described))), _byte_level_ways
    tokenizer.decoder, tokenizer.encode_special_tokens = converted.decoder, True
    tokenizer.add_tokens([added for at, added in whole.items() if tokenizer.token_to_id(added.content) == at])

    def misses(way: tuple[tuple[Any, Any], bool]) -> int:
        (tokenizer.normalizer, tokenizer.pre_tokenizer), known_words_whole = way
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.ignore_merges = known_words_whole  # as in Llama 3
        return sum(tokenizer.encode(text).ids != ids for text, ids in expected.items())

    stages = [(converted.normalizer, converted.pre_tokenizer), *ways()]
    return tokenizer, misses(min(product(stages, [False, True]), key=misses))


def _byte_level_ways() -> Iterator[tuple[Any, Any]]:
    """Normalizers and pre-tokenizers."""
    single = [(pattern,) for pattern in dict.fromkeys(mapping.GGUF_PRE_TOKENIZER_SPLITS.values())]
    for patterns in [*_SPLITS, *single]:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        yield None, pre_tokenizers.Sequence([*splits, as_bytes])


def _sentencepiece_ways() -> Iterator[tuple[Any, Any]]:
    """With a space before every text, and with none."""
    marks = normalizers.Replace(" ", "▁")
    yield normalizers.Sequence([normalizers.Prepend("▁"), marks]), None
    yield marks, None
