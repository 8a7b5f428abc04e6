"""The documents of one source, in order."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from neurons.config.dataset import Dataset
from neurons.corpus.code import why_not_written
from neurons.corpus.dialogue import role_of, what_is_said
from neurons.corpus.document import Document, Reading, make_conversation, make_document
from neurons.corpus.fields import (
    DIALOGUES,
    EXACT_PAIRS,
    PAIRS,
    listed,
    lookup,
    named_fields,
    names_its_text,
    with_fields,
)
from neurons.corpus.files import MAX_LINE_CHARS, too_long
from neurons.corpus.formats.mds import PROMPT_COLUMN, read_mds
from neurons.corpus.formats.plain import read_paragraphs, read_whole
from neurons.corpus.record import Record, Unreadable
from neurons.corpus.sources import Source
from neurons.corpus.structured import read_records
from neurons.corpus.tokens import CorpusTokenizer, codec_for
from protocol.errors import InputError
from protocol.synapse import Message


class Stray(Exception):
    """A file that only lies among the text, such as a dataset_info.json. The message says what it is."""


def read_documents(source: Source, settings: Dataset) -> Iterator[Reading]:
    """Each document, and where it stands."""
    try:
        if source.optional and source.kind == "code":
            _require_written(source, settings)
        yield from _documents(source, settings)
    except InputError as error:
        if source.optional:
            raise Stray(str(error).removeprefix(str(source.path)).lstrip(",: ").rstrip(".")) from error
        raise


def is_stray(source: Source, settings: Dataset) -> bool:
    """Whether it is a JSON file that will be left out."""
    try:
        if source.kind == "json":
            _records(source, settings)
    except (Stray, InputError) as error:
        return isinstance(error, Stray)
    return False


def _require_written(source: Source, settings: Dataset) -> None:
    if reason := why_not_written(source.path, settings.encoding):
        raise Stray(reason)


def _documents(source: Source, settings: Dataset) -> Iterator[Reading]:
    if source.kind == "builtin":
        for text, name in {text: name for name, text in sorted(topics.items())}.items():
            yield Reading(make_document(text.strip()), f"{source.path}, {name}")
    elif source.kind in ("text", "code"):
        whole = settings.split == "file" if settings.split else source.kind == "code"
        for text, line in (read_whole if whole else read_paragraphs)(source.path, settings.encoding):
            yield Reading(make_document(text), f"{source.path}, line {line}")
    else:
        raw = settings.token_encoding if source.kind == "mds" else None
        codec = functools.cache(lambda: codec_for(source.path, settings.tokenizer))
        for record, names in with_fields(_records(source, settings), settings.field):
            yield Reading(_document(record, names, codec, raw), record.where, names)


def _records(source: Source, settings: Dataset) -> Iterator[Record]:
    if source.kind == "mds":
        return read_mds(source.path)
    asked = named_fields(settings.field)
    records = read_records(source.path, encoding=settings.encoding, names=asked, quotes=settings.quotes)
    if not source.optional and (source.kind != "json" or source.named):
        return records
    head = list(islice(records, 2))
    if head and not names_its_text(head[0], settings.field) and (source.optional or len(head) == 1):
        what = "data among source code" if source.optional else "one JSON object"
        raise Stray(f"{what} with no text field; --dataset.field can choose from {listed(head[0])}")
    return chain(head, records)


def _document(
    record: Record, names: tuple[str, ...], codec: Callable[[], CorpusTokenizer], raw: str | None
) -> Document:
    """`raw` is the integer type in a `bytes` value, or None if such a value is text."""
    values = [lookup(record, name) for name in names]
    turns = values[-1] if names[-1] in DIALOGUES and isinstance(values[-1], list) else None
    if turns is not None:
        values[-1:] = what_is_said(record, turns)
    pieces = [_piece(record, ",".join(names), value, raw) for value in values]
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces) and turns is not None:
        roles = ["system"] * (len(names) - 1) + list(map(role_of, turns))
        return make_conversation(map(Message, roles, texts))
    if len(texts) == len(pieces) and names in PAIRS and names not in EXACT_PAIRS:
        asked = make_conversation(Message("user", text) for text in texts[:-1]).text
        return make_conversation([Message("user", asked), Message("assistant", texts[-1])])
    if len(texts) == len(pieces):
        joint = "" if names in EXACT_PAIRS else "\n"
        prompt = "".join(text if text[-1:].isspace() else text + joint for text in texts[:-1] if text)
        return make_document(texts[-1] if texts else "", prompt)
    if any(texts):
        raise record.error("the record mixes text and token ids. Choose one with --dataset.field.")
    ids = [token for piece in pieces if isinstance(piece, list) for token in piece]
    size = len(codec().tokens)
    if ids and not 0 <= min(ids) <= max(ids) < size:
        outside = next(token for token in ids if not 0 <= token < size)
        width = f", or the width of its integers (read as {raw}) with --dataset.token_encoding"
        raise record.error(
            f"token id {outside} is outside the vocabulary of {codec().name} ({size:,} tokens). "
            f"Name the right tokenizer with --dataset.tokenizer{width * isinstance(values[-1], bytes)}."
        )
    split = record.fields.get(PROMPT_COLUMN) if raw and len(pieces) == 1 else len(ids) - len(pieces[-1])
    prompt = codec().text(ids[:split]) if isinstance(split, int) else ""
    document = make_document(codec().text(ids)[len(prompt) :], prompt)
    return replace(document, is_short=True) if len(ids) < 2 else document


def _piece(record: Record, name: str, value: Any, raw: str | None) -> str | list[int]:
    """Text, or token ids."""
    if isinstance(value, Unreadable):
        raise record.error(value.problem)
    if isinstance(value, bytes) and raw:
        dtype = np.dtype(raw).newbyteorder("<")
        if len(value) % dtype.itemsize:
            raise record.error(
                f"the column {name!r} has a byte length of {len(value):,}, which does not fit {raw} "
                f"({dtype.itemsize} bytes a token). Name its integers with --dataset.token_encoding."
            )
        value = np.frombuffer(value, dtype)
    if isinstance(value, str | bytes | list | np.ndarray) and len(value) > MAX_LINE_CHARS:
        raise too_long(record.where)
    if isinstance(value, np.ndarray):
        return list(value.tolist())
    if isinstance(value, list) and all(type(item) is int for item in value):
        return value
    if value is None:
        return ""
    try:
        if isinstance(value, str | bytes):
            return (value.encode() if isinstance(value, str) else value).decode()
    except UnicodeError:
        raise record.error(f"the field {name!r} is not valid Unicode. Fix or remove the record.") from None
    kind = type(value).__name__
    if isinstance(value, list):
        kind = "a list of " + next(type(item).__name__ for item in value if type(item) is not int)
    raise record.error(
        f"the field {name!r} holds {kind}, not text or integer token ids. "
        "Choose another with --dataset.field."
    )
