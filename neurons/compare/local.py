"""An entrant whose weights are at hand. It pays the bits that it would pay as a server."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray

from neurons.compare.result import Party, Score, Terms
from neurons.compare.rows import DealtRow
from neurons.engine.worker import Worker
from neurons.model.backend import IMPOSSIBLE, Backend, Places
from neurons.scoring.stream import EPSILON, BitCounter, play
from neurons.server.responder import Responder
from neurons.server.service import ModelService
from neurons.server.topk_replies import require_finite
from protocol.errors import FailureKind, QueryError
from protocol.rpc.axon import Service
from protocol.rpc.dendrite import Stream
from protocol.rpc.receipts import to_microbits
from protocol.synapse import Vocabulary
from protocol.vocab.segment import LACKING
from utils.jobs import Job


class LocalEntrant:
    def __init__(self, name: str, model: Backend, worker: Worker) -> None:
        self.party = Party(name=name, model=name)
        self.shown = 0
        self._model = model
        self._worker = worker

    async def score(self, terms: Terms, number: int, rows: Sequence[DealtRow]) -> Score:
        self.shown += sum(row.size for row in rows)
        try:
            return Score(microbits=to_microbits(await self._bits(rows)))
        except QueryError:
            raise
        except Exception as error:
            # As on a server: running out of memory ends this entrant's part, and the others finish.
            raise QueryError(FailureKind.SERVER_ERROR, f"{type(error).__name__}: {error}") from error

    async def _bits(self, rows: Sequence[DealtRow]) -> NDArray[np.float64]:
        model = self._model
        pieces = await asyncio.to_thread(lambda: [model.tokenizer.cut(row.context, row.span) for row in rows])
        counter = BitCounter(pieces)
        contexts = [model.begin(model.tokenizer.encode(rows[at].context)) for at in counter.live.tolist()]
        spans = [[piece.token for piece in pieces[at] if piece.token != LACKING] for at in counter.live]
        if spans and max(map(len, contexts)) + max(map(len, spans)) <= model.window:
            counter.charge(await self._worker.run(one_pass(model, contexts, spans), 0))
        elif spans:
            # A stream forgets its oldest tokens in a way of its own, which only a stream gives exactly.
            with contextlib.closing(_DirectStream(self._service)) as stream:
                await play(
                    cast(Stream, stream), model.tokenizer.vocabulary, [row.context for row in rows], counter
                )
        return np.asarray(counter.bits)

    @functools.cached_property
    def _service(self) -> Service:
        logger.info(
            f"Rows pass the {self._model.window:,} tokens that {self.party.name} can read, so it is slower"
        )
        return ModelService(self.party.model, Responder(self._model), self._worker)


class _DirectStream:
    """A caller's stream to a service in this process."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def start(self, contexts: Sequence[str]) -> NDArray[np.float16]:
        self._predictor = self._service.stream(contexts, 0)
        return await self._predictor.start()

    async def within(self, buckets: NDArray[np.int64]) -> NDArray[np.float16]:
        return await self._predictor.within(buckets)

    async def advance(self, tokens: NDArray[np.int64], keep: NDArray[np.bool_]) -> NDArray[np.float16]:
        return await self._predictor.advance(tokens, keep) if keep.any() else np.empty(0, np.float16)

    def close(self) -> None:
        self._predictor.close()


def one_pass(model: Backend, contexts: list[list[int]], spans: list[list[int]]) -> Job[NDArray[np.float64]]:
    """The bits of each span's tokens after its begun context: [rows]."""
    named = torch.tensor([token for span in spans for token in span])
    bits = np.empty(len(named))

    def use(places: Places, logits: torch.Tensor) -> None:
        bits[places] = _token_bits(logits, named[places].to(logits.device), model.tokenizer.vocabulary)

    fed = [[token if token < model.known_ids else 0 for token in span[:-1]] for span in spans]
    lengths = [len(span) for span in spans]
    yield from model.predict(
        [context + span for context, span in zip(contexts, fed, strict=True)], lengths, use
    )
    return np.add.reduceat(bits, np.cumsum(lengths) - lengths)


def _token_bits(logits: torch.Tensor, tokens: torch.Tensor, vocabulary: Vocabulary) -> NDArray[np.float64]:
    """What a stream charges for `tokens` [n], a bucket and then a place, given `logits` [n, vocabulary]."""
    size, width = len(vocabulary.tokens), vocabulary.width
    total = logits.logsumexp(-1)
    require_finite(total)
    ids = (tokens - tokens % width)[:, None] + torch.arange(width, device=tokens.device)
    bucket = (
        logits.gather(1, ids.clamp_max(size - 1))
        .nan_to_num(neginf=IMPOSSIBLE)
        .masked_fill(ids >= size, -torch.inf)
    )
    place = bucket.log_softmax(-1).gather(1, tokens[:, None] % width)[:, 0]
    logs = torch.stack([bucket.logsumexp(-1) - total, place]).cpu().double().numpy()
    choices = np.stack([np.full(len(tokens), vocabulary.buckets), (ids < size).sum(-1).cpu().numpy()])
    return np.asarray(-np.log2((1 - EPSILON) * np.exp(logs) + EPSILON / choices).sum(0))
