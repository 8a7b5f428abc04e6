"""The entrants of a comparison: somebody's server, or a model whose weights are at hand."""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from loguru import logger

from neurons.compare.result import row_record, statement
from neurons.config.caller import parse_server, require_pinned
from neurons.engine.worker import Worker
from neurons.model.names import local_path
from neurons.report.comparison import Party, Score, Terms
from neurons.sampling.rows import Row
from neurons.scoring.retry import BusyRetry
from neurons.scoring.sandbox import SandboxedSegmenter
from neurons.scoring.stream import BitCounter, play
from protocol.endpoint import Endpoint
from protocol.errors import FailureKind, InputError, QueryError
from protocol.identity import Hotkey, is_address, verify
from protocol.rpc.auth import NONCE_BYTES
from protocol.rpc.dendrite import Connection, Dendrite
from protocol.rpc.receipts import SERIES_BYTES, ClaimedRow, Ticket, to_microbits
from protocol.synapse import MAX_VOCABULARY_BYTES

if TYPE_CHECKING:
    from neurons.model.backend import Backend

T = TypeVar("T")

GREETING_SECONDS = 12
DECLARE_SECONDS = 120  # a vocabulary is some megabytes
# A turn may take this long, whatever the number of turns, so neither distance nor script can fail a server.
TURN_SECONDS, TURN_SECONDS_A_BYTE = 30, 0.005
SIGNATURE_BYTES = 64


def parse_endpoint(entrant: str) -> Endpoint | None:
    """None for what is not HOST:PORT or HOTKEY@HOST:PORT, and so names a model."""
    hotkey, _, address = entrant.rpartition("@")
    like_server = re.search(r":\d+$|^\d+(\.\d+){3}(:|$)", address) or is_address(hotkey)
    return parse_server(entrant) if like_server and not local_path(entrant) else None


class LocalEntrant:
    """It pays the bits that it would pay as a server."""

    def __init__(self, name: str, model: "Backend", worker: Worker) -> None:
        self.party = Party(name=name, model=name, undeclared_cut=model.tokenizer.vocabulary.undeclared_cut)
        self.shown = 0
        self._model, self._worker = model, worker

    async def score(self, terms: Terms, number: int, rows: Sequence[Row]) -> Score:
        from neurons.scoring.bits import bits  # servers alone need no torch

        self.shown += sum(row.size for row in rows)
        try:
            costs = await self._worker.run(bits(self._model, rows), 0)
        except QueryError:
            raise
        except Exception as error:
            # As on a server: running out of memory ends this entrant's part, and the others finish.
            raise QueryError(FailureKind.SERVER_ERROR, f"{type(error).__name__}: {error}") from error
        return Score(microbits=to_microbits(cost.bits.sum() for cost in costs))


class RemoteEntrant:
    def __init__(
        self, party: Party, connection: Connection, segmenter: SandboxedSegmenter, timeout: float
    ) -> None:
        self.party = party
        self.shown = 0
        self._connection = connection
        self._segmenter = segmenter
        self._timeout = timeout
        self._series: bytes | None = None

    async def score(self, terms: Terms, number: int, rows: Sequence[Row]) -> Score:
        vocabulary, size = self._segmenter.vocabulary, sum(row.size for row in rows)
        counter = BitCounter(await self._segmenter.cut([(row.context, row.span) for row in rows]))
        if self._segmenter.has_failed:
            raise QueryError(
                FailureKind.BAD_REPLY, "its tokenizer.json failed, or passed its cap on time or memory"
            )
        if not len(counter.live):
            raise QueryError(FailureKind.BAD_REPLY, "its vocabulary spells none of the text")
        ticket = Ticket(terms.id, number)
        metered = counter.stream_size(vocabulary, [row.context for row in rows])
        patience = TURN_SECONDS + TURN_SECONDS_A_BYTE * size
        async with contextlib.AsyncExitStack() as stack:
            stream = await _unless_busy(
                self.party.name,
                self._timeout,
                lambda: stack.enter_async_context(
                    self._connection.stream(
                        vocabulary, self._timeout, patience=patience, ticket=ticket, size=metered
                    )
                ),
            )
            self.shown += size  # from here on the challenge cannot be tried again
            await play(stream, vocabulary, [row.context for row in rows], counter)
            microbits = to_microbits(counter.bits)
            claim = [
                ClaimedRow(r.domain, r.context, r.span, cost) for r, cost in zip(rows, microbits, strict=True)
            ]
            series, signature = await stream.receipt(claim)
        self._series = self._series or series
        if series == self._series and (len(series), len(signature)) == (SERIES_BYTES, SIGNATURE_BYTES):
            score = Score(microbits=microbits, series=series.hex(), signature=signature.hex())
            signed = statement(terms, self.party, number, [row_record(row) for row in rows], score)
            if verify(signed.server, signed.text(), signature):
                return score
        raise QueryError(FailureKind.UNAUTHENTICATED, "its receipt is not for this challenge")


@contextlib.asynccontextmanager
async def enter_server(endpoint: Endpoint, referee: Hotkey, timeout: float) -> AsyncIterator[RemoteEntrant]:
    """A server that has proved who it is, and has let the referee in. It has been sent no text."""
    dendrite = Dendrite(referee, timeout=GREETING_SECONDS)
    async with contextlib.AsyncExitStack() as stack:
        try:
            connection = await stack.enter_async_context(
                dendrite.connect(endpoint, max_reply_bytes=MAX_VOCABULARY_BYTES)
            )
            require_pinned(endpoint, connection.hotkey)
            # A comparison belongs to no network, so each server is called in its own.
            dendrite.network, dendrite.timeout = connection.network, DECLARE_SECONDS
            segmenter = SandboxedSegmenter(
                await _unless_busy(endpoint.address, timeout, connection.vocabulary)
            )
        except QueryError as error:
            raise InputError(_why_not(endpoint, referee, error)) from error
        stack.push_async_callback(segmenter.rest)
        if len(connection.session) != NONCE_BYTES:
            raise InputError(f"{endpoint.address} cannot enter: its greeting has no valid session.")
        party = Party(
            name=connection.model,
            model=connection.model,
            address=endpoint.address,
            hotkey=connection.hotkey,
            session=connection.session.hex(),
            signs=True,
            undeclared_cut=segmenter.vocabulary.undeclared_cut,
        )
        yield RemoteEntrant(party, connection, segmenter, timeout)


async def _unless_busy(server: str, seconds: float, attempt: Callable[[], Awaitable[T]]) -> T:
    """Try again while the server is busy. Only for calls that send no text."""
    retry, told = BusyRetry(seconds), False
    while True:
        try:
            return await attempt()
        except QueryError as error:
            if not await retry.waits_out(error):
                raise
            if not told:
                logger.info(f"{server} is busy ({error.detail}), and is asked again for up to {seconds:g} s")
                told = True


def _why_not(endpoint: Endpoint, referee: Hotkey, error: QueryError) -> str:
    if error.kind is FailureKind.DENIED:
        advice = f"Ask its owner to add --neuron.allow {referee.address}"
        return f"{endpoint.address} denies you ({error.detail}). {advice}"
    if error.kind in (FailureKind.UNREACHABLE, FailureKind.TIMEOUT):
        advice = "Check the address, and that the server is ready."
        return f"{endpoint.address} does not answer ({error.detail}). {advice}"
    return f"{endpoint.address} cannot enter: {error.detail}."
