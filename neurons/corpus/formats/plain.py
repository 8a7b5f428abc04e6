"""Plain text, Markdown and source code: a document is a paragraph, or a whole file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from neurons.corpus.text import read_lines

SPLIT_CHARS = 1 << 20  # a file with no blank line still has to fit in memory, and in a tokenizer
Piece = tuple[str, str]  # text, and where it begins: "line 7"


def read_paragraphs(path: Path, encoding: str | None) -> Iterator[Piece]:
    lines: list[str] = []
    first = size = 0
    for number, raw in chain(read_lines(path, encoding), [(0, "")]):
        line = raw.removeprefix("\ufeff")  # files joined by `cat` keep their byte-order marks
        blank = not line or line.isspace()
        if lines and (blank or size >= SPLIT_CHARS):
            yield "".join(lines).rstrip(), f"line {first}"
            lines, size = [], 0
        if not blank:
            first = first if lines else number
            lines.append(line)
            size += len(line)


def read_whole(path: Path, encoding: str | None) -> Iterator[Piece]:
    """The file with all its whitespace, unless it has nothing else."""
    return joined(((line, f"line {number}") for number, line in read_lines(path, encoding)), "")


def joined(pieces: Iterator[Piece], joint: str) -> Iterator[Piece]:
    texts: list[str] = []
    first, size = "", 0
    for text, place in chain(pieces, [("", "")]):
        if not text or size >= SPLIT_CHARS:
            if (whole := joint.join(texts)).strip():
                yield whole, first
            texts, size = [], 0
        first = first if texts else place
        texts.append(text)
        size += len(text)
