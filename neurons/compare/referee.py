"""The referee: it puts the same rows to every entrant until it has decided, and signs what came of it."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from loguru import logger

from neurons.compare.result import Result, row_record, signed_text
from neurons.compare.tally import Tally
from neurons.report.comparison import (
    Attendance,
    ChallengeRecord,
    Party,
    Score,
    Stop,
    Terms,
    has_failed,
    open_questions,
)
from neurons.sampling.pools import Pools
from neurons.sampling.rows import Row
from neurons.scoring.paired import LEAST_DOMAIN_ROWS
from protocol.errors import InputError, QueryError
from protocol.identity import Hotkey


class Contestant(Protocol):
    party: Party
    shown: int  # bytes

    async def score(self, terms: Terms, number: int, rows: Sequence[Row]) -> Score:
        """Raises QueryError if it fails."""


class Referee:
    def __init__(self, terms: Terms, entrants: Sequence[Contestant], pools: Pools, rows: int) -> None:
        self._terms = terms
        self._entrants = entrants
        self._pools, self._rows = pools, rows
        self._tally = Tally(terms)
        self._failures: dict[str, str] = {}

    async def run(self, show: Callable[[Result], None]) -> Stop:
        """Cancelling it loses only the challenge that is under way."""
        try:
            async with asyncio.timeout(self._terms.max_seconds):
                while rows := await asyncio.to_thread(self._deal):
                    await self._challenge(rows)
                    show(standing := self._result("interrupted"))
                    if stopped := self._reason_to_stop(standing):
                        return stopped
        except TimeoutError:
            return "limit"
        except (OSError, InputError) as error:
            if not self._tally.challenges:
                raise
            logger.error(f"No more rows can be drawn: {error}")
            return "failed"
        return "limit" if self._pools.domains else "text"

    def signed_result(self, stopped: Stop, hotkey: Hotkey) -> Result:
        result = self._result(stopped)
        return result.model_copy(update={"signature": hotkey.sign(signed_text(result)).hex()})

    def _deal(self) -> list[Row]:
        return self._pools.deal(
            self._rows, self._terms.max_bytes - max(each.shown for each in self._entrants)
        )

    async def _challenge(self, rows: list[Row]) -> None:
        number = len(self._tally.challenges) + 1
        live = [entrant for entrant in self._entrants if entrant.party.name not in self._failures]
        answers = await asyncio.gather(*(self._ask(entrant, number, rows) for entrant in live))
        scores = {entrant.party.name: score for entrant, score in zip(live, answers, strict=True) if score}
        if scores:
            self._tally.add(
                ChallengeRecord(number=number, rows=[row_record(row) for row in rows], scores=scores)
            )

    async def _ask(self, entrant: Contestant, number: int, rows: list[Row]) -> Score | None:
        """A failure ends the entrant's part: to go on without the lost rows would let it choose its rows."""
        try:
            return await entrant.score(self._terms, number, rows)
        except QueryError as error:
            self._failures[entrant.party.name] = str(error)
            logger.warning(f"{entrant.party.name} failed in challenge {number} ({error})")
            return None

    def _reason_to_stop(self, standing: Result) -> Stop | None:
        if has_failed(standing):
            return "failed"
        if not (undecided := open_questions(standing, settleable=True)):
            return "tokenizer" if open_questions(standing) else "decided"
        with_text = self._pools.domains
        ran_out = [level for name, level in standing.entrants[0].domains.items() if name not in with_text]
        if any(level.rows < LEAST_DOMAIN_ROWS for level in ran_out):
            undecided.discard("")  # no more of the other domains could settle it
        return None if with_text and undecided & {"", *with_text} else "text"

    def _result(self, stopped: Stop) -> Result:
        attendance = {
            entrant.party.name: Attendance(
                shown=entrant.shown, failure=self._failures.get(entrant.party.name)
            )
            for entrant in self._entrants
        }
        return self._tally.result(stopped, attendance)
