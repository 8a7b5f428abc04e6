"""What the scheduler runs: sequences, the requests that own them, and the batches that cache them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from neurons.model.backend import Backend, Decoder, Step

PAGED_ROWS = 16  # in a batch, where batches share a pass anyway; so no more is dropped than need be
RAGGED_TOKENS = 256  # beyond this and twice the shortest, padding costs more than another batch


@dataclass(eq=False)
class Sequence:
    """A row that grows. It keeps its tokens, so it loses nothing when it is dropped from the cache."""

    request: "Request"
    tokens: list[int]  # those that the model sees
    logits: Tensor | None = None  # for the next token; None until the model has read the last
    batch: "Batch | None" = None

    def append(self, token: int) -> bool:
        """True if it has outgrown the window, and lost sight of its oldest tokens."""
        self.tokens.append(token)
        self.logits = None
        if outgrown := len(self.tokens) > self.request.window:
            self.tokens, self.batch = self.request.model.slide(self.tokens, self.request.window), None
        return outgrown


class Request(ABC):
    """Sequences that advance in step: a generation samples its tokens, and a stream is supplied with them."""

    turn = 0  # among equal ranks, the lowest goes first
    last_pass = -math.inf

    def __init__(self, model: Backend, rank: float, window: int) -> None:
        self.model, self.rank, self.window = model, rank, window
        self.sequences: list[Sequence] = []  # those that have not ended

    @property
    def priority(self) -> tuple[float, int]:
        return self.rank, -self.turn

    @property
    def unread(self) -> list[Sequence]:
        """The sequences that wait to be read whole."""
        return [each for each in self.sequences if each.batch is None and each.logits is None]

    @property
    def is_predicted(self) -> bool:
        return all(each.logits is not None for each in self.sequences)

    @property
    @abstractmethod
    def tokens_left(self) -> int:
        """The most that a sequence may yet grow by."""

    @abstractmethod
    def predicted(self) -> None:
        """Every sequence has its logits."""

    @abstractmethod
    def fail(self, error: Exception) -> None: ...

    def end(self, sequences: list[Sequence] | None = None) -> None:
        """End these sequences, or all."""
        ended = set(self.sequences if sequences is None else sequences)
        self.sequences = [each for each in self.sequences if each not in ended]
        for sequence in ended:
            sequence.batch = sequence.logits = None


@dataclass(eq=False)
class Batch:
    """Sequences that share a decoder: rows of one stream, or several generations."""

    model: Backend
    sequences: list[Sequence] = field(default_factory=list)  # one for each of the decoder's rows
    rows: int = 0  # that its cache is set aside for
    capacity: int = 0
    decoder: Decoder | None = None  # None while it is being read
    last_pass: int = 0

    @property
    def live(self) -> list[Sequence]:
        return [each for each in self.sequences if each.batch is self]

    @property
    def owner(self) -> Request:
        return max((each.request for each in self.live), key=lambda request: request.priority)

    @property
    def is_ready(self) -> bool:
        """Whether it can step: each sequence has a token that the cache lacks."""
        return self.decoder is not None and {each.logits is None for each in self.live} == {True}

    @property
    def size(self) -> int:
        return self.model.cache_bytes(self.rows, self.capacity)

    def takes(self, sequence: Sequence) -> bool:
        lengths = [len(each.tokens) for each in (*self.sequences, sequence)]
        is_full = self.model.paged and self.rows == PAGED_ROWS
        is_ragged = self.rows >= PAGED_ROWS and max(lengths) > 2 * min(lengths) + RAGGED_TOKENS
        return not (is_full or is_ragged) and self.model.shares_cache(min(lengths), max(lengths))

    def next_step(self) -> Step:
        assert self.decoder
        tokens = np.array([each.tokens[-1] for each in self.sequences])
        keep = np.array([each.batch is self for each in self.sequences])
        self.sequences = self.live
        if self.model.paged:  # a row that ends gives its pages back
            self.rows = len(self.sequences)
        return Step(self.decoder, tokens, keep)

    def drop(self) -> None:
        """Give up the cache. Its sequences will be read again whole."""
        for sequence in self.live:
            sequence.batch = None
        self.decoder, self.rows = None, 0
