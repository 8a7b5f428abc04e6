"""The turns of a chat, in OpenAI's format, ShareGPT's, or as token ids."""

from typing import Any

from neurons.corpus.record import Record

WORDLESS = {"tool_calls", "function_call", "audio", "refusal"}  # a turn with one of these needs no content
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
}  # anyone else is a user
MEDIA = {"image_url", "input_audio", "file"}


def what_is_said(record: Record, turns: list[Any]) -> list[Any]:
    """Everything said, in order. The last of it is the response. Calls of tools and media are not text."""
    said = []
    for turn in turns:
        match turn:
            case {"input_ids": prompt, "labels": response}:
                said += [prompt, response]
            case {"content": [dict(), *_] as parts}:
                said.append("\n".join(filter(None, (_text_of(record, part) for part in parts))))
            case {"content": content}:
                said.append(content if content not in (None, []) else turn.get("refusal"))
            case {"value": value}:
                said.append(value)
            case dict() if WORDLESS & turn.keys():
                said.append(turn.get("refusal"))
            case _:
                raise record.error("each turn must have `content`, or `input_ids` and `labels`.")
    return said


def role_of(turn: dict[str, Any]) -> str:
    return ROLES.get(str(turn.get("role") or turn.get("from")).lower(), "user")


def _text_of(record: Record, part: Any) -> str:
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind in MEDIA:
            return ""
    raise record.error("each part of a turn's `content` must be text, an image, audio or a file.")
