"""The `dataset` section: which text a command reads, and how."""

import glob
import io
import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from neurons.config.common import UserPath
from protocol.errors import InputError
from protocol.storage import user_path
from protocol.synapse import MAX_ROW_TOKENS, MAX_ROWS
from utils.settings import Items, Section

TokenEncoding = Literal["uint8", "uint16", "uint32", "int32", "int64"]
MODEL_FILES = ("*.safetensors", "*model*.bin", "*.gguf", "adapter_config.json")


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("is not a text encoding; try utf-8, utf-16, cp1252 or shift_jis") from None
    return name


def as_typed(path: Path) -> str:
    """With the two slashes of hf://, of which a Path keeps one."""
    return re.sub("^hf:/", "hf://", str(path))


def _is_corpus(word: str) -> bool | None:
    """Whether it names text, and not a model: a GGUF file, or a folder that holds weights or nothing."""
    if word.startswith("hf://datasets/"):
        return True
    path = user_path(word)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return any(path.glob("*")) and not any(any(path.glob(name)) for name in MODEL_FILES)
    if os.path.lexists(path):
        return path.suffix.lower() != ".gguf"
    if re.search(r":\d+$|\.py:\w+$", word):  # a server, or a class
        return False
    return True if glob.escape(word) != word else None  # a hub name, or a mistake


CorpusPaths = Annotated[list[UserPath], Items(_is_corpus)]


class Dataset(Section):
    path: CorpusPaths = Field(default_factory=list)
    """Files, folders and globs of text, source code, documents, tables or saved data sets; or a data set on
    the hub, as hf://datasets/OWNER/NAME. Left out, it is the Python reference that comes with CPython."""
    field: str | None = None
    """The field or column that holds the text, or two as `prompt,response`. Left out, the one with most
    text, unless a known name says another. In a table with no header, `column_2` is the second."""
    quotes: bool | None = None
    """Whether `"` encloses cells in a table, or is only text. Left out, a TSV has to show which."""
    split: Literal["paragraph", "file"] | None = None
    """One document of a text, HTML, PDF or Word file. Left out, a paragraph; in source code, the file."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """The encoding of files that are not UTF-8 and have no byte-order mark, such as cp1252."""
    token_encoding: TokenEncoding = "int64"
    """The integers in a `bytes` column, whose width MDS does not record."""
    tokenizer: str | None = None
    """The hub name or folder of the tokenizer behind token ids that record none. `data prepare` writes
    GPT-2's unless it is given another."""
    short_documents: Literal["skip", "error"] = "skip"
    """What to do with a document under two tokens, which has nothing to predict."""
    as_text: bool = False
    """Read conversations, and prompts with responses, as plain text, and not for their answers alone."""
    seed: int | None = None
    """The seed of the shuffle. Left out, it is random and secret."""
    max_epochs: Annotated[int, Field(ge=1)] | None = None
    """Stop after this many passes over the text."""


class DomainDataset(Dataset):
    """The `dataset` section of a command that gives figures for each kind of text."""

    domains: Annotated[list[str], Items(lambda word: "=" in word)] = Field(default_factory=list)
    """Named kinds of text, each NAME=PATH, in place of --dataset.path. Each gets figures of its own."""

    @model_validator(mode="after")
    def _domains_are_distinct(self) -> Self:
        if self.domains and self.path:
            raise ValueError("give --dataset.path or --dataset.domains, not both")
        names = [given.partition("=")[0] for given in self.domains]
        for name, given in zip(names, self.domains, strict=True):
            if not re.fullmatch(r"\w[\w .+#-]{0,39}=.+", given):
                raise ValueError(
                    f"--dataset.domains takes a short NAME=PATH, such as code=src/, not {given!r}"
                )
            if names.count(name) > 1:
                raise ValueError(f"--dataset.domains names {name} twice. Put its files in one folder or glob")
        return self

    def require_private(self, what: str) -> None:
        if not self.path and not self.domains:
            raise InputError(
                f"{what} would rest on the built-in text, which is public. Give your own with "
                "--dataset.path; or, for a trial, add --dataset.reuse."
            )

    def by_domain(self) -> dict[str, Self]:
        """Each domain's settings, with its `path`, by its name. With no domains, these under the name ""."""
        return {
            name: self.model_copy(update={"path": [user_path(path)], "domains": [f"{name}={path}"]})
            for name, path in (given.split("=", 1) for given in self.domains)
        } or {"": self}


class ValidatorDataset(DomainDataset):
    batch_size: Annotated[int, Field(ge=1, le=MAX_ROWS)] = 16
    """Rows in a challenge."""
    block_size: Annotated[int, Field(ge=1, le=MAX_ROW_TOKENS)] = 64
    """Standard tokens sent in each row."""
    reuse: bool = False
    """On a network with a charter, go round again when the text runs out, rather than wait for more."""
    days: Annotated[float, Field(gt=0, le=3_650)] | None = None
    """Pace the steps so that the unsent text lasts this many days."""
