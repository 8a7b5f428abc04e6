"""What every format is read into."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from protocol.errors import InputError
from protocol.synapse import Message
from protocol.vocab.standard import StandardVocabulary, standard_vocabulary

LONGEST_STANDARD_TOKEN = 128
CJK_PUNCTUATION = "、。〈〉《》「」『』【】〔〕〜・！（），．：；？［］｛｝｡｢｣､"
CUT = re.compile(rf"(?<=\S)(?=\s)|(?<=[^\W\d_])(?=[{CJK_PUNCTUATION}])")  # between words
WORD_END = re.compile(r"[!-~][ \n]")  # no standard token reaches across one


class Turn(NamedTuple):
    """A message of a conversation, as a range of the document's characters."""

    role: str  # system, user or assistant
    start: int
    end: int


@dataclass(frozen=True)
class Document:
    text: str  # in NFC
    prompt_chars: int = 0  # the response is text[prompt_chars:]
    is_short: bool = False  # blank or under two tokens, so there is nothing to predict
    turns: tuple[Turn, ...] = ()  # of a conversation, whose text is its messages with line breaks between


class Reading(NamedTuple):
    """A document as a reader gives it."""

    document: Document
    where: str  # "FILE, line 7"
    fields: tuple[str, ...] = ()  # of a record, that it was made from


def make_document(response: str, prompt: str = "") -> Document:
    text = unicodedata.normalize("NFC", prompt + response)
    return Document(text, min(len(text), len(unicodedata.normalize("NFC", prompt))), _is_short(text))


def make_conversation(messages: Iterable[Message]) -> Document:
    """Messages with no words are left out. As plain text, the last one is the response."""
    text, turns = "", []
    for role, content in messages:
        if content := unicodedata.normalize("NFC", content):
            text += "\n" if text and not text[-1].isspace() else ""
            turns.append(Turn(role, len(text), len(text) + len(content)))
            text += content
    return Document(text, turns[-1].start if turns else 0, _is_short(text), tuple(turns))


def _is_short(text: str) -> bool:
    if not text or text.isspace():
        return True
    if len(text) > LONGEST_STANDARD_TOKEN or WORD_END.search(text):
        return False
    standard = _standard()
    return len(standard.encode(text) if standard else text) < 2


@cache
def _standard() -> StandardVocabulary | None:
    """None on a machine that cannot reach the hub, which then keeps every word."""
    try:
        return standard_vocabulary()
    except InputError:
        return None
