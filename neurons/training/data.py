"""A run's text: which documents train, which are held out, and the rows of each."""

import functools
import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from loguru import logger
from numpy.typing import NDArray
from transformers import PreTrainedModel

from neurons.config.train import Learning, TrainDataset
from neurons.corpus.document import Document
from neurons.corpus.examples import Examples, has_target
from neurons.model.tokenizer import Tokenizer
from neurons.model.transformers.limits import window_of
from neurons.training import goldfish
from neurons.training.rows import RowPacker, TrainingRows
from protocol.errors import InputError
from utils.jobs import Job

RECORD_TOKENS = 1024
DOCUMENTS_BETWEEN_PAUSES = 2000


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
            if not allow_empty and not any(map(has_target, self._validation)):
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
        plain = RowPacker(tokenizer, block, min(max(block, RECORD_TOKENS), window))
        drop = functools.partial(goldfish.dropped, k=settings.goldfish_k, h=settings.goldfish_h)
        training_rows = yield from replace(plain, drop=drop if settings.goldfish else None).cut(training)
        rows = yield from plain.cut(validation)
        if (most := settings.validation_rows) and len(rows) > most:
            rows = replace(rows, bounds=rows.bounds[np.arange(most) * len(rows) // most])
        return TrainingData(training_rows, rows, len(self._documents) - len(keys))


def _usable(documents: Iterable[Document]) -> Iterator[Document]:
    return filter(has_target, documents)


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
