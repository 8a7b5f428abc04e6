"""A paged KV cache, and attention over it that reads no padding and repeats no keys."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neurons.model.jit.attention import PAGE, Shape, attention_kernel
from neurons.model.jit.compiler import floats

FIRST_PAGES = 256  # memory that is never written costs nothing


class PagedCache:
    """Keys and values of any number of rows, each of which holds a list of pages.

    For each kv head a page has a block of keys, [head size, PAGE], and one of values, [PAGE, head size].
    """

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        self.shape = shape
        self.blocks = torch.empty(shape.layers, 0, 2, shape.kv_heads, shape.head_size * PAGE, dtype=dtype)
        self.free: list[int] = []
        self._made = 0

    def allocate(self) -> int:
        return self.free.pop() if self.free else self._make()

    def store(self, keys: Tensor, values: Tensor) -> list[int]:
        """Copy in one row's [layers, kv heads, tokens, head size], and give its pages."""
        pages = []
        for some_keys, some_values in zip(keys.split(PAGE, 2), values.split(PAGE, 2), strict=True):
            pages.append(self.allocate())
            key_blocks, value_blocks = self.blocks[:, pages[-1]].unbind(1)
            tokens = some_keys.shape[2]
            key_blocks.unflatten(2, (-1, PAGE)).mT[:, :, :tokens] = some_keys
            value_blocks.unflatten(2, (PAGE, -1))[:, :, :tokens] = some_values
        return pages

    @torch.inference_mode()
    def _make(self) -> int:
        layers, pages, *rest = self.blocks.shape
        if self._made == pages:
            larger = self.blocks.new_empty(layers, max(FIRST_PAGES, 2 * pages), *rest)
            larger[:, :pages] = self.blocks
            self.blocks = larger
        self._made += 1
        return self._made - 1


class PagedAttention:
    """One step's attention, for one new token a row at `positions`. Its table of pages serves every layer."""

    def __init__(self, cache: PagedCache, pages: Sequence[list[int]], positions: np.ndarray) -> None:
        self.shape, self._layers = cache.shape, cache.blocks.unbind()
        self._kernel = attention_kernel(cache.shape, cache.blocks.dtype)
        counts = positions // PAGE + 1
        table = np.zeros((len(pages), counts.max()), np.int64)
        table[np.arange(counts.max()) < counts[:, None]] = list(itertools.chain.from_iterable(pages))
        self._places = torch.tensor(positions, dtype=torch.int64), torch.from_numpy(table), table.shape[1]

    def __call__(self, layer: int, joined: Tensor) -> Tensor:
        """From scaled queries, keys and values, [rows, all their heads, head size], to [rows, width]."""
        shape, rows = self.shape, self._places[0].shape[0]
        joined = floats(joined, rows, shape.all_heads, shape.head_size)
        result = joined.new_zeros(rows, shape.heads * shape.head_size)
        self._kernel(joined, rows, self._layers[layer], *self._places, result)
        return result
