"""Which of a record's fields hold its text: the one with most of it, unless a known name says another."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from neurons.corpus.dialogue import as_turns
from neurons.corpus.record import Record, field_name, field_names, nested, size_of

TEXT = ("text", "content", "contents", "body", "document", "article", "passage", "raw_content", "markdown")
TOKENS = ("tokens", "input_ids", "token_ids")
EXACT_PAIRS = [("prompt", "response"), ("prompt", "completion")]  # joined as they are, as their trainers do
PAIRS = [*EXACT_PAIRS, ("instruction", "output"), ("instruction", "response"), ("question", "answer")]
PAIRS += [("question", "response"), ("input", "output")]
BEFORE, BETWEEN = ("system", "system_prompt", "history"), ("input", "context")  # any record may lack these
USUAL_NAMES = frozenset(chain(TEXT, TOKENS, *PAIRS, ["messages", "conversations", "turns"]))
NUMBER = re.compile(r"[-+\s.,:/]*\d[-+\d\s.,:/]*|(?i:n/?a|nan|null|none|unknown)")  # or a date, or a gap
NOT_PROSE = re.compile(rf"[!-~]*|.{{1,200}}\.[a-z][a-z\d]{{1,4}}|{NUMBER.pattern}")  # an id, a file's name
SAMPLE_RECORDS, SAMPLE_CHARS, FAR_MORE = 1_000, 4 << 20, 2


def named_fields(flag: str | None) -> list[str]:
    return [field_name(name) for name in (flag or "").split(",") if name.strip()]


def choose_fields(records: Iterator[Record], flag: str | None) -> tuple[tuple[str, ...], Iterator[Record]]:
    """The fields' names, of which the last is the text or the response; and all the records again."""
    sample, size = [], 0
    for record in records:
        sample.append(record)
        if flag or len(sample) == SAMPLE_RECORDS or (size := size + size_of(record.fields)) > SAMPLE_CHARS:
            break
    asked = [field_name(flag)] if flag and sample and field_name(flag) in sample[0].fields else []
    names = asked or named_fields(flag) or (_choose(sample) if sample else ())
    return tuple(names), chain(sample, records)


def _choose(sample: list[Record]) -> tuple[str, ...]:
    columns: dict[str, list[Any]] = {}
    for name, value in chain.from_iterable(record.fields.items() for record in sample):
        columns.setdefault(name, []).extend([nested(value)] if size_of(value) else [])
    sizes = {name: _text_in(name, values) for name, values in columns.items()}
    pair = next((pair for pair in PAIRS if columns.keys() >= {*pair} and "choices" not in columns), ())
    chats = [name for name in columns if name not in pair and as_turns(name, (columns[name] or [None])[0])]
    before = [name for name in BEFORE if columns.get(name) and name not in chats]
    between = [name for name in BETWEEN if name in columns and name not in pair and pair not in EXACT_PAIRS]
    known: list[tuple[str, ...]] = [(name,) for name in TEXT if name in columns and name not in chats]
    known += [(*before, name) for name in chats] + ([(*before, pair[0], *between, pair[1])] if pair else [])
    known = [names for names in known if any(map(sizes.get, names))] or known
    known = known or [(name,) for name in TOKENS if sizes.get(name)]
    words = [name for name in columns if not all(NUMBER.fullmatch(str(value)) for value in columns[name])]
    best = known[0] if known else (max(words or columns, key=sizes.__getitem__, default=""),)
    size = sum(sizes.get(name, 0) for name in best)
    # With no known name, a title must not stand in for text that lies deeper, as in an export of chats.
    others = [name for name in columns if name not in best]
    rival = max(
        (sizes[name] if known else _text_in("", _leaves(columns[name])) for name in others), default=0
    )
    is_alone = len(columns) == 1 or (len(words) == 1 and not isinstance(columns[words[0]][0], str))
    if len(known) > 1 or (rival > FAR_MORE * size if known else size <= FAR_MORE * rival and not is_alone):
        raise sample[0].error(
            f"cannot tell which field holds the text; the fields are {field_names(columns)}. "
            "Choose with --dataset.field NAME or PROMPT,RESPONSE, or leave the file out."
        )
    return best


def _leaves(values: list[Any]) -> list[Any]:
    nodes = list(values)
    for node in nodes:  # which grow meanwhile
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else []
    return [node for node in nodes if isinstance(node, str)]


def _text_in(name: str, values: list[Any]) -> int:
    """In bytes. A value that is repeated, such as a label, counts once."""
    prose = {value for value in values if isinstance(value, str) and not NOT_PROSE.fullmatch(value)}
    lists = [value for value in values if not isinstance(value, str | int | float)]
    lists = [value for value in lists if name in TOKENS or as_turns(name, value)]
    return len("".join(prose).encode(errors="replace")) + size_of(lists)
