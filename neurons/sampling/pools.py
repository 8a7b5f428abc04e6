"""What a comparison deals from: a pool of unsent rows for each domain, in strata, and one of questions.

The rows that could overturn a verdict are often few, and of another kind than the rest: another language,
or code. Such rows have odd bytes, so the oddest are dealt more often than their share, and count for less.
Nothing is spent until it is dealt.
"""

import contextlib
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from neurons.corpus.questions import Question
from neurons.sampling.filling import RowRequest, is_fresh, spend
from neurons.sampling.row import Row
from neurons.sampling.sent import SentText, stand_in
from neurons.sampling.state import Record
from neurons.sampling.supply import TextSupply

POOL_ROWS, POOL_BYTES = 4_096, 64 << 20
ODDEST = (1 / 128, 1 / 32, 1 / 8)  # the shares of a pool at which its strata end
CHANCE_BITS = 1 / np.log(4)  # that fitting a frequency saves by luck (Miller and Madow)
LEAST_STRATUM = 4  # rows; a smaller one joins the next
TURNS = (0, 1, 2, 3, 0, 1, 2, 3, 3, 1, 3, 3, 2, 3, 3, 3)  # of the strata, in every 16 rows
BY_LETTER = re.compile(r"(?i:^(both|neither|only)?\s*\(?[a-e]\)?(,| and| or| nor| &) \(?[a-e]\b)")
BY_PLACE = re.compile(r"(?i)\bthe above\b")
LEAST_RUNS = 6  # of three words; a shorter row may be a stock phrase


