"""The documents of one source, in order."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from neurons.config.dataset import Dataset
from neurons.corpus.code import why_not_written
from neurons.corpus.copies import named_as_given
from neurons.corpus.dialogue import as_turns, what_is_said
from neurons.corpus.document import Document, Reading, make_conversation, make_document
from neurons.corpus.fields import (
    BEFORE,
    BETWEEN,
    EXACT_PAIRS,
    PAIRS,
    TOKENS,
    USUAL_NAMES,
    choose_fields,
    named_fields,
)
from neurons.corpus.formats.documents import NoText, read_docx, read_html, read_pdf
from neurons.corpus.formats.mds import PROMPT_COLUMN, read_mds
from neurons.corpus.formats.plain import Piece, joined, read_paragraphs, read_whole
from neurons.corpus.kinds import RECORDS, kind_by_content, lacking_extra
from neurons.corpus.record import Record, Unreadable, field_names, nested
from neurons.corpus.sources import Source, reason_in
from neurons.corpus.structured import read_records
from neurons.corpus.text import MAX_LINE_CHARS, too_long
from neurons.corpus.tokens import CorpusTokenizer, codec_for
from protocol.errors import InputError
from protocol.synapse import Message


class Stray(Exception):
    """A file that only lies among the text, such as a dataset_info.json. The message says what it is."""


def read_documents(source: Source, settings: Dataset) -> Iterator[Reading]:
    """Each document, and where it stands."""
    with named_as_given(source.path):
        try:
            is_found_code = source.optional and source.kind == "code"
            if is_found_code and (reason := why_not_written(source.path, settings.encoding)):
                raise Stray(reason)
            yield from _documents(source, settings)
        except InputError as error:
            if source.optional or (isinstance(error, NoText) and not source.named):
                raise Stray(reason_in(error, source.path)) from error
            raise


def is_stray(source: Source, settings: Dataset) -> bool:
    """Whether it is a JSON file that will be left out."""
    try:
        if source.kind == "json":
            _records(source, settings)
    except (Stray, InputError) as error:
        return isinstance(error, Stray)
    return False


def _documents(source: Source, settings: Dataset) -> Iterator[Reading]:
    kind = source.kind
    if kind == "text":
        kind = kind_by_content(source.path, settings.encoding, named_fields(settings.field))
        kind = "text" if settings.split and kind in ("csv", "json", "jsonl") else kind
    if lacking := lacking_extra(kind):
        raise InputError(f"{source.path} {lacking}")
    if kind == "builtin":
        for text, name in {text: name for name, text in sorted(topics.items())}.items():
            yield Reading(make_document(text.strip()), f"{source.path}, {name}")
    elif kind not in RECORDS:
        for text, place in _pieces(source.path, kind, settings):
            yield Reading(make_document(text), f"{source.path}, {place}")
    else:
        raw = settings.token_encoding if kind == "mds" else None
        codec = functools.cache(lambda: codec_for(source.path, settings.tokenizer))
        try:
            names, records = choose_fields(_records(source, settings), settings.field)
            for record in records:
                yield Reading(_document(record, names, codec, raw), record.where, names)
        except InputError as error:
            if source.kind != "text" or kind not in ("csv", "json", "jsonl"):
                raise
            what = "a table" if kind == "csv" else "JSON"
            raise InputError(
                f"{error} It looks like {what}; --dataset.split reads it as plain text."
            ) from error


def _pieces(path: Path, kind: str, settings: Dataset) -> Iterator[Piece]:
    whole = settings.split == "file" if settings.split else kind == "code"
    if kind in ("text", "code"):
        return (read_whole if whole else read_paragraphs)(path, settings.encoding)
    found = (
        read_html(path, settings.encoding)
        if kind == "html"
        else {"pdf": read_pdf, "docx": read_docx}[kind](path)
    )
    paragraphs = ((text.rstrip(), place) for text, place in found if text.strip())
    return joined(paragraphs, "\n\n") if whole else paragraphs


def _records(source: Source, settings: Dataset) -> Iterator[Record]:
    if source.kind == "mds":
        return read_mds(source.path)
    asked = named_fields(settings.field)
    records = read_records(source.path, encoding=settings.encoding, names=asked, quotes=settings.quotes)
    if not source.optional and (source.kind != "json" or source.named):
        return records
    head = list(islice(records, 2))
    if head and not _names_its_text(head[0], asked) and (source.optional or len(head) == 1):
        what = "data among source code" if source.optional else "one JSON object"
        raise Stray(
            f"{what} with no text field; --dataset.field can choose from {field_names(head[0].fields)}"
        )
    return chain(head, records)


def _names_its_text(record: Record, asked: list[str]) -> bool:
    if asked:
        return any(name in record.fields or name.partition(".")[0] in record.fields for name in asked)
    is_chat = any(as_turns(name, value) for name, value in record.fields.items())
    return is_chat or any(isinstance(record.fields.get(name), str | list) for name in USUAL_NAMES)


def _document(
    record: Record, names: tuple[str, ...], codec: Callable[[], CorpusTokenizer], raw: str | None
) -> Document:
    """`raw` is the integer type in a `bytes` value, or None if such a value is text."""
    core = (*(name for name in names[:-1] if name not in BEFORE), names[-1])
    is_chat = (core[0], core[-1]) in PAIRS and core not in EXACT_PAIRS
    said: list[tuple[str, Any]] = []
    for name in names:
        optional = name in (*BEFORE, *BETWEEN) and name not in (core[0], core[-1])
        value = record.fields.get(name) if optional else record.lookup(name)
        role = "user" if len(names) == 1 or name in core[:-1] else "assistant" if name in core else "system"
        turns = what_is_said(record, name, value, role)
        is_chat |= turns is not None or (role == "system" and bool(value))
        if turns is None and name in TOKENS:
            value = nested(value)
        said += [(role, value)] if turns is None else turns
    values = [value for _, value in said]
    pieces = [_piece(record, ",".join(names), value, raw) for value in values]
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces) and is_chat:
        messages = [Message(role, text) for (role, _), text in zip(said, texts, strict=True)]
        if len(core) > 2:  # an instruction and its input are one message
            messages[-len(core) : -1] = [Message("user", make_conversation(messages[-len(core) : -1]).text)]
        return make_conversation(messages)
    if len(texts) == len(pieces):
        joint = "" if core in EXACT_PAIRS else "\n"
        prompt = "".join(text if text[-1:].isspace() else text + joint for text in texts[:-1] if text)
        return make_document(texts[-1], prompt)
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
    if value in (None, []) or value != value:  # the last is NaN, which is how pandas writes a gap
        return ""
    if isinstance(value, list) and all(type(item) is int for item in value):
        return value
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
