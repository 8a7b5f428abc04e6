"""The turns of a chat, which is known by its shape: OpenAI's, ShareGPT's, or token ids."""

import re
from typing import Any

from neurons.corpus.record import Record, as_rows, nested

DIALOGUES = ("turns", "messages", "conversations")  # under these names, turns need no speaker
SPEAKER, WORDS = ("role", "from", "speaker", "sender"), ("content", "value", "text", "refusal")
WORDLESS = {"tool_calls", "function_call", "audio"}  # a turn with one of these needs no content
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "agent"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], ""),  # a call is not text
}  # anyone else is a user
PRINTED = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


def as_turns(name: str, value: Any) -> list[Any] | None:
    """None if the value is no chat."""
    turns = as_rows(nested(value))
    if isinstance(turns, list) and turns and isinstance(first := nested(turns[0]), dict):
        speaks = not first.keys().isdisjoint(SPEAKER) and not first.keys().isdisjoint([*WORDS, *WORDLESS])
        if speaks or name in DIALOGUES:
            return list(map(nested, turns))
    return None


def what_is_said(record: Record, name: str, value: Any, role: str) -> list[tuple[str, Any]] | None:
    """Each turn's role and words, or None if the value is no chat. `role` is for a turn that names none."""
    if (turns := as_turns(name, value)) is None:
        if name == "history" and isinstance(pairs := nested(value), list):  # Alpaca's
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                raise record.error("`history` must be a list of [prompt, response] pairs.")
            return [said for pair in pairs for said in zip(("user", "assistant"), pair, strict=True)]
        if isinstance(value, str) and PRINTED.match(value) and nested(value) is value and name != "text":
            raise record.error(f"the chat in {name!r} is cut short, or is not valid JSON. Fix or remove it.")
        return None
    said = []
    for turn in turns:
        if isinstance(turn, dict) and {"input_ids", "labels"} <= turn.keys():
            said += [("user", turn["input_ids"]), ("assistant", turn["labels"])]
            continue
        if not isinstance(turn, dict) or turn.keys().isdisjoint([*WORDS, *WORDLESS]):
            raise record.error("each turn must have `content`, or `input_ids` and `labels`.")
        speaker, words = (next(filter(None, map(turn.get, keys)), None) for keys in (SPEAKER, WORDS))
        if isinstance(parts := as_rows(words), list) and isinstance(nested(parts[0]), dict):
            words = "\n".join(filter(None, (_text_of(record, nested(part)) for part in parts)))
        if not speaker and turn.get("type") in ("system", "human", "ai", "tool"):  # LangChain's
            speaker = turn["type"]
        if who := ROLES.get(str(speaker or role).lower(), "user"):
            said.append((who, words))
    return said


def _text_of(record: Record, part: Any) -> str:
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": str(kind)} if "text" not in kind:  # such as an image, or a call of a tool
            return ""
    raise record.error("each part of a turn's `content` must have `text`, or a `type` such as image.")
