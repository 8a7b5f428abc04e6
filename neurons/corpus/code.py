"""Source code: which files are code, and which of those in a project nobody wrote."""

import re
from pathlib import Path

from neurons.corpus.text import read_text

SUFFIXES = """
    .py .pyi .pyx .js .jsx .mjs .cjs .ts .tsx .vue .svelte .css .scss .c .h .cc .cpp .cxx .hh .hpp .cu .cuh
    .m .mm .cs .fs .vb .java .kt .kts .scala .groovy .clj .go .rs .zig .nim .swift .dart .rb .php .pl .pm .lua
    .r .jl .hs .ml .mli .ex .exs .erl .elm .lisp .el .scm .lean .f .f90 .pas .cob .cbl .asm .v .sv .vhd .sol
    .sh .bash .zsh .ps1 .bat .sql .proto .tf .cmake
"""
INSTALLED = {"node_modules", "bower_components", "site-packages", "__pycache__"}
INSTALLED_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")  # in an environment or a cache of any name
# These names may also hold documents, so only their code is left out.
BUILT_OR_COPIED = {"build", "_build", "dist", "vendor", "_vendor", "third_party"}
MANIFEST = re.compile(r"(package|composer|deno|[tj]sconfig(\..+)?|.+[-.]lock|npm-shrinkwrap)\.json")
GENERATED = re.compile(
    r"^[^\w\n]+(.*@generated|"
    r".*\bgenerated (by|from|with|using|code|file)\b.*(\n.*){0,3}\bdo not (edit|modify)|"
    r"(this \w+ (is|was|has been) )?auto(matically |-| )?generated\b)",
    re.IGNORECASE | re.MULTILINE,
)
HEADER_CHARS = 1_000
MAX_CHARS = 1 << 20
MAX_MEAN_LINE_CHARS = 300


def is_installed(folder: Path) -> bool:
    """Whether a package manager or a compiler filled it."""
    return folder.name in INSTALLED or any((folder / mark).exists() for mark in INSTALLED_MARKS)


def why_not_written(path: Path, encoding: str | None) -> str | None:
    """What shows that a program made this file, if anything does."""
    text = ""
    for piece in read_text(path, encoding):
        text += piece
        if len(text) > MAX_CHARS:
            return "over a million characters, too long for source code"
    if "\0" in text:
        return "binary"
    if ".min" in path.suffixes or len(text) > HEADER_CHARS + MAX_MEAN_LINE_CHARS * text.count("\n"):
        return "minified code"
    return "generated code" if GENERATED.search(text[:HEADER_CHARS]) else None
