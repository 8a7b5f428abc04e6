"""Where text may be cut, so that no tokenizer's word is split. Offsets are bytes of UTF-8."""

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from neurons.corpus.document import CUT

NEAR_BYTES = 32
MARGIN = NEAR_BYTES + 4  # a whole character on each side of the furthest cut


@dataclass(frozen=True)
class TextRange:
    """A range of a file or of a string, read only where it is needed."""

    source: Callable[[int, int], bytes]
    offset: int
    size: int

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        end = self.size if end is None else min(end, self.size)
        return self.source(self.offset + start, self.offset + end)

    def cut(self, target: int) -> int:
        """The cut nearest to `target`. The two ends of the text are cuts for targets beyond them."""
        if not 0 < target < self.size:
            return min(max(target, 0), self.size)
        return self.inner_cut(target) or self.size

    def inner_cut(self, target: int) -> int | None:
        """Before whitespace or CJK punctuation; where neither is near, between characters."""
        start = max(0, target - MARGIN)
        window = self.read(start, target + MARGIN).decode(errors="surrogateescape")
        for places in (
            (found.start() for found in CUT.finditer(window)),
            (at for at in _characters(window) if not _leans_back(window[at])),
            _characters(window),
        ):
            cuts = [start + len(window[:at].encode(errors="surrogateescape")) for at in places]
            if near := [cut for cut in cuts if abs(cut - target) <= NEAR_BYTES]:
                return min(near, key=lambda cut: abs(cut - target))
        return None

    def within(self, start: int, end: int) -> tuple[int, int]:
        """The range, narrowed to cuts."""
        first, last = self.cut(start), self.cut(end)
        return (
            first if first >= start else self.cut(start + NEAR_BYTES),
            last if last <= end else self.cut(end - NEAR_BYTES),
        )


def text_of(data: bytes) -> TextRange:
    return TextRange(lambda start, end: data[start:end], 0, len(data))


def _characters(window: str) -> Iterator[int]:
    return (at for at in range(1, len(window)) if unicodedata.category(window[at]) != "Cs")


def _leans_back(char: str) -> bool:
    """An accent, a vowel sign or a joiner belongs with the character before it."""
    return unicodedata.category(char) in ("Mn", "Mc", "Me", "Cf", "Sk")
