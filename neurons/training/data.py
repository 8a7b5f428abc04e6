"""A run's text: which documents train and which are held out, tokenised once and cut into rows."""

import functools
import hashlib
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import cast

import numpy as np
from loguru import logger
from numpy.typing import NDArray
from transformers import PreTrainedModel

from neurons.config.train import Learning, TrainDataset
from neurons.corpus.document import Document
from neurons.corpus.examples import Examples, encode
from neurons.model.tokenizer import Tokenizer
from neurons.model.transformers.traits import window_of
from neurons.sampling.row import response_row, responses
from neurons.training.losses import TrainingRow, dropped
from protocol.errors import InputError
from protocol.synapse import Message
from protocol.vocab.segment import LACKING
from utils.jobs import Job
from utils.shuffle import Epochs

RECORD_TOKENS = 1024
DOCUMENTS_BETWEEN_PAUSES = 2000

ENTRY = np.dtype([("token", "<u4"), ("scored", "?")])
CHARS_BETWEEN_PAUSES = 100_000
Dropper = Callable[[list[int]], NDArray[np.bool_]]


@dataclass(frozen=True)
class TrainingRows:
    entries: NDArray[np.void]  # of ENTRY
    bounds: NDArray[np.int64]  # [rows, 3]: two places in `entries`, and whether the BOS goes first
    bos: list[int]
    documents: int
    digest: str  # of the tokens and their marks, so it is the same however the text was stored

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, index: int) -> TrainingRow:
        start, end, begun = self.bounds[index].tolist()
        part, bos = self.entries[start:end], np.array(self.bos * begun, np.uint32)
        scored = np.concatenate([np.zeros(len(bos) + 1, np.bool_), part["scored"][1:]])
        return TrainingRow(np.concatenate([bos, part["token"]]), scored)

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
    window: int
    drop: Dropper | None = None

    def cut(self, documents: Iterable[Document]) -> Job[TrainingRows]:
        bounds, digest = array("q"), hashlib.sha256()
        size = plain_start = count = chars = 0
        with tempfile.TemporaryFile() as file:
            for document in documents:
                stands_alone = bool(document.turns or document.prompt_chars)
                for entries in self._parts(document, follows=size > plain_start):
                    if stands_alone:
                        bounds.extend(self._windows(plain_start, size, self.block))
                        plain_start = size + len(entries)
                        bounds.extend(
                            self._windows(size, plain_start, self.record_block, begun=not document.turns)
                        )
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
            stored, np.array(bounds).reshape(-1, 3), self.tokenizer.bos, count, digest.hexdigest()
        )

    def _parts(self, document: Document, *, follows: bool) -> Iterable[NDArray[np.void]]:
        if document.turns:
            return self._conversation(document)
        return [self._record(document) if document.prompt_chars else self._plain(document, follows=follows)]

    def _conversation(self, document: Document) -> Iterator[NDArray[np.void]]:
        """The tokens that are scored, after what a server would read. Answers share a row where they can."""
        held = np.empty(0, ENTRY)
        for row in (response_row(document, start) for start in responses(document)):
            context = self.tokenizer.chat.context(cast(tuple[Message, ...], row.context), self.window)
            answer = [token for token, _ in self.tokenizer.cut(*row.target) if token != LACKING]
            entries = self._answered(context, answer, self.record_block)
            if np.array_equal(entries["token"][: len(held)], held["token"]) and len(held) <= len(context):
                entries[: len(held)] = held
            else:
                yield held
            held = entries
        yield held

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
        return self._answered(prompt, response, self.record_block - len(self.tokenizer.bos))

    def _answered(self, prompt: list[int], response: list[int], room: int) -> NDArray[np.void]:
        entries = self._entries(prompt + response)
        entries["scored"][: len(prompt)] = False
        kept = max(room + 1 - len(response), (room + 1) // 2)  # of the prompt, whose oldest tokens go first
        return entries[max(0, len(prompt) - kept) :]

    def _entries(self, ids: list[int]) -> NDArray[np.void]:
        entries = np.empty(len(ids), ENTRY)
        entries["token"] = ids
        entries["scored"] = ~self.drop(ids) if self.drop else True
        return entries

    def _windows(self, start: int, end: int, block: int, *, begun: bool = True) -> Iterator[int]:
        """Each row begins with the last token of the one before, so every token is a target once."""
        room = block - len(self.tokenizer.bos) * begun
        for first in range(start, end - 1, room):
            yield from (first, min(first + room + 1, end), begun)


@dataclass(frozen=True)
class TrainingData:
    training: TrainingRows
    validation: TrainingRows
    skipped_documents: int  # those with nothing to predict


class TrainingText:
    """A run's documents. Opening them checks the user's input, and needs no model."""

    def __init__(self, dataset: TrainDataset, settings: Learning, *, allow_empty: bool = False) -> None:
        if not dataset.path:
            raise InputError("there is no text to train on. Give it with --dataset.path.")
        self._settings, self._block = settings, dataset.block_size
        self._documents = Examples(dataset, allow_empty=allow_empty)
        self._validation: Iterable[Document] = ()
        if settings.validation_path:
            elsewhere = dataset.model_copy(update={"path": [settings.validation_path]})
            self._validation = Examples(elsewhere, allow_empty=allow_empty)
            if not allow_empty and not any(map(responses, self._validation)):
                raise InputError("no document in --train.validation_path has a response to predict.")
        keys = map(_key, _usable(self._documents))
        first = next(keys, None)
        if first is None and not allow_empty:
            raise InputError("no document in --dataset.path has a response to learn.")
        if first is not None and settings.validation_split and all(key == first for key in keys):
            raise InputError(
                "there is only one document, so none can be held out. Put blank lines between documents, "
                "or give --train.validation_path."
            )

    def prepare(self, model: PreTrainedModel, tokenizer: Tokenizer) -> Job[TrainingData]:
        settings, window = self._settings, window_of(model)
        keys = yield from _keys(self._documents)
        if settings.validation_split:
            held = _held_out(keys, settings.validation_split)
            training = (doc for doc, out in zip(_usable(self._documents), held, strict=True) if not out)
            validation: Iterable[Document] = (
                doc for doc, out in zip(_usable(self._documents), held, strict=True) if out
            )
        else:
            training, validation = (doc for doc in _usable(self._documents)), _usable(self._validation)
            if both := int(np.isin((yield from _keys(self._validation)), keys).sum()):
                logger.warning(f"{both:,} of the validation documents are in the training text too.")
        block = min(self._block, window)
        plain = RowPacker(tokenizer, block, min(max(block, RECORD_TOKENS), window), window)
        drop = functools.partial(dropped, k=settings.goldfish_k, h=settings.goldfish_h)
        training_rows = yield from replace(plain, drop=drop if settings.goldfish else None).cut(training)
        rows = yield from plain.cut(validation)
        if (most := settings.validation_rows) and len(rows) > most:
            rows = replace(rows, bounds=rows.bounds[np.arange(most) * len(rows) // most])
        return TrainingData(training_rows, rows, len(self._documents) - len(keys))


def _usable(documents: Iterable[Document]) -> Iterator[Document]:
    return filter(responses, documents)


def _key(document: Document) -> int:
    return int.from_bytes(hashlib.blake2b(document.text.encode(), digest_size=8).digest())


def _keys(documents: Iterable[Document]) -> Job[NDArray[np.uint64]]:
    keys = array("Q")
    for document in _usable(documents):
        keys.append(_key(document))
        if len(keys) % DOCUMENTS_BETWEEN_PAUSES == 0:
            yield
    return np.array(keys, np.uint64)


def _held_out(keys: NDArray[np.uint64], share: float) -> NDArray[np.bool_]:
    """The documents whose text hashes lowest. So copies stay together, whatever the seed and the order."""
    distinct = np.unique(keys)
    count = min(max(1, round(share * len(distinct))), len(distinct) - 1)
    return np.isin(keys, distinct[:count])
