"""The referee: it puts the same rows and questions to every entrant until it has decided, and signs that."""

import asyncio
import math
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from typing import TypeVar

from loguru import logger

from neurons.compare.entrants import Contestant
from neurons.compare.pace import LEAST_ROWS, Pace
from neurons.compare.result import Result, question_record, row_record, signed_text
from neurons.compare.tally import Tally
from neurons.corpus.questions import Question
from neurons.report.comparison import Attendance, ChallengeRecord, Limit, QuizRecord, Score, Stop, Terms
from neurons.report.details import Detail
from neurons.report.standings import Open, Standings
from neurons.sampling.pools import Pools, QuestionPool
from neurons.sampling.row import Row
from neurons.scoring.paired import LEAST_DOMAIN_ROWS, VERDICT_ROWS
from neurons.scoring.stream import Cost
from protocol.errors import FailureKind, InputError, QueryError
from protocol.identity import Hotkey
from protocol.rpc.receipts import MICROBITS
from utils.log import many
from utils.progress import ProgressBar

T = TypeVar("T")
Keep = Callable[[Result, list[Detail]], None]

QUIZ_QUESTIONS, QUIZ_BYTES = 32, 32 << 10
GROWTH = 3  # the most rows under way, as a multiple of those done: an early guess at the need is rough
BAR_STEPS, BAR_SECONDS = 1_000, 0.25


@dataclass
class _Challenge:
    """One that is under way."""

    number: int
    rows: list[Row]
    done: dict[str, float] = field(default_factory=dict)  # each entrant's share of it
    answers: "asyncio.Future[dict[str, tuple[Score, list[Cost]] | QueryError]]" = field(init=False)


