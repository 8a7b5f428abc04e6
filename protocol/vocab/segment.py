"""Cutting a span into a server's declared tokens, so that their bytes join to exactly the span.

Any such cut gives a valid code length. The server's own tokenizer only makes it a short one.
SentencePiece with no piece for a space writes it as the three bytes of its mark, and so may a cut.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from protocol.synapse import Context, Vocabulary
from protocol.vocab.hints import Hint

SPACE_MARK = "▁"  # how SentencePiece writes a space
LACKING = -1
LACKING_BITS = 24.0  # for a byte that no token covers; at 8, leaving rare bytes out would pay
LEAD_CHARS = 1_024  # of a context; no more of it bears on how the span is cut
LONGEST_MATCH_BYTES = 64  # so that a vocabulary of huge tokens cannot make matching slow
_MARK_TOKENS = [bytes([byte]) for byte in SPACE_MARK.encode()]


class Segment(NamedTuple):
    token: int  # LACKING for a byte that no token covers
    length: int  # bytes of the span; 0 for a token that spells none of it, or only begins a space


def text_to_cut(vocabulary: Vocabulary, context: Context, span: str) -> tuple[str, str]:
    """A context and a span for the tokenizer. Only a server knows what its messages become."""
    return (context[-LEAD_CHARS:], span) if isinstance(context, str) else ("\n", vocabulary.joined + span)


def as_charged(vocabulary: Vocabulary, segments: list[Segment], span: str, ends_turn: bool) -> list[Segment]:
    """What was joined before the span takes up none of it, and the end of a turn counts as one byte more.

    No span holds a token without bytes, so the end is a true code for where an answer stops.
    """
    ends = np.cumsum([segment.length for segment in segments])
    lengths = np.diff((ends - ends[-1] + len(span.encode())).clip(min=0), prepend=0).tolist()
    *blanks, last = vocabulary.end_tokens or [LACKING]
    ending = [*(Segment(token, 0) for token in blanks), Segment(last, 1)] * ends_turn
    return [
        Segment(segment.token, length) for segment, length in zip(segments, lengths, strict=True)
    ] + ending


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

    def cut(self, span: bytes, hints: Sequence[Hint] = ()) -> list[Segment]:
        """Keep each hinted token that fits the bytes, and fill what is left by longest match."""
        pieces: list[Segment] = []
        done, size = 0, len(self.vocabulary.tokens)
        spellings = [self.vocabulary.tokens[token] if 0 <= token < size else b"" for token, _, _ in hints]
        for index, ((token, start, end), spelling) in enumerate(zip(hints, spellings, strict=True)):
            if (
                spellings[index : index + 3] == _MARK_TOKENS
                and start >= done
                and span.startswith(b" ", start)
            ):
                mark = [Segment(token, 0), Segment(hints[index + 1][0], 0), Segment(hints[index + 2][0], 1)]
                pieces += [*self._longest_match(span[done:start]), *mark]
                done = start + 1
                continue
            for at in (done, start, end - len(spelling)) if spelling else ():
                if done <= at <= end - len(spelling) and span.startswith(spelling, at):
                    pieces += [*self._longest_match(span[done:at]), Segment(token, len(spelling))]
                    done = at + len(spelling)
                    break
        return pieces + self._longest_match(span[done:])

    def _longest_match(self, text: bytes) -> list[Segment]:
        pieces, at = [], 0
        while at < len(text):
            lengths = range(min(LONGEST_MATCH_BYTES, len(text) - at), 0, -1)
            length = next((n for n in lengths if text[at : at + n] in self._ids), 1)
            pieces.append(Segment(self._ids.get(text[at : at + length], LACKING), length))
            at += length
        return pieces
