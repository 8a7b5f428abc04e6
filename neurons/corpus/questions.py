"""Multiple-choice questions, from the layouts in which they are commonly published."""

import contextlib
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile, islice, takewhile
from pathlib import Path
from typing import Any

from loguru import logger

from neurons.config.dataset import Dataset, as_typed
from neurons.corpus.copies import as_given, named_as_given
from neurons.corpus.document import Document, make_document
from neurons.corpus.kinds import RECORDS, kind_of
from neurons.corpus.record import Record, Unreadable, field_name, nested
from neurons.corpus.sources import list_sources, warn_of_skipped
from neurons.corpus.structured import read_records
from protocol.errors import InputError
from protocol.synapse import Asked

LETTERS = string.ascii_lowercase
CHOICES = ("choices", "options")
ANSWER = ("answer", "answerkey", "answer_key")
SUBJECT = ("subject", "category")
READINGS = ("label", "index", "text")
NAMES = ("question", *CHOICES, *ANSWER)
PASSAGE = ("passage", "article", "context")


@dataclass(frozen=True)
class Question:
    subject: str
    text: str
    choices: tuple[str, ...]
    answer: int

    @property
    def asked(self) -> Asked:
        return Asked(self.text, self.choices)

    def answered(self, choice: int) -> Document:
        return make_document(f" {self.choices[choice]}", f"{self.text}\nAnswer:")


def load_questions(path: Path, settings: Dataset) -> list[Question]:
    """Those of a file, or of a folder, which may also have a README or a dataset_info.json."""
    saved_as = settings.encoding, settings.quotes
    found, questions = list_sources(path), []
    warn_of_skipped({file: found.skipped[file] for file in found.missed})
    for each in found.sources:
        with named_as_given(each.path):
            if each.kind == "json" and not each.named:
                is_wanted = any(map(_is_question, islice(_records(each.path, *saved_as), 1)))
            else:
                is_wanted = each.named or each.kind in RECORDS or holds_questions(each.path, *saved_as)
            questions += read_questions(each.path, *saved_as) if is_wanted else []
    if not questions:
        raise InputError(f"{as_typed(path)} holds no questions.")
    return questions


def holds_questions(path: Path, encoding: str | None, quotes: bool | None = None) -> bool:
    # A file that cannot be read is left to the corpus reader, which knows more names and explains itself.
    with contextlib.suppress(InputError):
        return any(map(_is_question, islice(_records(path, encoding, quotes), 1)))
    return False


def _is_question(record: Record) -> bool:
    names = record.fields.keys()
    return "question" in names and (not names.isdisjoint(CHOICES) or names >= {"a", "b"})


@dataclass(frozen=True)
class _Draft:
    record: Record
    text: str
    choices: tuple[str, ...]
    meanings: dict[str, int]  # the choice that the answer names, under each reading that fits it


def read_questions(path: Path, encoding: str | None, quotes: bool | None = None) -> list[Question]:
    """Where choices are numbers, "2" may be an index or a choice's text. The rest of the file tells which."""
    drafts = [_draft(record) for record in _records(path, encoding, quotes)]
    common = [reading for reading in READINGS if all(reading in draft.meanings for draft in drafts)]
    if drafts and all("from one" in draft.meanings for draft in drafts):
        if common[:1] == ["index"]:
            doubt = "no answer is 0 or the number of the last choice, so they could count from 0 or from 1"
            if drafts[0].record.fields.keys().isdisjoint(CHOICES):  # columns A, B and so on have no index
                raise drafts[0].record.error(f"{doubt}. Give each answer's letter.")
            logger.warning("{}: {}. They are read as indexes of the list, from 0.", as_given(path), doubt)
        common = common or ["from one"]
    return [_question(draft, common, path.name.partition(".")[0]) for draft in drafts]


def _records(path: Path, encoding: str | None, quotes: bool | None) -> Iterator[Record]:
    """A table with no header is read as MMLU is published: the question, its choices, the answer's letter."""

    def read(*names: str) -> Iterator[Record]:
        return read_records(path, encoding=encoding, names=names, quotes=quotes)

    if kind_of(path) in ("csv", "xlsx"):
        with contextlib.suppress(InputError):
            rows = dropwhile(lambda row: len(_cells(row)) == 1, read("column_1"))  # titles
            if (first := next(rows, None)) and _ends_in_a_letter(first):
                return map(_as_mmlu, chain([first], rows))
    return read(*NAMES)


