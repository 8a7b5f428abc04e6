"""Bits per byte: what it costs a model to write a corpus down, comparable across tokenizers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from neurons.corpus.document import Document
from neurons.model.language_model import LanguageModel
from neurons.training.continuations import token_losses
from neurons.training.documents import Documents, encode, has_target
from neurons.training.pace import Pace
from protocol.errors import InputError

DOCUMENTS_AT_ONCE = 32


@dataclass(frozen=True)
class Cost:
    """Of a document, or of its response if it has a prompt."""

    bytes: int
    tokens: int
    nats: float

    @property
    def bpb(self) -> float | None:
        return self.nats / math.log(2) / self.bytes if self.tokens else None

    @property
    def loss(self) -> float | None:
        return self.nats / self.tokens if self.tokens else None

    def report(self) -> dict[str, float | None]:
        return {"bpb": self.bpb, "loss": self.loss, "bytes": self.bytes, "tokens": self.tokens}

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.bytes + other.bytes, self.tokens + other.tokens, self.nats + other.nats)


NOTHING = Cost(0, 0, 0.0)


def response_losses(model: LanguageModel, documents: Sequence[Document]) -> list[NDArray[np.float32]]:
    """The nats of each token that follows each document's prompt."""
    pairs = [encode(document, model.tokenizer) for document in documents]
    losses = token_losses(model, [prompt for prompt, _ in pairs], [response for _, response in pairs])
    if not all(np.isfinite(row).all() for row in losses):
        raise InputError("the model's predictions are not finite. Its weights may hold NaN.")
    return losses


def costs(model: LanguageModel, documents: Documents) -> Iterator[Cost]:
    """One for each document, in order. One with nothing to predict never reaches the model."""
    pace, rest, done = Pace(0, len(documents)), iter(documents), 0
    while group := list(islice(rest, DOCUMENTS_AT_ONCE)):
        losses = iter(response_losses(model, list(filter(has_target, group))))
        for document in group:
            if has_target(document) and len(nats := next(losses)):
                size = len(document.text[document.prompt_chars :].encode())
                yield Cost(size, len(nats), float(nats.sum(dtype=np.float64)))
            else:
                yield NOTHING
        if left := pace.due(done := done + len(group)):
            logger.info(f"Document {done:,}/{len(documents):,}, {left}")
