"""The interface to a language model: a vocabulary, predictions for whole rows, and rows that grow."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from neurons.model.tokenizer import Tokenizer
from protocol.errors import FailureKind, QueryError
from protocol.synapse import Context
from utils.jobs import Job, finish

Places = NDArray[np.int64]
Consumer = Callable[[Places, Tensor], None]

IMPOSSIBLE = -1e4  # a logit whose probability is 0, and whose arithmetic stays finite
LOSS_BUDGET = 0.01  # nats a token that all of a back end's speed-ups together may lose


@dataclass(frozen=True)
class Window:
    """A stretch of a row that fits the model."""

    ids: Sequence[int]
    keep: int  # predictions are wanted after this many of its last tokens
    end: int  # the place just past that of its last prediction


class Decoder(Protocol):
    """Rows that grow a token at a time."""

    logits: Tensor  # [rows, vocabulary], for each row's next token
    columns: int  # the tokens in the longest row
    resumes: bool  # whether `step` and `grow` work; if not, the rows must be prefilled afresh

    def step(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> None:
        """Drop the rows that are not kept, and feed each of the others its token."""

    def grow(self, capacity: int) -> None:
        """Make room for this many columns."""


class Step(NamedTuple):
    """A decoder, and the arguments for its next `step`."""

    decoder: Decoder
    tokens: NDArray[np.integer]
    keep: NDArray[np.bool_]


class Backend(ABC):
    """A model and its tokenizer, ready for inference on ragged rows of any length."""

    tokenizer: Tokenizer
    window: int  # the most tokens that it reads at once
    switch: int | None = None  # in a longer row than this, its positions are encoded another way
    known_ids: int  # it can be fed the ids under this
    cache_bytes_per_token: int
    state_bytes_per_row: int = 0  # recurrent state, which does not grow with the row
    device: torch.device
    precision: str  # its arithmetic, in a few words
    precision_loss: float = 0.0  # the nats a token that this loses against float32
    shares_steps: bool = False  # whether `step_together` is quicker than a step of each
    paged: bool = False  # whether a row's cache is freed as soon as it ends
    gpu_bytes: int | None = None  # what its GPUs had free once it was loaded; None on a CPU
    commit: str | None = None  # of the hub repository that it was read from
    base: str | None = None  # the model that an adapter was merged into, with its commit
    sources: Sequence[str | Path] = ()  # of its weights: commits on the hub, and files on this machine

    @abstractmethod
    def predict_windows(self, windows: list[Window], use: Consumer) -> Job[None]:
        """As `predict`, for rows that fit the window."""

    @abstractmethod
    def prefill(self, rows: Sequence[Sequence[int]], capacity: int) -> Job[Decoder]:
        """Read begun rows that fit the window and can share a cache, leaving room for `capacity` columns."""

    def shares_cache(self, shortest: int, longest: int) -> bool:
        """Whether rows of these lengths may be prefilled together."""
        return True

    def step_together(self, steps: Sequence[Step]) -> None:
        """Step several of its decoders. A back end may override this, to read its weights once for all."""
        for decoder, tokens, keep in steps:
            decoder.step(tokens, keep)

    def cache_bytes(self, rows: int, columns: int) -> int:
        return rows * (self.state_bytes_per_row + columns * self.cache_bytes_per_token)

    def feedable(self, ids: Sequence[int]) -> list[int]:
        """A tokenizer may have special tokens that were added after its model was trained."""
        return [token if token < self.known_ids else 0 for token in ids]

    @property
    def origin(self) -> list[str]:
        """Phrases that say exactly what was loaded, where its name does not."""
        facts = {"commit": self.commit, "base": self.base}
        return [f"{name} {value}" for name, value in facts.items() if value]

    @cached_property
    def fingerprint(self) -> str:
        """Its commit, or the SHA-256 of its file of weights. Of several, the SHA-256 of those, one a line."""
        marks = [source if isinstance(source, str) else _sha256(source) for source in self.sources]
        lines = "".join(f"{mark}\n" for mark in marks)
        return hashlib.sha256(lines.encode()).hexdigest() if len(marks) > 1 else lines.strip()

    def begin(self, ids: Sequence[int]) -> list[int]:
        """`ids` as the model expects them: after its BOS, and never empty."""
        return [*self.tokenizer.bos, *ids] or [self.tokenizer.start]

    def read(self, context: Context) -> list[int]:
        """A scored row's context, begun."""
        if isinstance(context, str):
            return self.begin(self.tokenizer.encode(context))
        return self.tokenizer.chat.context(context, self.window) or self.begin([])

    def newest(self, row: Sequence[int], limit: int) -> list[int]:
        """A begun row, with its oldest tokens dropped until it has at most `limit`. The BOS stays."""
        bos = self.tokenizer.bos
        return list(row) if len(row) <= limit else [*bos, *row[len(row) - limit + len(bos) :]]

    def slide(self, row: Sequence[int], window: int) -> list[int]:
        """What is kept of a row that outgrows the window: its newer half, so as to be read seldom."""
        return self.newest(row, max(window // 2, len(self.tokenizer.bos)) + 1)

    def predict(self, rows: Sequence[Sequence[int]], keeps: Sequence[int], use: Consumer) -> Job[None]:
        """Make the logits that follow the last `keeps[r]` tokens of each begun row, a chunk at a time.

        These predictions are numbered in order, row after row. `use(places, logits)` gets some of those
        numbers, and their logits [n, vocabulary] to use up. It may get a place twice.
        """
        return self.predict_windows(list(self._windows(rows, keeps)), use)

    def token_losses(self, contexts: Sequence[list[int]], targets: Sequence[list[int]]) -> list[np.ndarray]:
        """The nats of each target token, given its row's context and the targets before it."""
        return finish(self._losses([self.begin(context) for context in contexts], targets))

    def choice_losses(self, context: list[int], choices: Sequence[list[int]]) -> Job[list[np.ndarray]]:
        """The nats of each token of each choice, after one begun context."""
        return self._losses([context] * len(choices), choices)

    def _losses(self, contexts: Sequence[list[int]], targets: Sequence[list[int]]) -> Job[list[np.ndarray]]:
        """Rows that are fed the same tokens, as single letters are, go through the model once."""
        fed = [
            (*context, *self.feedable(target[:-1])) for context, target in zip(contexts, targets, strict=True)
        ]
        readers: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for at, target in enumerate(targets):
            readers.setdefault((fed[at], len(target)), []).append(at)
        asked = [(rows, place) for (_, keep), rows in readers.items() for place in range(keep)]
        losses = [np.empty(len(target), np.float32) for target in targets]

        def use(places: Places, logits: Tensor) -> None:
            for (rows, at), nats in zip(
                (asked[p] for p in places), -logits.log_softmax(-1).cpu().numpy(), strict=True
            ):
                for row in rows:
                    losses[row][at] = nats[targets[row][at]]

        yield from self.predict([row for row, _ in readers], [keep for _, keep in readers], use)
        return losses

    def _windows(self, rows: Sequence[Sequence[int]], keeps: Sequence[int]) -> Iterator[Window]:
        """What a stream sees of each row: a window's worth at its first prediction, and then it slides."""
        for row, keep, end in zip(rows, keeps, np.cumsum(keeps).tolist(), strict=True):
            read = len(row) - keep + 1
            seen = self.newest(row[:read], self.window)
            while read <= len(row):
                limit = self.switch if self.switch and len(seen) <= self.switch < self.window else self.window
                more = row[read : read + limit - len(seen)]
                seen, read = [*seen, *more], read + len(more)
                yield Window(seen, len(more) + 1, end - (len(row) - read))
                seen, read = [*seen, *row[read : read + 1]], read + 1
                seen = self.slide(seen, self.window) if len(seen) > self.window else seen


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise QueryError(FailureKind.NAN, "the model's output holds NaN or infinity")
