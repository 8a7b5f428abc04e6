"""From rows of tokens to batches, the targets that count in them, and their loss."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

IGNORED = -100
FNV_OFFSET = 2166136261


@dataclass(frozen=True)
class TrainingRow:
    tokens: NDArray[np.uint32]
    scored: NDArray[np.bool_]  # which tokens are targets; the first has nothing before it and never is


@dataclass(frozen=True)
class TrainingBatch:
    inputs: Tensor  # [rows, width], padded on the right, where a causal model cannot see it
    labels: Tensor  # [rows, width], IGNORED where there is no target

    @property
    def targets(self) -> int:
        return int((self.labels != IGNORED).sum())


def batches(rows: Iterable[TrainingRow], positions: int) -> Iterator[TrainingBatch]:
    """Group the rows that hold a target into batches of at most so many positions, or of one row."""
    group: list[TrainingRow] = []
    width = 0
    for row in rows:
        if not row.scored[1:].any():
            continue
        if group and (len(group) + 1) * max(width, len(row.tokens) - 1) > positions:
            yield _pad(group, width)
            group, width = [], 0
        group.append(row)
        width = max(width, len(row.tokens) - 1)
    if group:
        yield _pad(group, width)


def _pad(rows: list[TrainingRow], width: int) -> TrainingBatch:
    inputs = np.zeros((len(rows), width), np.int64)
    labels = np.full_like(inputs, IGNORED)
    for at, row in enumerate(rows):
        tokens = row.tokens.astype(np.int64)
        inputs[at, : len(tokens) - 1] = tokens[:-1]
        labels[at, : len(tokens) - 1] = np.where(row.scored[1:], tokens[1:], IGNORED)
    return TrainingBatch(torch.from_numpy(inputs), torch.from_numpy(labels))


def total_loss(model: PreTrainedModel, batch: TrainingBatch, *, half: bool = False) -> Tensor:
    """Nats, summed over the batch's targets."""
    inputs, labels = batch.inputs.to(model.device), batch.labels.to(model.device)
    scored = labels != IGNORED
    # The output layer is half of a small model's work, so it is shown only the positions with a target.
    # A hook, and not a call of our own, keeps whatever the model does to its logits afterwards.
    head = model.get_output_embeddings()
    with (
        head.register_forward_pre_hook(lambda _, hidden: hidden[0][scored][None]),
        torch.autocast(model.device.type, torch.bfloat16, enabled=half),
    ):
        logits = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
    # Some models use the layer's weights without calling it, and so give every position.
    logits = logits[scored] if logits.shape[:2] == scored.shape else logits.squeeze(0)
    return functional.cross_entropy(logits.float(), labels[scored], reduction="sum")


FNV_PRIME = np.uint32(16777619)


def context_hashes(tokens: ArrayLike, h: int) -> NDArray[np.uint32]:
    """For each position, FNV-1a-32 of the `h` tokens before it: 4 little-endian bytes and 0xFF each."""
    octets = np.ascontiguousarray(tokens, dtype="<u4").view(np.uint8).reshape(-1, 4)
    hashes = np.full(len(octets), FNV_OFFSET, np.uint32)
    for back in range(min(h, len(octets) - 1), 0, -1):
        for octet in (*octets[:-back].T, np.uint8(0xFF)):
            hashes[back:] = (hashes[back:] ^ octet) * FNV_PRIME
    return hashes


def dropped(tokens: ArrayLike, k: int, h: int) -> NDArray[np.bool_]:
    """Which of a document's tokens take no loss: about one in `k`."""
    return np.equal(context_hashes(tokens, h) % k, 0)
