"""Rows that grow a token at a time, over a KV cache that is allocated ahead."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from neurons.model.language_model import Job
from neurons.model.network import Batch, Network


class RoomyLayer(DynamicLayer):
    """Writes each token in place, where transformers' own layer copies all that came before it."""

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


class Decoder:
    """`logits` [rows, vocabulary] predict each row's next token. There is room for `capacity` columns."""

    def __init__(self, network: Network, batch: Batch, slots: NDArray[np.int64], states: Tensor) -> None:
        self._network = network
        self._batch = batch
        self._slots = slots  # where each row lies in the batch
        self._predict(states)

    @property
    def columns(self) -> int:
        return self._batch.mask.shape[1]

    @staticmethod
    def prefill(network: Network, rows: Sequence[Sequence[int]], capacity: int) -> Job["Decoder"]:
        """Rows of like length go through together, so that little work is spent on padding."""
        lengths = [len(row) for row in rows]
        resumes = network.remembers and network.pads
        groups = [list(range(len(rows)))] if resumes and not network.plain_cache else network.groups(lengths)
        order = [row for group in groups for row in group]
        whole = Batch.of([rows[row] for row in order], network.device)
        states: list[Tensor] = []
        for group in groups:
            part = Batch.of([rows[row] for row in group], network.device)
            for last in network.sweep(part, 1, remember=resumes):  # noqa: B007
                yield
            if resumes:
                _absorb(whole, part, sum(map(len, states)), capacity if network.plain_cache else None)
            states.append(last[:, 0])
        return Decoder(network, whole, np.argsort(order), torch.cat(states))

    @property
    def resumes(self) -> bool:
        """Whether `step` works. A model that keeps no cache must be given its rows afresh."""
        return self._batch.cache is not None

    @torch.inference_mode()
    def step(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> None:
        """Drop the rows that are not kept, and feed each of the others its token."""
        batch, slots = self._batch, self._slots[keep]
        if not keep.all():
            # The last rows move into the gaps, so that the rest of the cache is not copied.
            sources = np.arange(len(slots))
            moved, gaps = slots >= len(slots), np.setdiff1d(sources, slots)
            sources[gaps] = slots[moved]
            slots[moved] = gaps
            index = torch.from_numpy(sources).to(batch.mask.device)
            batch.cache.reorder_cache(index)
            batch.mask = batch.mask[index]
        self._slots = slots
        ids = np.empty((len(slots), 1), np.int64)
        ids[slots, 0] = tokens[keep]
        batch.mask = torch.nn.functional.pad(batch.mask, (0, 1), value=1)
        self._predict(
            self._network.run(torch.from_numpy(ids).to(batch.mask.device), batch, remember=True)[:, 0]
        )

    @torch.inference_mode()
    def grow(self, capacity: int) -> None:
        layers = self._batch.cache.layers
        for at, layer in enumerate(layers if self._network.plain_cache else ()):
            layers[at] = RoomyLayer(layer, len(self._slots), self.columns, capacity)
            layers[at].fill(0, layer)

    @torch.inference_mode()
    def _predict(self, states: Tensor) -> None:
        self.logits = self._network.logits(states[torch.from_numpy(self._slots)])


@torch.inference_mode()
def _absorb(whole: Batch, part: Batch, start: int, capacity: int | None) -> None:
    """Make `part`'s cache the rows of `whole`'s from `start`. With no capacity, `part` has all the rows."""
    layers = part.cache.layers
    if whole.cache is None:
        whole.cache = part.cache
        if capacity is None:
            return
        rows, columns = whole.mask.shape
        whole.cache.layers = [RoomyLayer(layer, rows, columns, capacity) for layer in layers]
    for roomy, layer in zip(whole.cache.layers, layers, strict=True):
        roomy.fill(start, layer)
