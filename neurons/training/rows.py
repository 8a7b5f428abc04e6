"""Documents are tokenised once, into a memory-mapped file, and cut into the rows that a model sees."""

import hashlib
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

import numpy as np
from numpy.typing import NDArray

from neurons.corpus.document import Document
from neurons.corpus.examples import encode
from neurons.model.tokenizer import Tokenizer
from neurons.training.losses import TrainingRow
from utils.jobs import Job
from utils.shuffle import Epochs

ENTRY = np.dtype([("token", "<u4"), ("scored", "?")])
CHARS_BETWEEN_PAUSES = 100_000
Dropper = Callable[[list[int]], NDArray[np.bool_]]


@dataclass(frozen=True)
class TrainingRows:
    entries: NDArray[np.void]  # of ENTRY
    bounds: NDArray[np.int64]  # [rows, 2], places in `entries`
    bos: list[int]
    documents: int
    digest: str  # of the tokens and their marks, so it is the same however the text was stored

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, index: int) -> TrainingRow:
        part = self.entries[slice(*self.bounds[index])]
        scored = np.concatenate([np.zeros(len(self.bos) + 1, np.bool_), part["scored"][1:]])
        return TrainingRow(np.concatenate([np.array(self.bos, np.uint32), part["token"]]), scored)

    def __iter__(self) -> Iterator[TrainingRow]:
        return (self[index] for index in range(len(self)))

    def shuffled(self, seed: int, epoch: int, start: int, count: int) -> list[TrainingRow]:
        """Up to `count` rows from place `start` of an epoch, counted from 0. They never run past its end."""
        return list(islice(Epochs(self, seed, epoch + 1, cursor=epoch * len(self) + start), count))


@dataclass(frozen=True)
class RowPacker:
    """A cutter of training rows. Plain documents are packed, a blank line between; records stand alone."""

    tokenizer: Tokenizer
    block: int  # the tokens in a row of plain text
    record_block: int  # the most in a row of a prompt and its response
    drop: Dropper | None = None

    def cut(self, documents: Iterable[Document]) -> Job[TrainingRows]:
        bounds, digest = array("q"), hashlib.sha256()
        size = plain_start = count = chars = 0
        with tempfile.TemporaryFile() as file:
            for document in documents:
                if document.prompt_chars:
                    entries = self._record(document)
                    bounds.extend(self._windows(plain_start, size, self.block))
                    plain_start = size + len(entries)
                    bounds.extend(self._windows(size, plain_start, self.record_block))
                else:
                    entries = self._plain(document, follows=size > plain_start)
                file.write(data := entries.tobytes())
                digest.update(data)
                size += len(entries)
                count += 1
                if (chars := chars + len(document.text)) > CHARS_BETWEEN_PAUSES:
                    chars = 0
                    yield
            bounds.extend(self._windows(plain_start, size, self.block))
            file.flush()
            stored = np.memmap(file, ENTRY, "r") if size else np.empty(0, ENTRY)
        return TrainingRows(
            stored, np.array(bounds).reshape(-1, 2), self.tokenizer.bos, count, digest.hexdigest()
        )

    def _plain(self, document: Document, *, follows: bool) -> NDArray[np.void]:
        tokenizer = self.tokenizer
        if not follows:
            return self._entries(tokenizer.encode(document.text))
        # After a word, because tokenizers spell both the gap and a first word differently at a text's start.
        ids = tokenizer.encode(f"a\n\n{document.text}")[len(tokenizer.encode("a")) :]
        gap = list(takewhile(lambda token: tokenizer.tokens[token].isspace(), ids))
        return np.concatenate(
            [np.array([(token, True) for token in gap], ENTRY), self._entries(ids[len(gap) :])]
        )

    def _record(self, document: Document) -> NDArray[np.void]:
        prompt, response = encode(document, self.tokenizer)
        response += [] if self.tokenizer.eos is None else [self.tokenizer.eos]
        entries = self._entries(prompt + response)
        entries["scored"][: len(prompt)] = False
        room = self._room(self.record_block)
        kept = max(room + 1 - len(response), (room + 1) // 2)  # of the prompt, whose oldest tokens go first
        return entries[max(0, len(prompt) - kept) :]

    def _entries(self, ids: list[int]) -> NDArray[np.void]:
        entries = np.empty(len(ids), ENTRY)
        entries["token"] = ids
        entries["scored"] = ~self.drop(ids) if self.drop else True
        return entries

    def _room(self, block: int) -> int:
        return block - len(self.tokenizer.bos)

    def _windows(self, start: int, end: int, block: int) -> Iterator[int]:
        """Each row begins with the last token of the one before, so every token is a target once."""
        room = self._room(block)
        for first in range(start, end - 1, room):
            yield from (first, min(first + room + 1, end))
