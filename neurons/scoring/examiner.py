"""Putting one step's challenge to one peer. Whatever the peer does, the result is an Outcome."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from neurons.config.validator import StepSettings
from neurons.corpus.document import CUT
from neurons.sampling.filling import RowRequest
from neurons.sampling.row import Row
from neurons.sampling.sampler import Sampler
from neurons.scoring.outcome import Answered, Domains, Failure, Outcome, StreamScore, Synapses
from neurons.scoring.reference import Reference
from neurons.scoring.retry import BusyRetry
from neurons.scoring.sandbox import VocabularyCache
from neurons.scoring.stream import BitCounter, play
from neurons.scoring.topk_losses import ForwardScore, score_reply
from protocol.endpoint import Endpoint
from protocol.errors import FailureKind, QueryError
from protocol.rpc.dendrite import Connection, Dendrite
from protocol.synapse import MAX_VOCABULARY_BYTES, Query, not_offered
from protocol.vocab.standard import standard_vocabulary

BUSY_SECONDS = 60  # the longest wait for a busy peer, however long the timeouts are
FARTHEST_SECONDS = 0.25  # a longer round trip earns no more time, since a peer can fake one
TURN_STEP = 64  # turns are rounded up to this, so that a stream's deadline shows no span's end


@dataclass(frozen=True)
class Challenge:
    query: Query | None  # the same for every peer of a step
    held: NDArray[np.integer]  # [rows, validation_len], never sent
    rows: Sequence[Row]  # this peer's own, domain after domain; empty if the stream is not asked


class Examiner:
    """Asks peers and counts their bits. A busy peer is asked again, unless it has seen a stream's rows."""

    def __init__(self, dendrite: Dendrite, reference: Reference | None, stream_timeout: float) -> None:
        self._dendrite = dendrite
        self._reference = reference
        self._stream_timeout = stream_timeout
        self.vocabularies = VocabularyCache()

    async def examine(self, endpoint: Endpoint, challenge: Challenge) -> Outcome:
        query, rows = challenge.query, challenge.rows
        cap = max(query.reply_bytes if query else 0, MAX_VOCABULARY_BYTES if rows else 0)
        try:
            async with self._dendrite.connect(endpoint, max_reply_bytes=cap) as connection:
                forward = await self._forward(connection, query, challenge.held) if query else (None, None)
                outcome = await self._stream(connection, rows) if rows else Outcome()
        except QueryError as error:
            return Synapses(bool(query), bool(rows)).missed(Failure.of(error))
        return replace(outcome, forward=forward[0], forward_failure=forward[1])

    async def replay(self, endpoint: Endpoint, rows: Sequence[Row]) -> Outcome:
        """Put rows that another peer has had to this one."""
        return await self.examine(endpoint, Challenge(None, np.empty(0, np.int64), rows))

    async def _forward(
        self, connection: Connection, query: Query, held: NDArray[np.integer]
    ) -> tuple[ForwardScore | None, Failure | None]:
        if "topk" not in connection.offers:
            return None, Failure.of(not_offered("topk", connection.offers))
        # A busy server has read the query. So all tries share one timeout, or saying so would buy time.
        timeout, began = self._dendrite.timeout, time.monotonic()
        retry = BusyRetry(min(BUSY_SECONDS, timeout / 2))
        while True:
            try:
                reply = await asyncio.wait_for(connection.forward(query), began + timeout - time.monotonic())
            except TimeoutError:
                return None, Failure(FailureKind.TIMEOUT.value, f"no answer within {timeout:g} s")
            except QueryError as error:
                if not await retry.waits_out(error):
                    return None, Failure.of(error)
            else:
                return score_reply(reply, query.tokens, held, time.monotonic() - began), None

    async def _stream(self, connection: Connection, rows: Sequence[Row]) -> Outcome:
        if "score" not in connection.offers:
            return Outcome(stream_failure=Failure.of(not_offered("score", connection.offers)))
        retry, contexts = BusyRetry(min(BUSY_SECONDS, self._stream_timeout)), [row.context for row in rows]
        counter, began, failure = None, None, None
        while began is None:
            try:
                segmenter = await self.vocabularies.segmenter(connection)
                counter = counter or BitCounter(await segmenter.cut([row.target for row in rows]))
                size = counter.stream_size(segmenter.vocabulary, contexts)
                timeout = self._stream_timeout + distance_seconds(counter, await connection.round_trip())
                async with connection.stream(segmenter.vocabulary, timeout, size=size) as stream:
                    began = time.monotonic()  # from here on the challenge counts, however it ends
                    await play(stream, segmenter.vocabulary, contexts, counter)
            except QueryError as error:
                if began is not None:
                    failure = Failure.of(error)
                elif not await retry.waits_out(error):
                    return Outcome(stream_failure=Failure.of(error))
        assert counter
        score = await self._score(rows, counter, time.monotonic() - began)
        return Outcome(stream=score, stream_failure=failure, answered=answered_part(rows, counter))

    async def _score(self, rows: Sequence[Row], counter: BitCounter, seconds: float) -> StreamScore:
        assert self._reference
        reference = await self._reference.bits(rows)
        weights = np.array([row.weight for row in rows])
        unanswered = [bits[paid:].sum() for bits, paid in zip(reference, counter.answered, strict=True)]
        return StreamScore(
            bits=weights * counter.bits,
            sizes=weights * [len(row.span.encode()) for row in rows],
            reference=weights * [bits.sum() for bits in reference],
            unanswered=weights * unanswered,
            standard_tokens=sum(row.weight * len(standard_vocabulary().encode(row.span)) for row in rows),
            seconds=seconds,
            domains=_domains(rows),
        )

    async def close(self) -> None:
        await self.vocabularies.close()
        if self._reference:
            self._reference.close()


