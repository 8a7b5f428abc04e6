"""The validator's own small model, which tells how hard each byte of a row is."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from neurons.config.validator import ValidatorSettings
from neurons.model.loading import load_model
from neurons.sampling.rows import Row
from neurons.scoring.sandbox import SandboxedSegmenter
from protocol.errors import InputError
from protocol.vocab.segment import LACKING, LACKING_BITS, Segment

if TYPE_CHECKING:
    from neurons.model.backend import Backend

LEAST_BITS = 1e-6  # a ratio to the reference must never divide by zero


class Reference:
    def __init__(self, model: "Backend") -> None:
        self._model = model
        self._segmenter = SandboxedSegmenter(model.tokenizer.vocabulary)
        self._thread = ThreadPoolExecutor(1, "reference")

    async def bits(self, rows: Sequence[Row]) -> list[NDArray[np.float64]]:
        """For each row, the bits of each byte of its span. A token's bytes share its bits evenly."""
        pieces = await self._segmenter.cut([(row.context, row.span) for row in rows])
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._bits, rows, pieces)

    def _bits(self, rows: Sequence[Row], pieces: list[list[Segment]]) -> list[NDArray[np.float64]]:
        contexts = [self._model.tokenizer.encode(row.context) for row in rows]
        targets = [[piece.token for piece in row if piece.token != LACKING] for row in pieces]
        result = []
        for row, nats in zip(pieces, self._model.token_losses(contexts, targets), strict=True):
            if not np.isfinite(nats).all():
                raise InputError("the reference model gives NaN. Choose another with --stream.reference.")
            tokens, lengths = np.array(row).T
            bits = np.full(len(row), LACKING_BITS)
            bits[tokens != LACKING] = np.maximum(nats / np.log(2), LEAST_BITS)
            bits = np.diff(bits.cumsum()[lengths > 0], prepend=0)  # a token of no length is paid by the next
            lengths = lengths[lengths > 0]
            result.append(np.repeat(bits / lengths, lengths))
        return result

    async def close(self) -> None:
        await self._segmenter.rest()
        self._thread.shutdown(cancel_futures=True)


def load_reference(settings: ValidatorSettings) -> Reference:
    try:
        return Reference(load_model(settings.stream.reference, settings.neuron))
    except InputError as error:
        raise InputError(f"--stream.reference: {error}") from error
