"""Any number of cached decoders in one step, for GPUs: one pass through the weights, in one of a few shapes.

MPS keeps a compiled graph for each shape that it has met, so a batch is padded in both rows and columns.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from neurons.model.backend import LOSS_BUDGET, Step
from neurons.model.transformers.decoder import CachedDecoder, PreallocatedCacheLayer
from neurons.model.transformers.probe import MISFITS, Probe
from neurons.model.transformers.runner import ModelRunner, PaddedBatch
from utils.jobs import finish

LEAST_COLUMNS = 64


class JoinedDecoder(CachedDecoder):
    def step(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> None:
        step_joined([Step(self, tokens, keep)])


class JoinedCacheLayer(DynamicLayer):
    """The same layer of several caches, which the model sees as one batch that is padded on the left."""

    def __init__(self, parts: Sequence[Any], columns: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._parts, self._columns = parts, columns

    def get_seq_length(self) -> int:
        return self._columns - 1

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = (
            t.new_zeros(*t.shape[:2], self._columns, t.shape[3]) for t in (key_states, value_states)
        )
        rows = slice(0)
        for part in self._parts:
            rows = slice(rows.stop, rows.stop + len(part.keys))
            for whole, own in zip(
                (keys, values), part.update(key_states[rows], value_states[rows]), strict=True
            ):
                whole[rows, :, -own.shape[2] :] = own
        return keys, values


def can_join(runner: ModelRunner, ids: Sequence[int]) -> bool:
    """Whether the model's predictions for `ids` stay as they are under such steps."""
    if not (runner.has_cache and runner.pads_to(runner.window)) or runner.switch:
        return False
    prefill = partial(JoinedDecoder.prefill, runner, capacity=min(len(ids), runner.window))
    with suppress(*MISFITS):
        layers = finish(prefill([ids[:1]])).batch.cache.layers
        keys_alone = {*map(type, layers)} <= {PreallocatedCacheLayer, DynamicLayer, DynamicSlidingWindowLayer}
        return keys_alone and Probe(runner, ids).decoding_loss(prefill) < LOSS_BUDGET
    return False


@torch.inference_mode()
def step_joined(steps: Sequence[Step]) -> None:
    decoders = [cast(JoinedDecoder, step.decoder) for step in steps]
    ids = {each: each.extend(step.tokens, step.keep) for each, step in zip(decoders, steps, strict=True)}
    for group in _groups(decoders):
        runner, counts = group[0].runner, [len(ids[each]) for each in group]
        spare = round_up(sum(counts)) - sum(counts)
        columns = min(max(LEAST_COLUMNS, round_up(group[0].columns + 1)), runner.window)
        masks = [each.batch.mask for each in group] + [torch.ones(spare, 1, dtype=torch.long)]
        batch = PaddedBatch(
            pad(torch.cat([ids[each] for each in group]), (0, 0, 0, spare)).to(runner.device),
            torch.cat([pad(mask, (columns - mask.shape[1], 0)) for mask in masks]),
            copy.copy(group[0].batch.cache),
        )
        layers = zip(*(each.batch.cache.layers for each in group), strict=True)
        batch.cache.layers = [JoinedCacheLayer(parts, columns) for parts in layers]
        starts = np.cumsum([0, *counts])
        order = np.concatenate([each.slots + start for each, start in zip(group, starts, strict=False)])
        logits = runner.logits(runner.run(batch.ids, batch, use_cache=True)[np.pad(order, (0, spare)), 0])
        for decoder, own in zip(group, logits.split([*counts, spare]), strict=False):
            decoder.columns += 1
            decoder.logits = own.clone()  # or a silent stream would keep the logits of all


def round_up(count: int) -> int:
    """To a power of two, or one and a half times one."""
    step = 1 << max(0, count.bit_length() - 2)
    return -(-count // step) * step


def _groups(decoders: list[JoinedDecoder]) -> Iterator[list[JoinedDecoder]]:
    """Longest first. One that would be mostly padding, and much of it, begins another pass."""
    group: list[JoinedDecoder] = []
    padding = 0
    for decoder in sorted(decoders, key=lambda decoder: -decoder.columns):
        if group and group[0].columns > 2 * decoder.columns:
            padding += len(decoder.batch.mask) * (group[0].columns - decoder.columns)
            if padding > decoder.runner.slice_tokens:
                yield group
                group, padding = [], 0
        group.append(decoder)
    yield group