class Pool:
    """One domain's rows. Its strata and their shares are fixed by the first that it draws."""

    def __init__(self, supply: TextSupply, request: RowRequest) -> None:
        self._supply = supply
        self._request = replace(request, span_rows=min(POOL_ROWS, POOL_BYTES // request.passage_bytes))
        rows = supply.pool(self._request)
        self.is_whole = len(rows) < self._request.span_rows  # whether it holds all of the unsent text
        self.near_copies = _near_copies(rows)
        counts = np.bincount(
            np.frombuffer("".join(row.span for row in rows).encode(), np.uint8), minlength=256
        )
        self._byte_bits = np.log2(counts.sum() + 1) - np.log2(counts.clip(min=0.5))
        falling, ends = sorted(map(self._oddness, rows), reverse=True), [0]
        numbers = []  # the stratum that takes each turn
        for share in ODDEST:
            numbers.append(len(ends) - 1)
            end = int(share * len(rows))
            while end and falling[end - 1] == falling[end]:  # equal rows stay together
                end -= 1
            ends += [end] * (end - ends[-1] >= LEAST_STRATUM)
        self._floors = [falling[end - 1] for end in ends[1:]]
        self._turns = itertools.cycle([[*numbers, len(self._floors)][turn] for turn in TURNS])
        self._strata = self._stratified(rows)
        self.rows = [len(stratum) for stratum in self._strata]
        sizes = [sum(row.weight * len(row.span.encode()) for row in stratum) for stratum in self._strata]
        self.shares = [size / max(1, sum(sizes)) for size in sizes]
        self.sample = rows[:64]  # to judge the size of a challenge by
        self._next: Row | None = None
        self._has_more = not self.is_whole

    @property
    def has_run_out(self) -> bool:
        return not (self._next or any(self._strata) or self._has_more)

    def refill(self) -> None:
        if not self._next and not any(self._strata) and self._has_more:
            self._strata = self._stratified(self._supply.pool(self._request))
            self._has_more = any(self._strata)

    def peek(self) -> Row | None:
        """The next row, until it is dropped. A stratum that has run out leaves its turns to the others."""
        while not self._next and any(self._strata):
            stratum = self._strata[next(self._turns)]
            self._next = stratum.pop() if stratum else None
        return self._next

    def drop(self) -> None:
        self._next = None

    def _oddness(self, row: Row) -> float:
        """The bits a byte that its own byte frequencies would save on the pool's, less what chance gives.

        The cost under the pool's alone would miss indented code, whose spaces are cheap.
        """
        counts = np.bincount(np.frombuffer(row.span.encode(), np.uint8))
        seen, size = np.flatnonzero(counts), counts.sum()
        saved = counts[seen] @ (self._byte_bits[seen] + np.log2(counts[seen] / size))
        return float((saved - CHANCE_BITS * len(seen)) / size)

    def _stratified(self, rows: Sequence[Row]) -> list[list[Row]]:
        strata: list[list[Row]] = [[] for _ in range(len(self._floors) + 1)]
        for row in rows:
            oddness = self._oddness(row)
            number = sum(oddness < floor for floor in self._floors)
            strata[number].append(replace(row, stratum=number))
        return strata


class Spending:
    """Where what is dealt is written down. With no `record` nothing is spent."""

    def __init__(self, record: Record | None, *, reuse: bool) -> None:
        self._record, homes = record, [record.database] if record else []
        self._sent = SentText([] if reuse else homes, homes)

    @contextlib.contextmanager
    def turn(self) -> Iterator[SentText]:
        """No other sender has one meanwhile."""
        with self._record.held() if self._record else contextlib.nullcontext():
            yield self._sent
            if self._record:
                self._record.database.commit()


class Pools:
    def __init__(self, pools: dict[str, Pool], spending: Spending) -> None:
        self.pools, self._spending, self._dealt = pools, spending, Counter[str]()

    @property
    def domains(self) -> list[str]:
        """Those that have not run out."""
        return [name for name, pool in self.pools.items() if not pool.has_run_out]

    def deal(self, admits: Callable[[Row], bool]) -> list[Row]:
        """Rows of each domain in turn, until one is not admitted. They come domain after domain."""
        taken: dict[str, list[Row]] = {name: [] for name in self.pools}
        for pool in self.pools.values():
            pool.refill()
        with self._spending.turn() as sent:
            while domains := self.domains:
                name = min(domains, key=self._dealt.__getitem__)
                if not (row := self.pools[name].peek()):
                    break
                if is_fresh(row, sent):  # another sender may have had it meanwhile
                    if not admits(row):
                        break
                    spend(row, sent)
                    taken[name].append(replace(row, domain=name))
                    self._dealt[name] += 1
                self.pools[name].drop()
        return [row for rows in taken.values() for row in rows]


class QuestionPool:
    """Distinct questions that have not been sent, in a secret order, and each with its choices shuffled."""

    def __init__(self, questions: Sequence[Question], spending: Spending, seed: int) -> None:
        self._spending, dice = spending, random.Random(seed)
        with spending.turn() as sent:
            self.questions = [_shuffled(each, dice) for each in distinct(questions) if _is_unsent(each, sent)]
        dice.shuffle(self.questions)

    def deal(self, admits: Callable[[Question], bool]) -> list[Question]:
        dealt = []
        with self._spending.turn() as sent:
            while self.questions and admits(self.questions[-1]):
                if _is_unsent(question := self.questions.pop(), sent):
                    sent.mark(*stand_in(_name(question)))
                    dealt.append(question)
        return dealt


def _is_unsent(question: Question, sent: SentText) -> bool:
    return bool(sent.unsent(*stand_in(_name(question))))


def distinct(questions: Sequence[Question]) -> list[Question]:
    """The first of each that has the same words and choices, in whatever order."""
    firsts: dict[bytes, Question] = {}
    for question in questions:
        firsts.setdefault(_name(question), question)
    return list(firsts.values())


def _name(question: Question) -> bytes:
    """What stands for it in the record. Its own text would not do, since questions may share a passage."""
    return ascii([question.text, *sorted(question.choices)]).encode()


def _shuffled(question: Question, dice: random.Random) -> Question:
    """A choice such as "None of the above" stays in its place, and one that names others keeps them all."""
    names_others = any(map(BY_LETTER.search, question.choices))
    free = [at for at, choice in enumerate(question.choices) if not (names_others or BY_PLACE.search(choice))]
    moved = dict(zip(free, dice.sample(free, len(free)), strict=True))
    order = [moved.get(at, at) for at in range(len(question.choices))]
    return replace(
        question, choices=tuple(question.choices[at] for at in order), answer=order.index(question.answer)
    )


def _near_copies(rows: Sequence[Row]) -> int:
    """How many have over a third of their runs of three words from one earlier row."""
    owners, count = dict[int, int](), 0
    for at, row in enumerate(rows):
        words = f"{row.context if row.kind == 'text' else ''}{row.span}".split()
        runs = set(map(hash, zip(words, words[1:], words[2:], strict=False)))
        sources = Counter(owners.setdefault(run, at) for run in runs)
        del sources[at]
        count += len(runs) >= LEAST_RUNS and max(sources.values(), default=0) > len(runs) / 3
    return count
