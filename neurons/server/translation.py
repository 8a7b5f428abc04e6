"""Between the standard vocabulary and a server's own: rows one way, and predictions the other."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby

import numpy as np
from numpy.typing import NDArray

from protocol.synapse import MAX_PHRASE_TOKENS, MAX_TOKEN_BYTES, STANDARD_VOCAB_SIZE
from protocol.vocab.standard import standard_vocabulary

_ANCHOR = 4  # this many equal bytes show that two strings are in step again
_SPELLED_REACH = 32
_TEXT_REACH = 1_024

NO_TOKEN = STANDARD_VOCAB_SIZE


@dataclass(frozen=True)
class Continuations:
    """The server tokens that go on past some bytes, grouped by the standard token that comes next."""

    candidates: NDArray[np.int64]  # [n] server tokens
    groups: NDArray[np.int64]  # [n] places in `following`
    following: NDArray[np.int64]  # distinct standard tokens


class Phrasebook:
    """A token with no bytes has no phrase, except that the server's EOS is the standard one."""

    def __init__(self, tokens: Sequence[bytes], eos: int | None) -> None:
        standard = standard_vocabulary()
        phrases = [standard.encode_bytes(data)[:MAX_PHRASE_TOKENS] if data else [] for data in tokens]
        if eos is not None:
            phrases[eos] = [standard.eos]
        self.lengths = np.array([len(phrase) for phrase in phrases], np.uint8)
        self.first = np.array([phrase[0] if phrase else NO_TOKEN for phrase in phrases], np.int64)
        self._starts = np.cumsum(self.lengths, dtype=np.int64) - self.lengths
        self._flat = np.fromiter(chain.from_iterable(phrases), np.uint16)
        self._order = sorted(range(len(tokens)), key=tokens.__getitem__)
        self._sorted = [tokens[token] for token in self._order]
        self.continuations = lru_cache(maxsize=4_096)(self._continuations)

    def join(self, ids: NDArray[np.int64]) -> NDArray[np.uint16]:
        """The phrases of `ids` [n], end to end."""
        lengths = self.lengths[ids].astype(np.int64)
        shifts = self._starts[ids] - (np.cumsum(lengths) - lengths)
        return np.asarray(self._flat[np.repeat(shifts, lengths) + np.arange(lengths.sum())])

    def _continuations(self, seen: bytes) -> Continuations:
        low = bisect_right(self._sorted, seen)
        high = bisect_left(self._sorted, True, low, key=lambda data: not data.startswith(seen))
        encode = standard_vocabulary().encode_bytes
        firsts = np.array([encode(data[len(seen) :])[0] for data in self._sorted[low:high]], np.int64)
        following, groups = np.unique(firsts, return_inverse=True)
        return Continuations(np.array(self._order[low:high], np.int64), groups, following)


_CLINGING = tuple(bytes([mark]) for mark in b".,;:!?)]}%'-")


@dataclass(frozen=True)
class Boundary:
    """The end of a standard token, as the server sees it."""

    known: int  # how many of the server's tokens end at or before it
    seen: bytes  # the text since the last of them; empty where both tokenizations share the boundary


class Translator:
    def __init__(
        self, tokens: Sequence[bytes], eos: int | None, encode: Callable[[bytes], list[int]], ends_words: bool
    ) -> None:
        self._standard = standard_vocabulary()
        self._eos = eos
        self._encode = encode
        # Standard tokens carry a word's space before it. Where the server's carry it after, it moves
        # to the next token, so there are two phrasebooks: inside a word, and after one.
        self._ends_word = [ends_words and data.endswith(b" ") for data in tokens]
        self._stems = [data.removesuffix(b" ") for data in tokens] if ends_words else tokens
        self.phrasebooks = [Phrasebook(self._stems, eos)]
        if ends_words:
            spaced = [stem if not stem or stem.startswith(_CLINGING) else b" " + stem for stem in self._stems]
            self.phrasebooks.append(Phrasebook(spaced, eos))

    def phrasebook_after(self, token: int) -> int:
        """The place in `phrasebooks` of the one for predictions that follow `token`."""
        return int(self._ends_word[token])

    def translate(self, row: Sequence[int]) -> tuple[list[int], list[Boundary]]:
        """The server's tokens for a row, and a boundary for each of the row's tokens."""
        ids: list[int] = []
        boundaries: list[Boundary] = []
        for is_eos, group in groupby(row, lambda token: token == self._standard.eos):
            if is_eos:
                for _ in group:
                    ids += [] if self._eos is None else [self._eos]
                    boundaries.append(Boundary(len(ids), b""))
                continue
            pieces = [self._standard.tokens[token] for token in group]
            text = b"".join(pieces)
            own = self._encode(text)
            ends = token_ends(text, [self._stems[token] for token in own])
            offsets = np.cumsum([len(piece) for piece in pieces])
            counts = np.searchsorted(ends, offsets, "right")
            for offset, count in zip(offsets.tolist(), counts.tolist(), strict=True):
                start = int(ends[count - 1]) if count else 0
                boundaries.append(
                    Boundary(len(ids) + count, text[start : min(offset, start + MAX_TOKEN_BYTES)])
                )
            ids += own
        return ids, boundaries


_SPACE = ord(" ")
_AS_SPACES = bytes.maketrans(b"\t\n\r\v\f", b"     ")


def token_ends(text: bytes, tokens: Sequence[bytes]) -> NDArray[np.int64]:
    """For each token, how many bytes of `text` it takes to know it. In doubt the answer errs late."""
    # An unknown token has no bytes, yet stands for some; 0xFF is in no UTF-8 text.
    tokens = [token or b"\xff" for token in tokens]
    spelled = b"".join(tokens)
    ends = np.cumsum([len(token) for token in tokens], dtype=np.int64)
    return ends if spelled == text else np.array(_reach(text, spelled), np.int64)[ends - 1]


def _reach(text: bytes, spelled: bytes) -> list[int]:
    """For each byte of `spelled`, the offset in `text` just past what it came from."""
    text, spelled = text.translate(_AS_SPACES), spelled.translate(_AS_SPACES)
    reach: list[int] = []
    at = 0
    while len(reach) < len(spelled) and at < len(text):
        ours, theirs = text[at], spelled[len(reach)]
        if ours == theirs:
            at += 1
            reach.append(at)
        elif theirs == _SPACE:
            reach.append(at + 1)  # a space that the tokenizer put in says that a word follows
        elif ours == _SPACE:
            at += 1
        else:
            at, skipped = _next_anchor(text, at, spelled, len(reach))
            reach += [max([at, *reach[-1:]])] * skipped
    return reach + [len(text)] * (len(spelled) - len(reach))


def _next_anchor(text: bytes, at: int, spelled: bytes, start: int) -> tuple[int, int]:
    """The nearest place where both agree again: an offset in `text`, and the spelled bytes to skip."""
    found = [
        (offset, skip)
        for skip in range(min(_SPELLED_REACH, len(spelled) - start - _ANCHOR + 1))
        if (offset := text.find(spelled[start + skip : start + skip + _ANCHOR], at, at + _TEXT_REACH)) >= 0
    ]
    return min(found, key=sum) if found else (len(text), len(spelled) - start)
