"""The losses of several continuations of one context, which goes through the model only once."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from neurons.model.language_model import LanguageModel
from neurons.model.network import Batch, Network

SHORTEST_SHARED = 24  # tokens; repeating a shorter context costs less than a second pass


def token_losses(
    model: LanguageModel, contexts: Sequence[list[int]], targets: Sequence[list[int]]
) -> list[NDArray[np.float32]]:
    """As `model.token_losses`, and faster where all rows have the same long context."""
    context, width = model.begin(contexts[0] if contexts else []), max(map(len, targets), default=0)
    if (
        model.network.plain_cache
        and len(contexts) > 1
        and all(other == contexts[0] for other in contexts)
        and SHORTEST_SHARED <= len(context) <= model.window - width
        and all(targets)
    ):
        return _after(model.network, context, targets, width)
    return model.token_losses(contexts, targets)


@torch.inference_mode()
def _after(
    network: Network, context: list[int], targets: Sequence[list[int]], width: int
) -> list[NDArray[np.float32]]:
    batch = Batch.of([context[:-1]], network.device)
    for _ in network.sweep(batch, 1, remember=True):
        pass
    batch.cache.batch_repeat_interleave(len(targets))
    batch.mask = batch.mask.new_ones(len(targets), len(context) - 1 + width)
    # Padded on the right, where a causal model cannot see it.
    padded = [[context[-1], *target, *[0] * (width - len(target))] for target in targets]
    ids = torch.tensor(padded, device=network.device)
    lengths = [len(target) for target in targets]
    wanted = (torch.arange(width) < torch.tensor(lengths)[:, None]).to(network.device)
    states = network.run(ids[:, :-1], batch, keep=width, remember=True)[wanted]
    parts = zip(states.split(network.logit_rows), ids[:, 1:][wanted].split(network.logit_rows), strict=True)
    losses = [functional.cross_entropy(network.logits(some), ids, reduction="none") for some, ids in parts]
    return np.split(torch.cat(losses).cpu().numpy(), np.cumsum(lengths)[:-1])
