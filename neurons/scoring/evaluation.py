"""Bits per byte: what it costs a model to write a corpus down, comparable across tokenizers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from neurons.corpus.document import Document
from neurons.corpus.examples import Examples, encode, has_target
from neurons.model.backend import Backend
from neurons.model.tokenizer import Tokenizer
from protocol.errors import InputError
from protocol.vocab.segment import LACKING, LACKING_BITS
from utils.progress import ProgressBar

DOCUMENTS_AT_ONCE = 32


@dataclass(frozen=True)
class Cost:
    """The code length of a document, or of its response if it has a prompt."""

    bytes: int
    tokens: int
    nats: float  # of its tokens
    lacking: int = 0  # the bytes that no token covers

    @property
    def bpb(self) -> float | None:
        return (self.nats / math.log(2) + LACKING_BITS * self.lacking) / self.bytes if self.bytes else None

    @property
    def loss(self) -> float | None:
        return self.nats / self.tokens if self.tokens else None

    def report(self) -> dict[str, float | None]:
        counts = {"bytes": self.bytes, "tokens": self.tokens, "lacking_bytes": self.lacking}
        return {"bpb": self.bpb, "loss": self.loss, **counts}

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.bytes + other.bytes,
            self.tokens + other.tokens,
            self.nats + other.nats,
            self.lacking + other.lacking,
        )


NOTHING = Cost(0, 0, 0.0)


def response_losses(model: Backend, rows: Sequence[tuple[list[int], list[int]]]) -> list[NDArray[np.float32]]:
    """The nats of each token of each (prompt, response) row's response."""
    losses = model.token_losses([prompt for prompt, _ in rows], [response for _, response in rows])
    if not all(np.isfinite(row).all() for row in losses):
        raise InputError("the model's predictions are not finite. Its weights may hold NaN.")
    return losses


def costs(model: Backend, documents: Examples) -> Iterator[Cost]:
    """One for each document, in order. One with nothing to predict never reaches the model."""
    rest, done = iter(documents), 0
    with ProgressBar(len(documents)) as bar:
        while group := list(islice(rest, DOCUMENTS_AT_ONCE)):
            found = iter(document_costs(model, list(filter(has_target, group))))
            yield from (next(found) if has_target(document) else NOTHING for document in group)
            done += len(group)
            bar.update(done, f"Document {done:,}/{len(documents):,}")


def document_costs(model: Backend, documents: Sequence[Document]) -> list[Cost]:
    rows = [_lossless(document, model.tokenizer) for document in documents]
    covered = [(prompt, [token for token in response if token != LACKING]) for prompt, response in rows]
    found = []
    for document, (_, response), nats in zip(documents, rows, response_losses(model, covered), strict=True):
        size = len(document.text[document.prompt_chars :].encode())
        found.append(Cost(size, len(nats), float(nats.sum(dtype=np.float64)), response.count(LACKING)))
    return found


def _lossless(document: Document, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The prompt's tokens and the response's: the tokenizer's own if they spell it, or else a validator's."""
    prompt, response = encode(document, tokenizer)
    if tokenizer.spells(prompt + response, document.text):
        return prompt, response
    context, span = document.text[: document.prompt_chars], document.text[document.prompt_chars :]
    return tokenizer.encode(context), [piece.token for piece in tokenizer.cut(context, span)]
