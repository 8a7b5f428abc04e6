"""A file's text: UTF-8, or what a byte-order mark or `--dataset.encoding` says."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from neurons.corpus.files import read_bytes
from protocol.errors import InputError

MAX_LINE_CHARS = 16 << 20  # and the most in one record
BOMS = {  # UTF-32's come before UTF-16's, which one of them begins with
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
UNDECODED = re.compile("\udfff")  # stands for bad bytes until their line is known
# With no mark, UTF-16 and ISO-2022 can pass for UTF-8.
NOT_TEXT = re.compile(r"\x1b\$[@AB()]|\0.{0,80}\0|([\x01-\x08\x0e-\x1a].?){4}")
LINE = re.compile(r"\s*\n|.+\n")

codecs.register_error("undecoded", lambda error: (UNDECODED.pattern, getattr(error, "end", 0)))


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    """The text in pieces, with every kind of line end as \\n."""
    chunks, line = read_bytes(path), 1
    head = next(chunks, b"")
    unmarked = encoding if encoding and not _is_utf8(path) else "utf-8"
    codec = next((codec for marks, codec in BOMS.items() if head.startswith(marks)), unmarked)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for piece in chain(codecs.iterdecode(chain([head], chunks), codec, "undecoded"), [""]):
            text = newlines.decode(piece, not piece)
            if bad := UNDECODED.search(text) or (
                line == 1 and not encoding and NOT_TEXT.search(text, 0, 4096)
            ):
                line += text.count("\n", 0, bad.start())
                raise UnicodeError
            line += text.count("\n")
            yield text
    except UnicodeError:
        raise InputError(
            f"{path}, line {line}: this is not {codec.removesuffix('-sig').upper()} text. Name its encoding "
            "with --dataset.encoding, such as cp1252 or utf-16-le, or save it as UTF-8."
        ) from None


def _is_utf8(path: Path) -> bool:
    """Beyond ASCII, text in another encoding is hardly ever valid UTF-8. So one folder can hold both."""
    chunk = next((chunk for chunk in read_bytes(path) if not chunk.isascii()), b"")
    try:
        return not codecs.utf_8_decode(chunk)[0].isascii()
    except UnicodeError:
        return False


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: a line or record is over the cap of {MAX_LINE_CHARS:,} characters. "
        "Split it, or save the corpus as JSON Lines."
    )


def read_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each line's number and text, with its \\n if it has one. A run of blank lines may come as one."""
    rest, number = "", 1
    for text in read_text(path, encoding):
        whole, newline, rest = (rest + text).rpartition("\n")
        if len(whole.partition("\n")[0] if newline else rest) > MAX_LINE_CHARS:
            raise too_long(f"{path}, line {number}")
        for line in LINE.findall(whole + newline):
            yield number, line
            number += line.count("\n")
    if rest:
        yield number, rest
