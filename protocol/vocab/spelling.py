"""The bytes that a token stands for. Everything else is built on these, never on offset mappings."""

import html
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
# Byte-level BPE writes each byte as one printable character. These two are tables for str.translate.
BYTE_TO_LETTER = {byte: 256 + at for at, byte in enumerate(_OTHERS)}
_LETTER_TO_BYTE = {letter: byte for byte, letter in BYTE_TO_LETTER.items()}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_PROBES = ("the a", "the zqxjv", "the é")


def byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_LETTER_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def _sentencepiece(piece: str) -> bytes:
    fallback = _BYTE_FALLBACK.fullmatch(piece)
    return bytes.fromhex(fallback[1]) if fallback else piece.replace("▁", " ").encode()


def _one_byte(piece: str) -> bytes:
    return piece.encode("latin-1" if len(piece) == 1 and ord(piece) < 256 else "utf-8")


def _end_mark(piece: str) -> bytes:
    # These vocabularies come from Moses, which escapes quotes and brackets and sets hyphens apart.
    return html.unescape(piece.replace("@-@</w>", "-")).replace("</w>", " ").encode()


def _continuation_mark(piece: str) -> bytes:
    return (piece[:-2] if piece.endswith("@@") else piece + " ").encode()


def _wordpiece(piece: str) -> bytes:
    return (piece[2:] if piece.startswith("##") else " " + piece).encode()


@dataclass(frozen=True)
class Spelling:
    """One family's way to write bytes as the pieces in its vocabulary file."""

    name: str
    spell: Callable[[str], bytes]
    ends_words: bool = False  # a word's space comes after it, not before


SENTENCEPIECE = Spelling("SentencePiece", _sentencepiece)
SPELLINGS = (
    SENTENCEPIECE,
    Spelling("byte-level BPE", byte_level),
    Spelling("bytes", _one_byte),
    Spelling("BPE with </w>", _end_mark, ends_words=True),
    Spelling("BPE with @@", _continuation_mark, ends_words=True),
    Spelling("WordPiece", _wordpiece),
)


def find_spelling(tokenize: Callable[[str], Sequence[str]]) -> Spelling:
    """The spelling under which a tokenizer's pieces give its text back. Class names would not tell."""
    samples = [(probe.encode(), tokenize(probe)) for probe in _PROBES]

    def matches(spelling: Spelling) -> int:
        return sum(b"".join(map(spelling.spell, pieces)).strip() == text for text, pieces in samples)

    return max(SPELLINGS, key=matches)
