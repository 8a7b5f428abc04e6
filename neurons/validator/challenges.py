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
    order, block = Order.for_step(settings, peers), settings.dataset.block_size
    batch = await _draw(supply, order)
    sent, held, rows = batch.tokens[:, :block], batch.tokens[:, block:], order.span_rows // peers
    query = Query(sent, *settings.topk) if order.token_rows else None
    return [Challenge(query, held, batch.rows[at * rows : (at + 1) * rows]) for at in range(peers)]


async def _draw(supply: Supply, order: Order) -> Batch:
    warned = ""
    while True:
        try:
            return await asyncio.to_thread(supply.draw, order)
        except OutOfText as error:
            if str(error) != warned:
                logger.warning(warned := str(error))
            await asyncio.sleep(WAIT_SECONDS)
