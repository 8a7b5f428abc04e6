"""How a model answers multiple-choice questions, and how many it gets right.

`cloze` holds each choice's mean log-probability a token against the others'. `letter` shows all of them, and
reads the letters' probabilities: far better for a large chat model, and at chance for a small one.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from neurons.config.common import Choices
from neurons.corpus.questions import Question
from protocol.errors import FailureKind, QueryError
from protocol.rpc.quiz import Shares
from protocol.synapse import Asked, Context, Message, Method
from protocol.vocab.segment import LACKING, LACKING_BITS
from utils.jobs import Job

if TYPE_CHECKING:
    from neurons.model.backend import Backend

Z_95 = 1.959964
# The right choice is at the question's own place, modulo 4. Chance gets seven of them once in 2,600 tries.
EASY = [
    Asked("Which of these is a colour?", ("Blue", "Table", "Seven", "Monday")),
    Asked("Which of these is an animal?", ("A spoon", "A horse", "A cloud", "A brick")),
    Asked("What is the capital of France?", ("Tokyo", "Cairo", "Paris", "Lima")),
    Asked("What do people drink?", ("Sand", "Glass", "Iron", "Water")),
    Asked("Which of these is a fruit?", ("An apple", "A hammer", "A shoe", "A car")),
    Asked("What is the opposite of hot?", ("Tall", "Cold", "Loud", "Round")),
    Asked("Which of these can fly?", ("A stone", "A cow", "A bird", "A fish")),
    Asked("Which of these is a day of the week?", ("Green", "Spain", "Bread", "Friday")),
]


class Answerer:
    def __init__(self, model: "Backend", choices: Choices) -> None:
        self.model = model
        self._method: Method | None = None if choices == "auto" else choices

    def method(self) -> Job[Method]:
        """`auto` is `letter` for a model that gets nearly all of a few easy questions right that way."""
        wrong = 0
        for at, question in enumerate(EASY if self._method is None else ()):
            wrong += (yield from self._scores(question, "letter")).argmax() != at % 4
            if wrong > 1:
                break
        self._method = self._method or ("cloze" if wrong > 1 else "letter")
        return self._method

    def scores(self, questions: Sequence[Asked]) -> Job[list[NDArray[np.float64]]]:
        """For each, the log of every choice's odds. Raises QueryError if the model gives NaN."""
        method, found = (yield from self.method()), []
        for question in questions:
            found.append((yield from self._scores(question, method)))
            yield
        return found

    def sheet(self, questions: Sequence[Asked]) -> Job[tuple[Method, Shares]]:
        """As a server replies."""
        odds = [np.exp(own - own.max()) for own in (yield from self.scores(questions))]
        return (yield from self.method()), [(own / own.sum()).astype(np.float32).tolist() for own in odds]

    def _scores(self, question: Asked, method: Method) -> Job[NDArray[np.float64]]:
        tokenizer, (text, choices) = self.model.tokenizer, question
        by_letter = method == "letter" and len(choices) <= len(ascii_uppercase)
        lines = [f"{letter}. {choice}\n" for letter, choice in zip(ascii_uppercase, choices, strict=False)]
        prompt = f"{text}\n{''.join(lines) * by_letter}Answer:"
        context: Context = (Message("user", prompt),) if by_letter and tokenizer.chat.has_template else prompt
        said = [
            " " * isinstance(context, str) + each
            for each in (ascii_uppercase[: len(choices)] if by_letter else choices)
        ]
        spelled = []
        for each in said:
            spelled.append(self._spelled(context, each))
            yield  # each tokenizes the whole question, while other callers wait
        known = [[token for token in ids if token != LACKING] for ids in spelled]
        losses = yield from self.model.choice_losses(self.model.read(context), known)
        nats = np.array(
            [
                own.sum(dtype=float) + LACKING_BITS * math.log(2) * ids.count(LACKING)
                for own, ids in zip(losses, spelled, strict=True)
            ]
        )
        if not np.isfinite(nats).all():
            raise QueryError(FailureKind.NAN, "the model's output holds NaN or infinity")
        return np.asarray(-nats if by_letter else -nats / [len(ids) for ids in spelled])

    def _spelled(self, context: Context, choice: str) -> list[int]:
        """In its own tokens, where they leave the context's as they were."""
        tokenizer = self.model.tokenizer
        if isinstance(context, str):
            alone, whole = tokenizer.encode(context), tokenizer.encode(context + choice)
            if whole[: len(alone)] == alone != whole:
                return whole[len(alone) :]
        return [segment.token for segment in tokenizer.cut(context, choice)]


@dataclass(frozen=True)
class Accuracy:
    questions: int
    correct: int
    accuracy: float
    interval: tuple[float, float]
    baseline: float  # the accuracy of always giving the commonest answer


def accuracy(made: Sequence[tuple[Question, int]]) -> Accuracy:
    """Of questions, each with the place that was chosen."""
    correct = sum(question.answer == chosen for question, chosen in made)
    commonest = max(Counter(question.answer for question, _ in made).values())
    return Accuracy(
        len(made), correct, correct / len(made), wilson(correct, len(made)), commonest / len(made)
    )


def wilson(correct: int, total: int) -> tuple[float, float]:
    """A 95% interval for a proportion, which stays sound for few questions and near 0 or 1."""
    centre = correct + Z_95**2 / 2
    spread = Z_95 * math.sqrt(correct * (total - correct) / total + Z_95**2 / 4)
    return max(0.0, (centre - spread) / (total + Z_95**2)), min(1.0, (centre + spread) / (total + Z_95**2))
