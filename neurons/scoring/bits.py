"""What rows cost a model whose weights are at hand: the bits that it would be charged as a server."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from neurons.model.backend import IMPOSSIBLE, Backend, Places, require_finite
from neurons.sampling.row import Row
from neurons.scoring.stream import Cost, floored_bits
from protocol.synapse import Vocabulary
from protocol.vocab.segment import LACKING
from utils.jobs import Job


def bits(
    model: Backend, rows: Sequence[Row], progress: Callable[[float], None] = lambda _: None
) -> Job[list[Cost]]:
    """Raises QueryError if the model gives NaN. `progress` is told the share that is done."""
    tokenizer = model.tokenizer
    cuts = [tokenizer.cut(*row.target) for row in rows]
    spans = [[segment.token for segment in cut if segment.token != LACKING] for cut in cuts]
    fed = [model.read(row.context) + model.feedable(span[:-1]) for row, span in zip(rows, spans, strict=True)]
    named = np.array([token for span in spans for token in span], np.int64)
    found, counts = np.full(len(named), np.nan), [len(span) for span in spans]

    def use(places: Places, logits: torch.Tensor) -> None:
        found[places] = _token_bits(logits, named[places], tokenizer.vocabulary)
        progress(float(np.isfinite(found).mean()))

    yield from model.predict(fed, counts, use)
    return list(map(Cost.of, cuts, np.split(found, np.cumsum(counts))))


def _token_bits(
    logits: torch.Tensor, tokens: NDArray[np.int64], vocabulary: Vocabulary
) -> NDArray[np.float64]:
    """What a stream charges for `tokens` [n], a bucket and then a place, given `logits` [n, vocabulary]."""
    buckets, places = np.divmod(tokens, vocabulary.width)
    ids = ((tokens - places)[:, None] + np.arange(vocabulary.width)).clip(max=logits.shape[1] - 1)
    inside = logits.gather(1, torch.from_numpy(ids).to(logits.device)).nan_to_num(neginf=IMPOSSIBLE)
    past = torch.from_numpy(np.arange(vocabulary.width) >= vocabulary.places(buckets)[:, None])
    inside.masked_fill_(past.to(logits.device), -torch.inf)
    top = logits.amax(-1)
    total = logits.sub_(top[:, None]).exp_().sum(-1).log_() + top  # in place, unlike logsumexp
    require_finite(total)
    bucket = (inside.logsumexp(-1) - total).cpu().double().exp().numpy()
    place = inside.log_softmax(-1).cpu().double().exp().numpy()[np.arange(len(tokens)), places]
    choices = np.full(len(tokens), vocabulary.buckets)
    return floored_bits(bucket, choices) + floored_bits(place, vocabulary.places(buckets))
