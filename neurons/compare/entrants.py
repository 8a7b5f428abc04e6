"""The entrants of a comparison: somebody's server, or a model whose weights are at hand."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from loguru import logger

from neurons.compare.pace import ServerLoad
from neurons.compare.result import commitment, label, quiz_ticket, receipt_text, row_record
from neurons.config.caller import require_pinned
from neurons.config.common import Choices
from neurons.engine.worker import Worker
from neurons.model.names import local_path
from neurons.report.comparison import ChallengeRecord, Party, QuizRecord, Score, Sheet, Terms
from neurons.sampling.row import Row
from neurons.scoring.questions import Answerer
from neurons.scoring.retry import BusyRetry
from neurons.scoring.sandbox import SandboxedSegmenter
from neurons.scoring.stream import BitCounter, Cost, play
from protocol.endpoint import Endpoint
from protocol.errors import FailureKind, InputError, QueryError
from protocol.identity import Hotkey, is_address, verify
from protocol.rpc.auth import NONCE_BYTES
from protocol.rpc.dendrite import Connection, Dendrite
from protocol.rpc.quiz import Quiz
from protocol.rpc.receipts import SERIES_BYTES, ClaimedRow, Ticket, to_microbits
from protocol.synapse import MAX_VOCABULARY_BYTES, STATED_STEP_BYTES, Asked, Vocabulary, context_size
from utils.jobs import Job

if TYPE_CHECKING:
    from neurons.model.backend import Backend

T = TypeVar("T")
Own = TypeVar("Own", Score, Sheet)
Progress = Callable[[float], None]  # is told the share of a challenge that is done

GREETING_SECONDS = 12
DECLARE_SECONDS = 120  # a vocabulary is some megabytes
# A turn may take this long, whatever the number of turns, so neither distance nor script can fail a server.
TURN_SECONDS, READ_SECONDS_A_BYTE, TURN_SECONDS_A_BYTE = 30, 0.005, 0.001
REDIAL_SECONDS = 45  # a server behind a relay may take 30 to notice a silent drop
QUOTA_SHARE, QUOTA_SLACK = 0.98, 2 * STATED_STEP_BYTES  # a quota counts the ends of turns too, and rounds up
SIGNATURE_BYTES = 64


def is_server(entrant: str) -> bool:
    """Whether it is like HOST:PORT or HOTKEY@HOST:PORT. Anything else names a model."""
    hotkey, _, address = entrant.rpartition("@")
    like_server = re.search(r":\d+$|^\d+(\.\d+){3}(:|$)", address) or is_address(hotkey)
    return bool(like_server) and not local_path(entrant)


class LocalEntrant:
    """It pays the bits that it would pay as a server."""

    allowance = math.inf

    def __init__(self, name: str, model: "Backend", worker: Worker, choices: Choices) -> None:
        self.party = Party(
            name=name, model=name, commit=model.fingerprint or None, **_declared(model.tokenizer.vocabulary)
        )
        self.shown = 0
        self._model, self._worker, self._answerer = model, worker, Answerer(model, choices)

    async def score(
        self, terms: Terms, number: int, rows: Sequence[Row], progress: Progress
    ) -> tuple[Score, list[Cost]]:
        from neurons.scoring.bits import bits  # servers alone need no torch

        self.shown += sum(row.size for row in rows)
        costs = await self._run(bits(self._model, rows, progress))
        return Score(microbits=to_microbits(cost.bits.sum() for cost in costs)), costs

    async def answer(self, terms: Terms, quiz: QuizRecord, questions: Sequence[Asked]) -> Sheet:
        self.shown += sum(each.size for each in questions)
        method, shares = await self._run(self._answerer.sheet(questions))
        return Sheet(method=method, shares=shares)

    async def _run(self, job: Job[T]) -> T:
        try:
            return await self._worker.run(job, 0)
        except QueryError:
            raise
        except Exception as error:
            # As on a server: running out of memory ends this entrant's part, and the others finish.
            raise QueryError(FailureKind.SERVER_ERROR, f"{type(error).__name__}: {error}") from error


class RemoteEntrant:
    def __init__(
        self,
        party: Party,
        connection: Connection,
        segmenter: SandboxedSegmenter,
        load: ServerLoad,
        quota_left: int | None,
        timeout: float,
    ) -> None:
        self.party, self.load, self.shown = party, load, 0
        self.allowance = math.inf if quota_left is None else max(0, QUOTA_SHARE * quota_left - QUOTA_SLACK)
        self._connection, self._segmenter, self._timeout = connection, segmenter, timeout
        self._series: dict[type, bytes] = {}
        self._opening = asyncio.Lock()  # challenges must open in the order of their numbers

    async def score(
        self, terms: Terms, number: int, rows: Sequence[Row], progress: Progress
    ) -> tuple[Score, list[Cost]]:
        vocabulary, size = self._segmenter.vocabulary, sum(row.size for row in rows)
        contexts, records = [row.context for row in rows], list(map(row_record, rows))
        read = sum(map(context_size, contexts))
        patience = TURN_SECONDS + READ_SECONDS_A_BYTE * read + TURN_SECONDS_A_BYTE * (size - read)
        async with contextlib.AsyncExitStack() as stack:
            async with self._opening:
                counter = await self._counter(rows)
                ticket, metered = Ticket(terms.id, number), counter.stream_size(vocabulary, contexts)
                opened = partial(
                    self._connection.stream,
                    vocabulary,
                    self._timeout,
                    patience=patience,
                    ticket=ticket,
                    size=metered,
                )
                stream = await _patiently(
                    self.party.name, self._timeout, lambda: stack.enter_async_context(opened())
                )
            self.shown += size  # from here on the challenge cannot be tried again
            began = time.monotonic()
            await play(stream, vocabulary, contexts, counter, progress)
            self.load.observe(size, time.monotonic() - began, counter.turns)
            microbits = to_microbits(counter.bits)
            claim = [
                ClaimedRow(label(terms, record), row.context, row.span, cost, row.ends_turn)
                for row, record, cost in zip(rows, records, microbits, strict=True)
            ]
            receipt = await stream.receipt(claim)
        challenge = ChallengeRecord(number=number, rows=records, scores={})
        return self._signed(terms, challenge, Score(microbits=microbits), *receipt), list(
            map(counter.cost, range(len(rows)))
        )

    async def answer(self, terms: Terms, quiz: QuizRecord, questions: Sequence[Asked]) -> Sheet:
        name, size = self.party.name, sum(each.size for each in questions)
        left, _ = await _patiently(name, self._timeout, self._connection.allowance)
        if left is not None and left < size:
            raise QueryError(FailureKind.OVER_QUOTA, f"a quiz needs {size:,} bytes, and {left:,} are left")
        self.shown += size
        asked = Quiz(questions, commitment(quiz.salt, quiz.questions), quiz_ticket(terms, quiz.number))
        patience = min(self._timeout, 2 * (TURN_SECONDS + READ_SECONDS_A_BYTE * size))
        try:
            method, shares, *receipt = await _patiently(
                name, self._timeout, lambda: self._connection.answer(asked, patience)
            )
        except QueryError as error:
            if error.kind is FailureKind.OVER_QUOTA:  # or it could drop a quiz that it had seen, and not fail
                raise QueryError(
                    FailureKind.BAD_REPLY, f"it took the questions, and then said: {error}"
                ) from None
            raise
        return self._signed(terms, quiz, Sheet(method=method, shares=shares), *receipt)

    async def _counter(self, rows: Sequence[Row]) -> BitCounter:
        counter = BitCounter(await self._segmenter.cut([row.target for row in rows]))
        if self._segmenter.has_failed:
            raise QueryError(
                FailureKind.BAD_REPLY, "its tokenizer.json failed, or passed its cap on time or memory"
            )
        if not len(counter.live):
            raise QueryError(FailureKind.BAD_REPLY, "its vocabulary spells none of the text")
        return counter

    def _signed(
        self, terms: Terms, record: ChallengeRecord | QuizRecord, own: Own, series: bytes, signature: bytes
    ) -> Own:
        first = self._series.setdefault(type(record), series)
        if series == first and (len(series), len(signature)) == (SERIES_BYTES, SIGNATURE_BYTES):
            own = own.model_copy(update={"series": series.hex(), "signature": signature.hex()})
            if verify(self._connection.hotkey, receipt_text(terms, self.party, record, own), signature):
                return own
        raise QueryError(FailureKind.UNAUTHENTICATED, "its receipt is not for this challenge")


Contestant = LocalEntrant | RemoteEntrant


@contextlib.asynccontextmanager
async def enter_server(
    endpoint: Endpoint, referee: Hotkey, timeout: float, sample: Sequence[Row]
) -> AsyncIterator[RemoteEntrant]:
    """A server that has proved who it is, and has let the referee in. It has been sent no text.

    `sample` is cut here, with its tokenizer, to see how many rows it can hold.
    """
    dendrite = Dendrite(referee, timeout=GREETING_SECONDS)
    async with contextlib.AsyncExitStack() as stack:
        try:
            connection = await stack.enter_async_context(
                dendrite.connect(endpoint, max_reply_bytes=MAX_VOCABULARY_BYTES)
            )
            require_pinned(endpoint, connection.hotkey)
            # A comparison belongs to no network, so each server is called in its own.
            dendrite.network, dendrite.timeout = connection.network, DECLARE_SECONDS
            segmenter = SandboxedSegmenter(await _patiently(endpoint.address, timeout, connection.vocabulary))
            left, capacity = await _patiently(endpoint.address, timeout, connection.allowance)
            round_trip = await connection.round_trip()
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
            **_declared(segmenter.vocabulary),
        )
        cuts = await segmenter.cut([row.target for row in sample])
        token_bytes = sum(len(row.span.encode()) for row in sample) / sum(map(len, cuts)) if sample else 1
        load = ServerLoad(
            capacity.cache_tokens,
            capacity.window,
            token_bytes,
            capacity.token_seconds / token_bytes,
            round_trip,
        )
        yield RemoteEntrant(party, connection, segmenter, load, left, timeout)


def _declared(vocabulary: Vocabulary) -> dict[str, Any]:
    return {"undeclared_cut": vocabulary.undeclared_cut, "template": vocabulary.has_template}


async def _patiently(server: str, seconds: float, attempt: Callable[[], Awaitable[T]]) -> T:
    """Try again while the server is busy, or its connection is down. Not for a call that sends a span."""
    busy, down, told = (
        BusyRetry(seconds),
        BusyRetry(min(seconds, REDIAL_SECONDS), FailureKind.UNREACHABLE),
        False,
    )
    while True:
        try:
            return await attempt()
        except QueryError as error:
            if not (await busy.waits_out(error) or await down.waits_out(error)):
                raise
            if not told:
                logger.info(f"{server} is {error.kind} ({error.detail}), and is asked again")
                told = True


def _why_not(endpoint: Endpoint, referee: Hotkey, error: QueryError) -> str:
    if error.kind is FailureKind.DENIED:
        advice = f"Ask its owner to add --neuron.allow {referee.address}"
        return f"{endpoint.address} denies you ({error.detail}). {advice}"
    if error.kind in (FailureKind.UNREACHABLE, FailureKind.TIMEOUT):
        advice = "Check the address, and that the server is ready."
        return f"{endpoint.address} does not answer ({error.detail}). {advice}"
    return f"{endpoint.address} cannot enter: {error.detail}."
