"""Multiple-choice questions, from the layouts in which they are commonly published."""

import contextlib
import json
import string
import unicodedata
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from neurons.corpus.document import Document, make_document
from neurons.corpus.record import Record
from neurons.corpus.records import read_records
from protocol.errors import InputError

LETTERS = string.ascii_lowercase
CHOICES = ("choices", "options")
ANSWER = ("answer", "answerkey", "answer_key")
NAMES = ("question", *CHOICES, *ANSWER)


@dataclass(frozen=True)
class Question:
    subject: str
    text: str
    choices: tuple[str, ...]
    answer: int

    def answered(self, choice: int) -> Document:
        return make_document(f" {self.choices[choice]}", f"{self.text}\nAnswer:")


def holds_questions(path: Path, encoding: str | None) -> bool:
    # A file that cannot be read is left to the corpus reader, which knows more names and explains itself.
    with contextlib.suppress(InputError):
        for record in read_records(path, encoding=encoding, names=NAMES):
            names = record.fields.keys()
            return "question" in names and (not names.isdisjoint(CHOICES) or names >= {"a", "b"})
    return False


def read_questions(path: Path, encoding: str | None) -> list[Question]:
    return [_question(record) for record in read_records(path, encoding=encoding, names=NAMES)]


def _question(record: Record) -> Question:
    text = _text(record, "the question", _field(record, "question"))
    labels, values = _choices(record)
    if not 2 <= len(values) <= len(LETTERS):
        raise record.error(f"a question needs 2 to {len(LETTERS)} choices, and this has {len(values)}.")
    choices = tuple(_text(record, "a choice", value) for value in values)
    subject = str(record.fields.get("subject") or "").strip() or "other"
    return Question(subject, text, choices, _answer(record, labels, choices))


def _field(record: Record, *names: str) -> Any:
    for name in names:
        if name in record.fields:
            return record.fields[name]
    raise record.error(
        f"there is no field {names[0]!r}. A question has the fields question, choices and answer."
    )


def _text(record: Record, what: str, value: Any) -> str:
    if not isinstance(value, str | int | float) or not (text := str(value).strip()):
        raise record.error(f"{what} must be text, and not empty.")
    try:
        return unicodedata.normalize("NFC", text.encode().decode())
    except UnicodeError:
        raise record.error(f"{what} is not valid Unicode. Fix or remove the record.") from None


def _choices(record: Record) -> tuple[list[Any], list[Any]]:
    """The choices' labels, and the choices."""
    fields = record.fields
    if "a" in fields and fields.keys().isdisjoint(CHOICES):
        columns = list(takewhile(fields.__contains__, LETTERS))
        while columns and fields[columns[-1]] in ("", None):  # a table is as wide as its widest question
            columns.pop()
        return columns, [fields[column] for column in columns]
    value = _field(record, *CHOICES)
    if isinstance(value, str):  # a cell of a table
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    match value:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return labels, texts
        case dict():
            return list(value), list(value.values())
        case list():
            return list(LETTERS[: len(value)]), value
    raise record.error('the choices must be a JSON list such as ["yes", "no"], or columns A, B, C and so on.')


def _answer(record: Record, labels: list[Any], choices: tuple[str, ...]) -> int:
    value = _field(record, *ANSWER)
    given = _text(record, "the answer", value)
    names = [str(label).strip().lower() for label in labels]
    if (label := given.lower().strip("().")) in names:
        return names.index(label)
    meanings = {at for at in range(len(choices)) if given in (str(at), f"{at}.0")}
    if given in choices and (isinstance(value, str) or not meanings):
        meanings.add(choices.index(given))
    if len(meanings) > 1:
        raise record.error(f"the answer {given!r} is one choice's text and another's index. Give its letter.")
    if not meanings:
        raise record.error(
            f"the answer {given[:40]!r} names none of the {len(choices)} choices. "
            "Give its letter, its index from 0, or its text."
        )
    return meanings.pop()
