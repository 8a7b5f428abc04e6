"""Rows that grow a token at a time, over a KV cache that is allocated ahead."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from neurons.model.transformers.runner import ModelRunner, PaddedBatch
from utils.jobs import Job


class PreallocatedCacheLayer(DynamicLayer):
    """A cache layer that writes each token in place, where transformers' own copies all before it."""

    def __init__(self, like: Any, rows: int, columns: int, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stores = [t.new_empty(rows, t.shape[1], capacity, t.shape[3]) for t in (like.keys, like.values)]
        self.is_initialized = True
        self.device = like.keys.device
        self._show(rows, columns)

    def _show(self, rows: int, columns: int) -> None:
        self._rows, self._columns = rows, columns
        self.keys, self.values = (store[:rows, :, :columns] for store in self._stores)

    def fill(self, start: int, layer: Any) -> None:
        """Copy another layer's rows in from row `start`, padded on the left."""
        for store, part in zip(self._stores, (layer.keys, layer.values), strict=True):
            rows, padding = store[start : start + len(part)], self._columns - part.shape[2]
            rows[:, :, :padding] = 0  # masked, but a NaN left in the memory would still spread
            rows[:, :, padding : self._columns] = part

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self._columns
        self._show(self._rows, start + key_states.shape[2])
        assert self.keys is not None and self.values is not None
        self.keys[:, :, start:] = key_states
        self.values[:, :, start:] = value_states
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Keep these rows. Each must stay where it is, or come from past the last one kept."""
        for slot, source in enumerate(beam_idx.tolist()):
            for store in self._stores if slot != source else ():
                store[slot, :, : self._columns] = store[source, :, : self._columns]
        self._show(len(beam_idx), self._columns)


class CachedDecoder:
    """A Decoder over a transformers cache."""

    def __init__(
        self, runner: ModelRunner, batch: PaddedBatch, slots: NDArray[np.int64], states: Tensor
    ) -> None:
        self.runner, self.batch = runner, batch
        batch.mask = batch.mask.cpu()  # where reading it does not wait for a GPU
        self.slots = slots  # where each row lies in the batch
        self._predict(states)

    @classmethod
    def prefill(cls, runner: ModelRunner, rows: Sequence[Sequence[int]], capacity: int) -> Job[Self]:
        """Rows of like length go through together, so that little work is spent on padding."""
        lengths = [len(row) for row in rows]
        resumes = runner.has_cache
        groups = [list(range(len(rows)))] if resumes and not runner.plain_cache else runner.groups(lengths)
        order = [row for group in groups for row in group]
        whole = PaddedBatch.of([rows[row] for row in order], runner.device)
        states: list[Tensor] = []
        for group in groups:
            part = PaddedBatch.of([rows[row] for row in group], runner.device)
            for last in runner.forward_in_chunks(part, 1, use_cache=resumes):  # noqa: B007
                yield
            if resumes:
                _absorb(whole, part, sum(map(len, states)), capacity if runner.plain_cache else None)
            states.append(last[:, 0])
        return cls(runner, whole, np.argsort(order), torch.cat(states))

    @torch.inference_mode()
    def step(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> None:
        ids = self.extend(tokens, keep).to(self.runner.device)
        self._predict(self.runner.run(ids, self.batch, use_cache=True)[:, 0])

    def extend(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> Tensor:
        """Drop the rows that are not kept. Gives the others' tokens in the batch's order, [rows, 1]."""
        batch, slots = self.batch, self.slots[keep]
        if not keep.all():
            # The last rows move into the gaps, so that the rest of the cache is not copied.
            sources = np.arange(len(slots))
            moved, gaps = slots >= len(slots), np.setdiff1d(sources, slots)
            sources[gaps] = slots[moved]
            slots[moved] = gaps
            batch.cache.reorder_cache(torch.from_numpy(sources).to(self.runner.device))
            batch.mask = batch.mask[sources]
        self.slots = slots
        ids = np.empty((len(slots), 1), np.int64)
        ids[slots, 0] = tokens[keep]
        batch.mask = torch.nn.functional.pad(batch.mask, (0, 1), value=1)
        return torch.from_numpy(ids)

    @torch.inference_mode()
    def grow(self, capacity: int) -> None:
        layers = self.batch.cache.layers if self.runner.plain_cache else []
        for at, layer in enumerate(layers):
            layers[at] = PreallocatedCacheLayer(layer, len(self.slots), self.columns, capacity)
            layers[at].fill(0, layer)

    @torch.inference_mode()
    def _predict(self, states: Tensor) -> None:
        batch, switch = self.batch, self.runner.switch
        self.columns = batch.mask.shape[1]
        # A cache that was made before the switch is of no use after it.
        self.resumes = batch.cache is not None and (switch is None or switch not in batch.mask.sum(1))
        self.resumes &= len(batch.mask) == 1 or self.runner.pads_to(self.columns + 1)
        self.logits = self.runner.logits(states[torch.from_numpy(self.slots)])


@torch.inference_mode()
def _absorb(whole: PaddedBatch, part: PaddedBatch, start: int, capacity: int | None) -> None:
    """Make `part`'s cache the rows of `whole`'s from `start`. With no capacity, `part` has all the rows."""
    if capacity is None:
        whole.cache = part.cache
        return
    layers = part.cache.layers
    if whole.cache is None:
        whole.cache = part.cache
        rows, columns = whole.mask.shape
        whole.cache.layers = [PreallocatedCacheLayer(layer, rows, columns, capacity) for layer in layers]
    for own, layer in zip(whole.cache.layers, layers, strict=True):
        own.fill(start, layer)
