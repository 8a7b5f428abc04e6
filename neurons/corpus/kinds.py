"""Which format a file has, and whether it can be read here."""

import contextlib
import csv
import mimetypes
import re
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from neurons.corpus import code
from neurons.corpus.fields import USUAL_NAMES
from neurons.corpus.files import OLD_OFFICE, read_bytes, suffix_of
from neurons.corpus.record import field_name
from neurons.corpus.text import read_text
from protocol.errors import InputError

MDS_INDEX = "index.json"
KINDS = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
    **dict.fromkeys(code.SUFFIXES.split(), "code"),
    **{f".{kind}": kind for kind in ("json", "pdf", "docx", "zip")},
}
RECORDS = ("jsonl", "json", "csv", "parquet", "arrow", "xlsx", "mds")
EXTRAS = {  # a kind's module, and the extra that has it
    **dict.fromkeys(["parquet", "arrow"], ("pyarrow", "parquet")),
    "html": ("selectolax", "documents"),
    "pdf": ("pypdfium2", "documents"),
    "xlsx": ("openpyxl", "documents"),
}
FORMATS = "text (.txt, .md), source code, HTML, PDF, .docx, .jsonl, .json, .csv, .xlsx, Parquet, Arrow or MDS"
MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"%PDF-": "pdf"}
BEGINNINGS = {
    "html": re.compile(r"\s*(<\?xml[^>]*>\s*)?<(!doctype html|html\b)", re.IGNORECASE),
    "json": re.compile(r'\s*\[\s*\{\s*"|\s*\{\s*\n\s*"[^"\n]*"\s*:'),
    "jsonl": re.compile(r'\s*\{ *"[^"\n]*"\s*:.*\}\s*(\n|$)'),
}
README = re.compile(r"readme(\..*)?", re.IGNORECASE)
METADATA = re.compile(r"dataset_(infos?|dict)\.json|(licen[cs]e|copying|notice)(\.txt|\.md)?", re.IGNORECASE)
NO_WORDS = """
    .webp .woff .woff2 .ttf .otf .eot .flac .ogg .m4a .mkv .safetensors .gguf .pt .pth .ckpt .onnx
    .pyc .so .dll .dylib .exe .o .a .class .jar .wasm .lock .map
"""


def kind_of(path: Path) -> str | None:
    """By its name."""
    return KINDS.get(suffix_of(path))


def kind_by_content(path: Path, encoding: str | None, asked: Collection[str]) -> str:
    """A .txt, a pipe or a file with an unknown suffix is text, unless it begins as another format does."""
    if (kind := kind_of(path)) and suffix_of(path) not in (".txt", ".text"):
        return kind
    head = next(read_bytes(path), b"")
    if head.startswith((b"PK\x03\x04", OLD_OFFICE)) or head[257:263] in (b"ustar\0", b"ustar "):
        what = "an Office file or a zip archive" if head[257:262] != b"ustar" else "a tar archive"
        raise InputError(f"{path} is {what}. Unpack it, or save it as .zip, .docx or .xlsx.")
    if kind := next((kind for magic, kind in MAGIC.items() if head.startswith(magic)), None):
        return kind
    text = next(read_text(path, encoding), "")
    by_beginning = (kind for kind, beginning in BEGINNINGS.items() if beginning.match(text))
    return next(by_beginning, "csv" if _is_table(text[:10_000], {*asked, *USUAL_NAMES}) else "text")


def _is_table(text: str, names: set[str]) -> bool:
    """Whether a known name stands among several, or every line has the same tabs between its words."""
    lines = [line for line in text.splitlines()[:20] if line.strip()]
    with contextlib.suppress(csv.Error):
        for separator in "\t,;|":
            rows = list(csv.reader(lines[: max(3, len(lines) - 1)], delimiter=separator))
            if len(rows) > 1 and len(rows[0]) > 1 and len(rows[0]) == len(rows[1]):
                is_sentence = any(re.match(r" \S+ \S", cell) for cell in rows[0])  # "Text, as we know it"
                if not is_sentence and not names.isdisjoint(map(field_name, rows[0])):
                    return True
                if separator == "\t" and len(rows) > 2:
                    return all(len(row) == len(rows[0]) and row[0] for row in rows[1:])
    return False


def lacking_extra(kind: str) -> str | None:
    """What to install, if anything."""
    module, extra = EXTRAS.get(kind, ("", ""))
    return f"needs an extra: ./run install {extra}" if module and not find_spec(module) else None


def has_no_words(path: Path) -> bool:
    """A picture, a recording, a font, a model's weights or a compiled file."""
    media = (mimetypes.guess_type(path.name)[0] or "").startswith(("image/", "audio/", "video/", "font/"))
    return (media and not kind_of(path)) or suffix_of(path) in NO_WORDS.split()
