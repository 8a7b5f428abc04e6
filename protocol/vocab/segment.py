"""Cutting a span into a server's declared tokens, so that their bytes join to exactly the span.

Any such cut gives a valid code length. The server's own tokenizer only makes it a short one.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from protocol.synapse import Vocabulary

LACKING = -1
LONGEST_MATCH_BYTES = 64  # so that a vocabulary of huge tokens cannot make matching slow

Hint = tuple[int, int, int]  # a token, and the bytes of the span where its tokenizer says it starts and ends


class Piece(NamedTuple):
    token: int  # LACKING for a byte that no token covers
    length: int  # bytes


class Segmenter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        # Of tokens with equal bytes the first wins, unless a later one is a SentencePiece model's usual
        # spelling of a single byte: those models list their rarely used byte tokens first.
        ids: dict[bytes, int] = {}
        for token, spelling in enumerate(self.vocabulary.tokens):
            if len(spelling) == 1 or (0 < len(spelling) <= LONGEST_MATCH_BYTES and spelling not in ids):
                ids[spelling] = token
        return ids

    def cut(self, span: bytes, hints: Sequence[Hint] = ()) -> list[Piece]:
        """Keep each hinted token that fits the bytes, and fill what is left by longest match."""
        tokens, pieces, done = self.vocabulary.tokens, [], 0
        for token, start, end in hints:
            spelling = tokens[token] if 0 <= token < len(tokens) else b""
            for at in (done, start, end - len(spelling)) if spelling else ():
                if done <= at <= end - len(spelling) and span.startswith(spelling, at):
                    pieces += [*self._longest_match(span[done:at]), Piece(token, len(spelling))]
                    done = at + len(spelling)
                    break
        return pieces + self._longest_match(span[done:])

    def _longest_match(self, text: bytes) -> list[Piece]:
        pieces, at = [], 0
        while at < len(text):
            lengths = range(min(LONGEST_MATCH_BYTES, len(text) - at), 0, -1)
            length = next((n for n in lengths if text[at : at + n] in self._ids), 1)
            pieces.append(Piece(self._ids.get(text[at : at + length], LACKING), length))
            at += length
        return pieces