def distance_seconds(counter: BitCounter, round_trip: float) -> int:
    """What a stream's round trips take, which no model can help."""
    return int(math.ceil(counter.turns / TURN_STEP) * TURN_STEP * min(round_trip, FARTHEST_SECONDS))


def _domains(rows: Sequence[Row]) -> Domains:
    names = [row.domain for row in rows]
    return {
        name: slice(names.index(name), names.index(name) + names.count(name)) for name in dict.fromkeys(names)
    }


def answered_part(rows: Sequence[Row], counter: BitCounter) -> Answered:
    """A broken row ends at its last whole word: a cut within one would cost another tokenizer extra bits."""
    kept, bits = [], []
    for at, row in enumerate(rows):
        if counter.answered[at] == counter.sizes[at]:
            kept.append(row)
            bits.append(counter.bits[at])
            continue
        cost = counter.cost(at)
        ends = zip(cost.lengths.cumsum().tolist(), cost.bits.cumsum().tolist(), strict=True)
        paid = {end: so_far for end, so_far in ends if end <= counter.answered[at]}
        starts = [row.span[: cut.start()] for cut in CUT.finditer(row.span)]
        if whole := [start for start in starts if len(start.encode()) in paid]:
            kept.append(replace(row, span=whole[-1], ends_turn=False))
            bits.append(paid[len(whole[-1].encode())])
    return Answered(kept, np.array(bits) * [row.weight for row in kept])


async def deal_challenges(
    sampler: Sampler, settings: StepSettings, asked: Sequence[Synapses]
) -> list[Challenge]:
    """One for each peer, with stream rows of its own: a colluder would learn shared ones early.

    Raises OutOfText.
    """
    if not asked:
        return []
    request = RowRequest.for_step(settings, sum(synapses.stream for synapses in asked))
    if not any(synapses.forward for synapses in asked):
        request = replace(request, token_rows=0)
    batch, block = await asyncio.to_thread(sampler.draw, request), settings.dataset.block_size
    query = Query(batch.tokens[:, :block], *settings.topk) if request.token_rows else None
    held, rows = batch.tokens[:, block:], iter(batch.rows)
    return [
        Challenge(query if forward else None, held, list(islice(rows, settings.stream_rows * stream)))
        for forward, stream in asked
    ]
