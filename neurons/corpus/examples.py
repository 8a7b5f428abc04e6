"""The documents that training and evaluation read: a corpus, in which question files count too."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, takewhile

from neurons.config.dataset import Dataset
from neurons.corpus.corpus import open_corpus
from neurons.corpus.document import Document
from neurons.corpus.finding import find_corpus, is_output
from neurons.corpus.questions import holds_questions, read_questions
from neurons.corpus.sources import warn_of_skipped
from neurons.model.tokenizer import Tokenizer


class Examples:
    """A corpus's documents, then its questions with their right answers. It can be read many times."""

    def __init__(self, settings: Dataset, *, allow_empty: bool = False) -> None:
        found = [source.path for source in find_corpus(settings).sources]
        # `--dataset.path . --output out` must read the same text when it resumes.
        paths = [path for path in found if path in settings.path or not is_output(path.parent)] or found
        saved_as = settings.encoding, settings.quotes
        quizzes = [path for path in paths if not settings.field and holds_questions(path, *saved_as)]
        questions = [question for path in quizzes for question in read_questions(path, *saved_as)]
        self._as_text = settings.as_text
        self._answers = [question.answered(question.answer) for question in questions]
        others = {*found} - {*paths} | {*quizzes}
        self._corpus = open_corpus(settings, allow_empty=allow_empty or bool(quizzes), leave_out=others)
        self._corpus.log()
        warn_of_skipped(
            {path: why for path, why in self._corpus.skipped.items() if not is_output(path.parent)}
        )

    def __len__(self) -> int:
        return len(self._corpus) + len(self._answers)

    def __iter__(self) -> Iterator[Document]:
        documents = chain(self._corpus, self._answers)
        return (replace(each, turns=()) for each in documents) if self._as_text else documents


def encode(document: Document, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The prompt's tokens and the response's, cut from the whole's. One that spans both is a target."""
    ids = tokenizer.encode(document.text)
    alone = tokenizer.encode(document.text[: document.prompt_chars]) if document.prompt_chars else []
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(ids, alone, strict=False)))
    return ids[:shared], ids[shared:]
