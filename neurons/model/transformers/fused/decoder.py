"""Rows that grow on a paged cache. Any number of such decoders step in one pass through the weights."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from neurons.model.backend import Places, Step, Window
from neurons.model.cores import share_cores
from neurons.model.jit.attention import PAGE
from neurons.model.transformers.fused.architectures import Architecture, architecture_of
from neurons.model.transformers.fused.cache import PagedAttention, PagedCache
from neurons.model.transformers.runner import ModelRunner, PaddedBatch
from utils.jobs import Job

CACHE_DTYPES = {"float16": torch.float16, "float32": torch.float32}
SHORT_ROW = 512  # tokens; torch's attention is quicker on longer rows, since it reads a key for many queries


class FusedRunner:
    """Takes an architecture's fused step. Only long contexts go through the model's own forward pass."""

    def __init__(self, runner: ModelRunner, architecture: Architecture, dtype: torch.dtype) -> None:
        self._runner, self._architecture, self._dtype = runner, architecture, dtype
        self.cache_bytes_per_token = runner.cache_bytes_per_token * dtype.itemsize // 4
        self.short_row = SHORT_ROW
        # Only the decoders hold the cache, so its memory goes when the last of them does.
        self._caches: weakref.WeakSet[PagedCache] = weakref.WeakSet()

    @classmethod
    def of(cls, runner: ModelRunner, cache: str | None) -> "FusedRunner | None":
        """With a cache of the dtype named, where the model and the device allow it."""
        usual = runner.device.type == "cpu" and runner.plain_cache and runner.pads
        architecture = architecture_of(runner.model) if cache and usual else None
        return cls(runner, architecture, CACHE_DTYPES[cache]) if cache and architecture else None

    def new_cache(self) -> PagedCache:
        return PagedCache(self._architecture.shape, self._dtype)

    def prefill(self, rows: Sequence[Sequence[int]]) -> Job["PagedDecoder"]:
        runner, cache = self._runner, next(iter(self._caches), None) or self.new_cache()
        self._caches.add(cache)
        decoder = PagedDecoder(self, cache, [len(row) for row in rows])
        short = {at: row for at, row in enumerate(rows) if len(row) <= self.short_row}
        long = [at for at in range(len(rows)) if at not in short]
        states: dict[int, Tensor] = {}
        for owners, _, found in self._read(decoder, short):
            states.update(zip(owners.tolist(), found, strict=True))
            yield
        for places in runner.groups([len(rows[row]) for row in long]):
            group = [long[place] for place in places]
            batch = PaddedBatch.of([rows[row] for row in group], runner.device)
            for last in runner.forward_in_chunks(batch, 1, use_cache=True):  # noqa: B007
                yield
            states.update(zip(group, last[:, 0], strict=True))
            decoder.absorb(group, batch)
        with torch.inference_mode():
            decoder.logits = runner.logits(torch.stack([states[row] for row in range(len(rows))]))
        return decoder

    def wanted_states(self, cache: PagedCache, windows: Sequence[Window]) -> Iterator[tuple[Places, Tensor]]:
        """A slice at a time, the places of the predictions that short windows want, and their states."""
        lengths, keeps, ends = np.array([(len(each.ids), each.keep, each.end) for each in windows]).T
        rows = {at: window.ids for at, window in enumerate(windows)}
        for owners, positions, states in self._read(PagedDecoder(self, cache, lengths.tolist()), rows):
            distance = lengths[owners] - positions  # from the end of the row
            wanted = distance <= keeps[owners]
            yield (ends[owners] - distance)[wanted], states[torch.from_numpy(wanted)]

    def _read(
        self, decoder: "PagedDecoder", rows: dict[int, Sequence[int]]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Tensor]]:
        """Slices of tokens: their rows, positions and states. Each steps on the pages of those before it."""
        places = [(row, position) for row, ids in rows.items() for position in range(len(ids))]
        slices = -(-len(places) // self._runner.slice_tokens)
        for some in np.array_split(places, slices) if places else ():
            tokens, pages = [], []
            for row, position in some.tolist():
                if position % PAGE == 0:
                    decoder.pages[row] = [*decoder.pages[row], decoder.cache.allocate()]
                tokens.append(rows[row][position])
                pages.append(decoder.pages[row])
            yield some[:, 0], some[:, 1], self._states(decoder.cache, pages, np.array(tokens), some[:, 1])

    @torch.inference_mode()
    def _states(
        self, cache: PagedCache, pages: list[list[int]], tokens: np.ndarray, positions: np.ndarray
    ) -> Tensor:
        share_cores()
        attend = PagedAttention(cache, pages, positions)
        return self._architecture.step(
            self._runner.model, torch.from_numpy(tokens), torch.from_numpy(positions), attend
        )

    @torch.inference_mode()
    def step(self, steps: Sequence[Step]) -> None:
        decoders = [cast(PagedDecoder, step.decoder) for step in steps]
        for decoder, step in zip(decoders, steps, strict=True):
            decoder.extend(step.keep)
        tokens = np.concatenate([step.tokens[step.keep] for step in steps], dtype=np.int64)
        positions = np.concatenate([decoder.lengths for decoder in decoders]) - 1
        pages = [row for decoder in decoders for row in decoder.pages]
        states = self._states(decoders[0].cache, pages, tokens, positions)
        parts = self._runner.logits(states).split([len(decoder.pages) for decoder in decoders])
        for decoder, logits in zip(decoders, parts, strict=True):
            decoder.logits = logits


class PagedDecoder:
    """A Decoder whose rows hold pages of a shared cache, until they end or it is dropped."""

    logits: Tensor
    resumes = True

    def __init__(self, runner: FusedRunner, cache: PagedCache, lengths: list[int]) -> None:
        self._runner, self.cache = runner, cache
        self.lengths = np.array(lengths)
        self.columns = max(lengths)
        self.pages: list[list[int]] = [[] for _ in lengths]

    def __del__(self) -> None:
        self.cache.free.extend(itertools.chain.from_iterable(self.pages))

    def step(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> None:
        self._runner.step([Step(self, tokens, keep)])

    def grow(self, capacity: int) -> None:
        """Pages are taken as they are needed."""

    @torch.inference_mode()
    def absorb(self, rows: list[int], batch: PaddedBatch) -> None:
        """Take these rows' keys and values from a batch that is padded on the left."""
        keys = torch.stack([layer.keys for layer in batch.cache.layers], 1)
        values = torch.stack([layer.values for layer in batch.cache.layers], 1)
        for at, row in enumerate(rows):
            real = slice(-self.lengths[row], None)
            self.pages[row] = self.cache.store(keys[at, :, :, real], values[at, :, :, real])

    def extend(self, keep: NDArray[np.bool_]) -> None:
        """Drop the rows that are not kept, and give each of the others room for one more token."""
        dropped = list(itertools.compress(self.pages, ~keep))
        self.pages = list(itertools.compress(self.pages, keep))
        self.cache.free.extend(itertools.chain.from_iterable(dropped))
        lengths = self.lengths[keep]
        for row in np.flatnonzero(lengths % PAGE == 0):
            self.pages[row].append(self.cache.allocate())
        self.lengths = lengths + 1
        self.columns = int(self.lengths.max())
