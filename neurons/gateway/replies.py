"""A server's pieces as OpenAI's choices, in one JSON object or a stream of server-sent events."""

import codecs
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from neurons.gateway.errors import ApiError
from neurons.gateway.router import Answer
from protocol.rpc.generation import FinishReason, GenerationRequest, Piece, Token

Json = dict[str, Any]

FINISH_REASONS = {
    None: None,
    FinishReason.END: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
}


class Choice:
    """One prompt's answer. `whole` takes all of its pieces at once, or `chunks` takes each in turn."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, index: int) -> None:
        self._request, self._index = request, index

    def whole(self, pieces: Sequence[Piece]) -> Json:
        raise NotImplementedError

    def chunks(self, piece: Piece) -> list[Json]:
        raise NotImplementedError

    def _choice(self, content: Json, logprobs: Json | None, finish: FinishReason | None) -> Json:
        return {
            "index": self._index,
            **content,
            "logprobs": logprobs,
            "finish_reason": FINISH_REASONS[finish],
        }


class TextChoice(Choice):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: GenerationRequest, index: int) -> None:
        super().__init__(request, index)
        prompt = request.prompts[index]
        self._offset = len(prompt) if isinstance(prompt, str) and not request.echo else 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def whole(self, pieces: Sequence[Piece]) -> Json:
        logprobs = None if self._request.logprobs is None else self._logprobs(pieces)
        return self._choice({"text": "".join(piece.text for piece in pieces)}, logprobs, pieces[-1].finish)

    def chunks(self, piece: Piece) -> list[Json]:
        return [self.whole([piece])] if piece.text or piece.tokens or piece.finish else []

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        tokens, offsets = [token for piece in pieces for token in piece.tokens], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(token.text))
        return {
            "tokens": [_name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else _alternatives(token) for token in tokens],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _begun = False

    def whole(self, pieces: Sequence[Piece]) -> Json:
        message = {"role": "assistant", "content": "".join(piece.text for piece in pieces), "refusal": None}
        return self._choice({"message": message}, self._logprobs(pieces), pieces[-1].finish)

    def chunks(self, piece: Piece) -> list[Json]:
        chunks, logprobs = [], self._logprobs([piece])
        if not self._begun:
            self._begun = True
            chunks.append(self._choice({"delta": {"role": "assistant", "content": ""}}, None, None))
        if piece.text or (logprobs and logprobs["content"]):
            chunks.append(self._choice({"delta": {"content": piece.text}}, logprobs, None))
        if piece.finish:
            chunks.append(self._choice({"delta": {}}, None, piece.finish))
        return chunks

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        if self._request.logprobs is None:
            return None
        tokens = [token for piece in pieces if piece.finish != FinishReason.END for token in piece.tokens]
        content = [_entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in tokens]
        return {"content": content, "refusal": None}


def _name(token: Token) -> str:
    """A token that is not whole characters is written as OpenAI writes it."""
    try:
        return token.text.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.text)


def _alternatives(token: Token) -> Json:
    """The likeliest tokens, and this one. Of two that are written alike, the likelier stands."""
    alternatives: Json = {}
    for other in (*token.top, token):
        alternatives.setdefault(_name(other), other.logprob)
    return alternatives


def _entry(token: Token) -> Json:
    return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.text)}


class Reply:
    """`n` is how many times each prompt is in the request; it is counted once."""

    def __init__(self, kind: type[Choice], request: GenerationRequest, n: int, answer: Answer) -> None:
        self._kind, self._n, self._answer = kind, n, answer
        self._choices = [kind(request, index) for index in range(len(request.prompts))]
        self._head = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": answer.model,
            "system_fingerprint": answer.hotkey,
        }

    async def whole(self) -> Json:
        pieces: list[list[Piece]] = [[] for _ in self._choices]
        async for piece in self._answer.pieces:
            pieces[piece.index].append(piece)
        return self._head | {
            "object": self._kind.whole_object,
            "choices": [choice.whole(own) for choice, own in zip(self._choices, pieces, strict=True)],
            "usage": self._usage([own[-1] for own in pieces]),
        }

    async def events(self, *, include_usage: bool) -> AsyncIterator[str]:
        """A failure is the last event, with no [DONE] after it."""
        head = self._head | {"object": self._kind.chunk_object} | ({"usage": None} if include_usage else {})
        lasts = []
        try:
            async for piece in self._answer.pieces:
                if chunks := self._choices[piece.index].chunks(piece):
                    yield "".join(_event(head | {"choices": [chunk]}) for chunk in chunks)
                if piece.finish:
                    lasts.append(piece)
        except ApiError as error:
            yield _event(error.body())
            return
        if include_usage:
            yield _event(head | {"choices": [], "usage": self._usage(lasts)})
        yield "data: [DONE]\n\n"

    def _usage(self, lasts: Sequence[Piece]) -> Json:
        read = sum(piece.prompt_tokens for piece in lasts if piece.index % self._n == 0)
        made = sum(piece.new_tokens for piece in lasts)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _event(data: Json) -> str:
    # ASCII, since some clients also end a line at U+2028 and its like.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
