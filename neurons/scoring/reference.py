"""The validator's own small model, which tells how hard each byte of a row is."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from neurons.config.common import Compute
from neurons.model.loading import load_model
from neurons.sampling.row import Row
from neurons.scoring.stream import Cost
from protocol.errors import InputError, QueryError
from utils.jobs import finish

LEAST_BITS = 1e-6  # a ratio to the reference must never divide by zero


class Reference:
    def __init__(self, costs: Callable[[Sequence[Row]], list[Cost]]) -> None:
        self._costs = costs
        self._thread = ThreadPoolExecutor(1, "reference")

    async def bits(self, rows: Sequence[Row]) -> list[NDArray[np.float64]]:
        """For each row, the bits of each byte of its span. A token's bytes share its bits evenly."""
        try:
            return list(map(_by_byte, await asyncio.wrap_future(self._thread.submit(self._costs, rows))))
        except QueryError as error:
            detail = f"the reference model fails ({error}). Choose another with --stream.reference."
            raise InputError(detail) from error

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _by_byte(cost: Cost) -> NDArray[np.float64]:
    spelled = cost.lengths > 0  # a token of no length is paid for by the next
    bits = np.diff(cost.bits.clip(min=LEAST_BITS).cumsum()[spelled], prepend=0)
    return np.repeat(bits / cost.lengths[spelled], cost.lengths[spelled])


def load_reference(name: str, compute: Compute) -> Reference:
    try:
        model = load_model(name, compute)
    except InputError as error:
        raise InputError(f"--stream.reference: {error}") from error
    from neurons.scoring.bits import bits  # it needs torch

    return Reference(lambda rows: finish(bits(model, rows)))
