"""One source's documents as an indexed file: [UTF-8 text][an entry a document][turns][summary][its length].

The turns are 17 bytes each, in order of document. A validator's plan knows a part by its digest, which covers
the text and the entries; so those must stay as they are for the same file.
"""

import hashlib
import os
import shutil
import struct
import tempfile
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel

from neurons.corpus.document import Document, Reading, Turn
from neurons.corpus.files import CHUNK_BYTES
from protocol.errors import InputError
from protocol.synapse import ROLES

ENTRY = struct.Struct("<QQII")  # start, end, prompt_chars, is_short
TURN = struct.Struct("<QBII")  # document, role, start, end
LENGTH = struct.Struct("<I")


class PartGone(InputError):
    """The source changed, and another process has replaced its index."""


class PartFooter(BaseModel):
    source: bytes  # a path need not be Unicode
    documents: int = 0
    size: int = 0
    short_documents: int = 0
    turns: int = 0
    conversations: int = 0
    unanswered: int = 0  # conversations with no turn of an assistant
    first_short: str = ""  # "line 7"
    fields: tuple[str, ...] = ()
    digest: str = ""

    model_config = {"ser_json_bytes": "base64", "val_json_bytes": "base64"}


class Part:
    """One source's index, read by offset. Mapping it would be no faster, and would count as memory."""

    def __init__(self, path: Path, *, keep_open: bool = False) -> None:
        """Raises ValueError if the file is not whole."""
        self.path, self._descriptor = path, None
        if keep_open:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        end = path.stat().st_size - LENGTH.size
        if end < 0 or (start := end - LENGTH.unpack(self.read(end, end + LENGTH.size))[0]) < 0:
            raise ValueError(path)
        self.summary = PartFooter.model_validate_json(self.read(start, end))
        self._turns_at = self.summary.size + ENTRY.size * self.summary.documents
        if start != self._turns_at + TURN.size * self.summary.turns:
            raise ValueError(path)

    def read(self, start: int, end: int) -> bytes:
        if self._descriptor is not None:
            return os.pread(self._descriptor, end - start, start)
        try:
            with self.path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), end - start, start)
        except FileNotFoundError:
            raise PartGone("a corpus file changed while it was being read. Run the command again.") from None

    def entry(self, index: int) -> tuple[int, int, int, int]:
        at = self.summary.size + ENTRY.size * index
        return ENTRY.unpack(self.read(at, at + ENTRY.size))

    def entries(self) -> Iterator[tuple[int, int, int, int]]:
        start, step = self.summary.size, ENTRY.size << 15
        end = start + ENTRY.size * self.summary.documents
        for at in range(start, end, step):
            yield from ENTRY.iter_unpack(self.read(at, min(end, at + step)))

    def document(self, index: int) -> Document:
        start, end, prompt_chars, is_short = self.entry(index)
        return Document(self.read(start, end).decode(), prompt_chars, bool(is_short), self.turns(index))

    def turns(self, index: int) -> tuple[Turn, ...]:
        def document_at(turn: int) -> int:
            return int.from_bytes(self.read(at := self._turns_at + TURN.size * turn, at + 8), "little")

        turns = range(self.summary.turns)
        ends = (
            self._turns_at + TURN.size * bisect_left(turns, each, key=document_at)
            for each in (index, index + 1)
        )
        found = TURN.iter_unpack(self.read(*ends) if turns else b"")
        return tuple(Turn(ROLES[role], start, end) for _, role, start, end in found)

    def digest(self, documents: int) -> str:
        """Of the first `documents` alone, to tell whether a file has only been added to."""
        digest, size = hashlib.sha256(), self.summary.size
        text_end = self.entry(documents - 1)[1] if documents else 0
        for start, end in ((0, text_end), (size, size + ENTRY.size * documents)):
            for at in range(start, end, CHUNK_BYTES):
                digest.update(self.read(at, min(end, at + CHUNK_BYTES)))
        return _name(digest.digest())


def _name(digest: bytes) -> str:
    return digest[:16].hex()


def write_part(file: BinaryIO, source: Path, readings: Iterable[Reading]) -> None:
    digest = hashlib.sha256()
    count = size = short = conversations = unanswered = 0
    first_short, fields = "", dict[str, None]()
    spool = partial(tempfile.SpooledTemporaryFile, CHUNK_BYTES, dir=str(Path(file.name).parent))
    with spool() as entries, spool() as turns:
        for document, where, names in readings:
            data = document.text.encode()
            file.write(data)
            digest.update(data)
            entries.write(ENTRY.pack(size, size + len(data), document.prompt_chars, document.is_short))
            turns.writelines(TURN.pack(count, ROLES.index(role), *span) for role, *span in document.turns)
            count, size, short = count + 1, size + len(data), short + document.is_short
            fields |= dict.fromkeys(names)
            if document.turns:
                conversations += 1
                unanswered += all(turn.role != "assistant" for turn in document.turns)
            if document.is_short and not first_short:
                first_short = where.rpartition(", ")[2]
        entries.seek(0)
        while chunk := entries.read(CHUNK_BYTES):
            file.write(chunk)
            digest.update(chunk)
        turn_count = turns.tell() // TURN.size
        turns.seek(0)
        shutil.copyfileobj(turns, file)
    summary = PartFooter(
        source=os.fsencode(source),
        documents=count,
        size=size,
        short_documents=short,
        turns=turn_count,
        conversations=conversations,
        unanswered=unanswered,
        first_short=first_short,
        fields=tuple(fields),
        digest=_name(digest.digest()),
    )
    footer = summary.model_dump_json().encode()
    file.write(footer + LENGTH.pack(len(footer)))
