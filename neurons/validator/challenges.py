"""Turning fresh text into a step's challenges."""

import asyncio

from loguru import logger

from neurons.config.validator import ValidatorSettings
from neurons.corpus.supply import Batch, Order, OutOfText, Supply
from neurons.validator.examiner import Challenge
from protocol.synapse import Query

WAIT_SECONDS = 2


async def draw_challenges(supply: Supply, settings: ValidatorSettings, peers: int) -> list[Challenge]:
    """One for each peer. Stream rows are never shared: a colluder would learn its own bytes early."""
    dataset, stream, (next_topk, lm_topk) = settings.dataset, settings.stream, settings.topk
    rows = settings.stream_rows if settings.neuron.asks("stream") else 0
    order = Order(
        token_rows=dataset.batch_size if next_topk or lm_topk else 0,
        row_tokens=dataset.block_size + settings.neuron.validation_len,
        span_rows=peers * rows,
        context_bytes=stream.context_bytes,
        span_bytes=stream.span_bytes,
    )
    batch = await _draw(supply, order)
    sent, held = batch.tokens[:, : dataset.block_size], batch.tokens[:, dataset.block_size :]
    query = Query(sent, next_topk, lm_topk) if order.token_rows else None
    return [Challenge(query, held, batch.rows[at * rows : (at + 1) * rows]) for at in range(peers)]


async def _draw(supply: Supply, order: Order) -> Batch:
    warned = False
    while True:
        try:
            return await asyncio.to_thread(supply.draw, order)
        except OutOfText:
            if not warned:
                logger.warning(
                    "The text has run out, and a peer that logged it would win if it were sent again. "
                    "Waiting for new files under --dataset.path; --dataset.reuse goes round again instead."
                )
            warned = True
            await asyncio.sleep(WAIT_SECONDS)
