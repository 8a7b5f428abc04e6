"""Multiple-choice accuracy: a model picks the choice with the highest mean token log-probability."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from neurons.corpus.examples import encode
from neurons.corpus.questions import Question
from neurons.model.backend import Backend
from protocol.errors import FailureKind, InputError, QueryError
from utils.progress import ProgressBar

Z_95 = 1.959964


@dataclass(frozen=True)
class Attempt:
    question: Question
    scores: list[float]  # mean log-probability a token, for each choice

    @property
    def chosen(self) -> int:
        return self.scores.index(max(self.scores))

    def report(self) -> dict[str, object]:
        question = self.question
        return {
            "subject": question.subject,
            "answer": question.answer,
            "chosen": self.chosen,
            "scores": self.scores,
        }


@dataclass(frozen=True)
class Accuracy:
    questions: int
    correct: int
    accuracy: float
    interval: tuple[float, float]
    baseline: float  # the accuracy of always giving the commonest answer


def attempts(model: Backend, questions: Sequence[Question]) -> Iterator[Attempt]:
    with ProgressBar(len(questions)) as bar:
        for done, question in enumerate(questions, 1):
            answered = [question.answered(at) for at in range(len(question.choices))]
            rows = model.token_losses(
                *zip(*(encode(each, model.tokenizer) for each in answered), strict=True)
            )
            if not np.isfinite(np.concatenate(rows)).all():
                raise QueryError(FailureKind.NAN, "the model's output holds NaN or infinity")
            if not all(map(len, rows)):
                raise InputError(f"the tokenizer has no token for a choice of {question.text[:60]!r}.")
            yield Attempt(question, [-float(row.mean()) for row in rows])
            bar.update(done, f"Question {done:,}/{len(questions):,}")


def tally(made: Sequence[Attempt]) -> Accuracy:
    correct = sum(attempt.chosen == attempt.question.answer for attempt in made)
    commonest = max(Counter(attempt.question.answer for attempt in made).values())
    return Accuracy(
        len(made), correct, correct / len(made), wilson(correct, len(made)), commonest / len(made)
    )


def wilson(correct: int, total: int) -> tuple[float, float]:
    """A 95% interval for a proportion, which stays sound for few questions and near 0 or 1."""
    centre = correct + Z_95**2 / 2
    spread = Z_95 * math.sqrt(correct * (total - correct) / total + Z_95**2 / 4)
    return max(0.0, (centre - spread) / (total + Z_95**2)), min(1.0, (centre + spread) / (total + Z_95**2))