def _cells(record: Record) -> list[str]:
    """Without the empty ones at the end."""
    cells = list(record.fields.values())
    while not cells[-1].strip():
        cells.pop()
    return cells


def _ends_in_a_letter(record: Record) -> bool:
    cells = [field_name(cell) for cell in _cells(record)]
    letters = list(LETTERS[: len(cells) - 2])
    is_header = "question" in cells or bool(re.fullmatch(r"[a-z_]*", cells[0]))  # a name, such as id or text
    return len(letters) >= 2 and cells[-1] in letters and not is_header


def _as_mmlu(record: Record) -> Record:
    question, *rest = _cells(record)
    *choices, answer = rest or [""]
    if re.fullmatch(r"[Qq]?\d+", question):
        raise record.error(f"{question!r} is no question. Add a header, such as id,question,A,B,C,D,answer.")
    fields = {"question": question, **dict(zip(LETTERS, choices, strict=False)), "answer": answer}
    return Record(fields, record.where)


def _draft(record: Record) -> _Draft:
    text = _text(record, "the question", _field(record, "question"))
    for name in (name for name in PASSAGE if isinstance(record.fields.get(name), str)):
        if (passage := record.fields[name].strip()) and passage not in text:
            text = f"{_text(record, 'the passage', passage)}\n{text}"
    labels, values = _choices(record)
    while values and values[-1] in ("", None):  # a table is as wide as its widest question
        del labels[-1], values[-1]
    if not 2 <= len(values) <= len(LETTERS):
        raise record.error(f"a question needs 2 to {len(LETTERS)} choices, and this has {len(values)}.")
    choices = tuple(_text(record, "a choice", value) for value in values)
    return _Draft(record, text, choices, _meanings(record, labels, choices))


def _question(draft: _Draft, readings: Sequence[str], subject: str) -> Question:
    record = draft.record
    # Where no one reading fits the whole file, a number could count from 0 or from 1.
    answers = [draft.meanings[each] for each in readings or ("label", "text") if each in draft.meanings]
    if not answers:
        raise record.error(
            "the answer is a number, and the file's answers do not all count from 0, or all from 1. "
            "Give its letter."
        )
    # A label wins, and a JSON number is an index, if it can be one throughout.
    settled = "label" in (readings or draft.meanings)
    settled |= bool(readings) and not isinstance(_field(record, *ANSWER), str)
    if len(set(answers)) > 1 and not settled:
        raise record.error("the answer is one choice's text and another's index. Give its letter.")
    if name := next((name for name in SUBJECT if str(record.fields.get(name) or "").strip()), None):
        subject = _text(record, f"the {name}", _field(record, name))
    return Question(subject, draft.text, draft.choices, answers[0])


def _field(record: Record, *names: str) -> Any:
    for name in names:
        if isinstance(value := record.fields.get(name), Unreadable):
            raise record.error(value.problem)
        if name in record.fields:
            return value
    raise record.error(
        f"there is no field {names[0]!r}. A question has question, choices (or A, B and so on) and answer."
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
        return columns, [_field(record, column) for column in columns]
    match value := nested(_field(record, *CHOICES)):
        case [{"label": _, "text": _}, *_] if all(isinstance(each, dict) for each in value):
            return [each.get("label") for each in value], [each.get("text") for each in value]
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):
            return labels, texts
        case dict():
            return list(value), list(value.values())
        case list():
            return [LETTERS[at % 26] for at in range(len(value))], value
    raise record.error('the choices must be a JSON list such as ["yes", "no"], or columns A, B, C and so on.')


def _meanings(record: Record, labels: list[Any], choices: tuple[str, ...]) -> dict[str, int]:
    given = _text(record, "the answer", _field(record, *ANSWER))
    readings = {
        "label": (given.lower().strip("()."), [str(label).strip().lower() for label in labels]),
        "index": (given.removesuffix(".0"), [str(at) for at in range(len(choices))]),
        "from one": (given.removesuffix(".0"), [str(at + 1) for at in range(len(choices))]),
        "text": (given, list(choices)),
    }
    meanings = {name: known.index(word) for name, (word, known) in readings.items() if word in known}
    in_any_case = [at for at, choice in enumerate(choices) if choice.casefold() == given.casefold()]
    if len(in_any_case) == 1:
        meanings["text"] = in_any_case[0]
    if not meanings:
        raise record.error(
            f"the answer {given[:40]!r} names none of the {len(choices)} choices. "
            "Give its letter, its index from 0, or its text."
        )
    return meanings
