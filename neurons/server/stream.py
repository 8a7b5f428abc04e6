"""The server's side of TextCausalLMStream: predictions in its own tokens, a bucket and then a place."""

from collections.abc import Sequence
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from neurons.model.backend import IMPOSSIBLE, Backend, Decoder, Step
from neurons.server.topk_replies import require_finite
from protocol.errors import FailureKind, QueryError
from utils.jobs import Job

HEADROOM = 64  # tokens of cache set aside for each row's span, at first and each time it runs out


class CacheBudget:
    """The bytes of KV cache that all open streams together may hold."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.streams: WeakSet[ServerStream] = WeakSet()

    @property
    def free(self) -> int:
        return self.limit - sum(stream.reserved for stream in self.streams)


class ServerStream:
    def __init__(self, model: Backend, budget: CacheBudget, rows: Sequence[Sequence[int]]) -> None:
        self._model = model
        self._budget = budget
        self._rows = [model.newest(model.begin(row), model.window) for row in rows]
        self._decoder: Decoder | None = None
        self._capacity = self.reserved = 0
        if not self._reserve(max(map(len, self._rows)) + HEADROOM):
            raise QueryError(
                FailureKind.BUSY,
                f"the stream would pass the {budget.limit >> 20:,} MiB that open streams may cache",
            )
        budget.streams.add(self)

    def prefill(self) -> Job[None]:
        self._decoder = None
        self._decoder = yield from self._model.prefill(self._rows, self._capacity)
        self.read()

    def buckets(self) -> NDArray[np.float16]:
        """The log-probability of each bucket: [live rows, buckets]."""
        return _halves(self._totals.log_softmax(-1))

    def within(self, buckets: NDArray[np.integer]) -> NDArray[np.float16]:
        """The log-probability of each place, given each row's bucket: [live rows, width]."""
        vocabulary = self._model.tokenizer.vocabulary
        ids = torch.from_numpy(
            buckets.astype(np.int64)[:, None] * vocabulary.width + np.arange(vocabulary.width)
        )
        ids = ids.to(self._logits.device)
        logits = self._logits.gather(1, ids.clamp_max(len(vocabulary.tokens) - 1))
        logits = logits.nan_to_num(neginf=IMPOSSIBLE).masked_fill(ids >= len(vocabulary.tokens), -torch.inf)
        return _halves(logits.log_softmax(-1))

    def advance(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> Job[None]:
        """Drop the rows that are not kept, and feed each of the others its token."""
        if step := self.feed(tokens, keep):
            step.decoder.step(step.tokens, step.keep)
            self.read()
        else:
            yield from self.prefill()

    def feed(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> Step | None:
        """The first half of `advance`. Take the step and then `read`; or, if there is none, `prefill`."""
        decoder = self._decoder
        assert decoder is not None, "the stream is closed"
        # A tokenizer may have special tokens that were added after its model was trained.
        tokens = np.where(tokens < self._model.known_ids, tokens, 0)
        if decoder.columns >= self._capacity and self._reserve(self._capacity + HEADROOM) and decoder.resumes:
            decoder.grow(self._capacity)
        self._rows = [[*self._rows[row], int(tokens[row])] for row in np.flatnonzero(keep)]
        if decoder.resumes and decoder.columns < self._capacity:
            return Step(decoder, tokens, keep)
        if decoder.columns >= self._capacity:
            # Dropping half at once pays for the new prefill over many tokens.
            nearly_full, half = self._capacity * 3 // 4, max(2, self._capacity // 2)
            self._rows = [
                self._model.newest(row, half) if len(row) > nearly_full else row for row in self._rows
            ]
        return None

    def close(self) -> None:
        self._decoder = None
        self._logits = self._totals = torch.empty(0)
        self.reserved = 0

    def _reserve(self, capacity: int) -> bool:
        """Take room for more columns, if the window and the budget have it."""
        capacity = min(capacity, self._model.window)
        row = capacity * self._model.cache_bytes_per_token + self._model.state_bytes_per_row
        needed = len(self._rows) * row
        if capacity == self._capacity or needed - self.reserved > self._budget.free:
            return False
        self._capacity, self.reserved = capacity, needed
        return True

    @torch.inference_mode()
    def read(self) -> None:
        """Take the decoder's newest prediction."""
        assert self._decoder is not None, "the stream is closed"
        vocabulary = self._model.tokenizer.vocabulary
        self._logits = self._decoder.logits
        shares = self._logits.softmax(-1)
        whole = (vocabulary.buckets - 1) * vocabulary.width
        sums = [
            shares[:, :whole].unflatten(1, (-1, vocabulary.width)).sum(-1),
            shares[:, whole:].sum(-1, True),
        ]
        self._totals = torch.cat(sums, 1).clamp_min(1e-37).log()
        require_finite(self._totals)


def _halves(values: torch.Tensor) -> NDArray[np.float16]:
    return values.half().cpu().numpy()