class Referee:
    def __init__(
        self,
        terms: Terms,
        hotkey: Hotkey,
        entrants: Sequence[Contestant],
        pools: Pools,
        questions: QuestionPool | None,
        pace: Pace,
        *,
        keeps_costs: bool,
    ) -> None:
        self._terms, self._hotkey, self._entrants = terms, hotkey, entrants
        self._pools, self._questions, self._pace, self._keeps_costs = pools, questions, pace, keeps_costs
        self._challenges: list[tuple[ChallengeRecord, list[Row], dict[str, list[Cost]]]] = []
        self._under_way = deque[_Challenge]()
        self._quizzes: list[QuizRecord] = []
        self._failures: dict[str, str] = {}
        self._room = min(terms.max_bytes, *(each.allowance for each in entrants))  # left to show an entrant
        self._quiz_room = self._room / (1 + terms.has_text)
        self._limit: Limit = "bytes" if self._room == terms.max_bytes else "quota"
        self._text_met_limit = self._quiz_met_limit = self._text_was_refused = False
        self._standings = Standings(self.outcome("interrupted")[0])
        self._dealing, self._saving = asyncio.Lock(), asyncio.Lock()

    async def run(self, keep: Keep) -> Stop:
        """`keep` is given a signed result after every challenge, so a stop loses only those under way."""
        self._keep = keep
        try:
            async with asyncio.timeout(self._terms.max_seconds):
                # A failure in one of the two may open what the other had settled.
                while await self._both():
                    pass
        except TimeoutError:
            self._limit = "seconds"
            return "limit"
        except (OSError, InputError) as error:
            if not self._challenges and not self._quizzes:
                raise
            logger.error(f"No more can be dealt: {error}")
            return "failed"
        finally:
            self._abandon()
        if self._standings.has_failed:
            return "failed"
        if not (unsettled := self._standings.open):
            return "decided"
        if all(each.lead and each.lead.blames_cut for each in unsettled):
            return "tokenizer"
        limited = (self._text_met_limit and self._text_needs()) or (
            self._quiz_met_limit and self._wants_questions()
        )
        return "limit" if limited or self._text_was_refused else "text"

    def outcome(self, stopped: Stop) -> tuple[Result, list[Detail]]:
        """The signed result so far, and its rows."""
        challenges = self._challenges.copy()
        tally = Tally(self._terms, [record for record, _, _ in challenges], self._quizzes)
        seen = {
            each.party.name: Attendance(shown=each.shown, failure=self._failures.get(each.party.name))
            for each in self._entrants
        }
        result = tally.result(stopped, seen).model_copy(
            update={"limit": self._limit if stopped == "limit" else None}
        )
        details: list[Detail] = []
        for record, rows, costs in challenges:
            for at, row in enumerate(rows):
                bits = {name: score.microbits[at] / MICROBITS for name, score in record.scores.items()}
                standout = [name for name in bits if tally.standouts[name][len(details)]]
                details.append(Detail(row, bits, {name: own[at] for name, own in costs.items()}, standout))
        return result.model_copy(update={"signature": self._hotkey.sign(signed_text(result)).hex()}), details

    async def _both(self) -> bool:
        """Whether anything was dealt."""
        tasks = [asyncio.create_task(each) for each in (self._run_text(), self._run_quiz())]
        try:
            return any(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _run_text(self) -> bool:
        """A challenge that is no longer needed stays under way, since a quiz may yet open the need again."""
        under_way, before = self._under_way, len(self._challenges)
        while not self._standings.has_failed and self._text_needs():
            while len(under_way) < self._pace.at_once and (rows := await self._deal()):
                under_way.append(self._begin(len(self._challenges) + len(under_way) + 1, rows))
            if not under_way:
                break
            if await self._finish(under_way[0]):
                under_way.popleft()
            else:  # its number is spent, so no other can follow it
                self._abandon()
                self._text_met_limit = self._text_was_refused = True
        return len(self._challenges) > before

    def _abandon(self) -> None:
        while self._under_way:
            self._under_way.pop().answers.cancel()

    def _text_needs(self) -> list[Open]:
        """What more text could settle, be it under way or not yet dealt."""
        live = {*self._pools.domains, *(row.domain for each in self._under_way for row in each.rows)}
        rows = {name: level.rows for name, level in self._standings.result.entrants[0].domains.items()}
        starved = any(count < LEAST_DOMAIN_ROWS and name not in live for name, count in rows.items())
        parts = {*live, *[""] * bool(live and not starved)}
        return [
            each
            for each in self._standings.open
            if not each.measure.is_quiz
            and each.measure.part in parts
            and not (each.lead and each.lead.blames_cut)
        ]

    async def _deal(self) -> list[Row]:
        under_way = self._under_way
        domains, dealt, wanted = len(self._pools.domains), sum(len(each.rows) for each in under_way), 0
        for need in self._text_needs():
            if need.measure.part not in ("", *self._pools.domains):  # the last of its text is under way
                continue
            least = min(VERDICT_ROWS, need.measure.supply or VERDICT_ROWS) - need.rows
            more = min(GROWTH * need.rows, max(LEAST_ROWS, 1.1 * (need.needed or math.inf) - need.rows))
            wanted = max(
                wanted, round(least if least > 0 else more) * (domains if need.measure.part else 1) - dealt
            )
        if self._text_met_limit or wanted < (LEAST_ROWS if under_way else 1):
            return []
        async with self._dealing:
            width = self._pace.width(wanted, self._room, self._pace.at_once - len(under_way))
            rows = await asyncio.to_thread(self._pools.deal, width)
            self._room -= sum(row.size for row in rows)
        self._text_met_limit = width.met_limit
        return rows or (await self._deal() if self._pools.domains else [])

    def _begin(self, number: int, rows: list[Row]) -> _Challenge:
        challenge = _Challenge(number, rows)

        def score(entrant: Contestant) -> Awaitable[tuple[Score, list[Cost]]]:
            challenge.done[name := entrant.party.name] = 0
            return entrant.score(
                self._terms, number, rows, lambda share: challenge.done.update({name: share})
            )

        challenge.answers = asyncio.ensure_future(self._ask_all(score))
        return challenge

    async def _finish(self, challenge: _Challenge) -> bool:
        """Whether it counts."""
        with ProgressBar(BAR_STEPS, quiet=True) as bar:
            while not (await asyncio.wait([challenge.answers], timeout=BAR_SECONDS))[0]:
                share = min(challenge.done.values(), default=0)
                text = f"Challenge {challenge.number}, of {many(len(challenge.rows), 'row')}: {share:.0%}"
                bar.update(round(BAR_STEPS * share), text)
        answers = self._heard(challenge.answers.result(), f"challenge {challenge.number}")
        if answers:
            scores = {name: score for name, (score, _) in answers.items()}
            record = ChallengeRecord(
                number=challenge.number, rows=list(map(row_record, challenge.rows)), scores=scores
            )
            costs = {name: costs for name, (_, costs) in answers.items() if self._keeps_costs}
            self._challenges.append((record, challenge.rows, costs))
        await self._save()
        return bool(answers)

    async def _run_quiz(self) -> bool:
        before = len(self._quizzes)
        while (
            not self._standings.has_failed
            and self._wants_questions()
            and (questions := await self._deal_questions())
        ):
            number, records = len(self._quizzes) + 1, list(map(question_record, questions))
            quiz = QuizRecord(number=number, salt=secrets.token_hex(16), questions=records, sheets={})
            ask = methodcaller("answer", self._terms, quiz, [each.asked for each in questions])
            if sheets := self._heard(await self._ask_all(ask), f"quiz {number}"):
                self._quizzes.append(quiz.model_copy(update={"sheets": sheets}))
            self._quiz_met_limit |= sheets is None
            await self._save()
        return len(self._quizzes) > before

    def _wants_questions(self) -> bool:
        left = {
            part
            for each in (self._questions.questions if self._questions else [])
            for part in ("", each.subject)
        }
        return any(each.measure.is_quiz and each.measure.part in left for each in self._standings.open)

    async def _deal_questions(self) -> list[Question]:
        """Beside text, they may take half of the limit."""
        sizes: list[int] = []

        def admits(question: Question) -> bool:
            size = question.asked.size
            self._quiz_met_limit |= sum(sizes) + size > min(self._room, self._quiz_room)
            if (
                self._quiz_met_limit
                or len(sizes) == QUIZ_QUESTIONS
                or (sizes and sum(sizes) + size > QUIZ_BYTES)
            ):
                return False
            sizes.append(size)
            return True

        assert self._questions
        async with self._dealing:
            questions = await asyncio.to_thread(self._questions.deal, admits)
            self._room, self._quiz_room = self._room - sum(sizes), self._quiz_room - sum(sizes)
        return questions

    async def _ask_all(self, ask: Callable[[Contestant], Awaitable[T]]) -> dict[str, T | QueryError]:
        async def answer(entrant: Contestant) -> T | QueryError:
            try:
                return await ask(entrant)
            except QueryError as error:
                return error

        live = [entrant for entrant in self._entrants if entrant.party.name not in self._failures]
        return dict(
            zip((each.party.name for each in live), await asyncio.gather(*map(answer, live)), strict=True)
        )

    def _heard(self, answers: dict[str, T | QueryError], what: str) -> dict[str, T] | None:
        """None if a server's quota is used up, which is a limit like any other.

        A failure ends an entrant's part: to go on without the lost rows would let it choose its rows.
        """
        answers = {name: answer for name, answer in answers.items() if name not in self._failures}
        errors = {name: answer for name, answer in answers.items() if isinstance(answer, QueryError)}
        for name, error in errors.items():
            if error.kind is FailureKind.OVER_QUOTA:
                logger.info(f"{name} has reached its quota ({error.detail})")
                self._limit = "quota"
                return None
        for name, error in errors.items():
            self._failures[name] = str(error)
            logger.warning(f"{name} failed in {what} ({error})")
        return {name: answer for name, answer in answers.items() if not isinstance(answer, QueryError)}

    async def _save(self) -> None:
        async with self._saving:
            result, details = await asyncio.to_thread(self.outcome, "interrupted")
            self._standings = Standings(result)
            await asyncio.to_thread(self._keep, result, details)
