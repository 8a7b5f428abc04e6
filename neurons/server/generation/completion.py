"""One prompt's answer in the making."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from neurons.model.backend import Backend
from neurons.server.generation.prompts import adds_space, begun_row, prompt_ids, prompt_texts, spell
from neurons.server.generation.sampling import sample, scored_tokens
from protocol.errors import FailureKind, QueryError
from protocol.rpc.generation import (
    MAX_NEW_TOKENS,
    OVER_WINDOW,
    Chat,
    FinishReason,
    GenerationRequest,
    Piece,
    Token,
)

ECHO_TOKENS = 256  # in a piece

Outlet = Callable[[Piece | Exception], None]


class Completion:
    """A row of tokens that grows. Its pieces, or the error that ends it, go to `send`."""

    def __init__(
        self, model: Backend, window: int, request: GenerationRequest, index: int, send: Outlet
    ) -> None:
        self._model, self._window, self._send = model, window, send
        self._request, self._index = request, index
        self._prompt = prompt = request.prompts[index]
        tokenizer = model.tokenizer
        self._given = prompt_ids(tokenizer, prompt)
        self.row = begun_row(model, prompt, self._given)
        self.prompt_tokens = len(self.row)
        self.max_tokens = self._allowance()
        self._new_tokens = 0
        self._truncated = False
        self._random = np.random.default_rng(None if request.seed is None else [request.seed, index])
        self._detokenizer = Detokenizer(request.stop)
        # A tokenizer that writes a space before every text would put one before the assistant's turn.
        self._drops_space = isinstance(prompt, Chat) and adds_space(tokenizer)
        self.done = False  # also set from outside, when the caller has gone
        self._fit(window)

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - self._new_tokens

    def echo(self, scored: Sequence[Token]) -> None:
        """Send the prompt, less any BOS that was added. `scored` is every token of the row but the first."""
        tokenizer, tokens = self._model.tokenizer, []
        if self._request.logprobs is not None and self._given:
            first = Token(b"", special=not tokenizer.tokens[self.row[0]])
            given = zip(
                [first, *scored][-len(self._given) :], prompt_texts(tokenizer, self._given), strict=True
            )
            tokens = [replace(token, text=text) for token, text in given]
        text = self._prompt if isinstance(self._prompt, str) else spell(tokenizer, self._given)
        for start in range(0, max(len(tokens), 1), ECHO_TOKENS):
            self._emit("" if start else text, tokens[start : start + ECHO_TOKENS])

    def extend(self, logits: Tensor) -> None:
        """Add the token that follows, given its logits [vocabulary], and send what it settles."""
        request, tokenizer = self._request, self._model.tokenizer
        try:
            token = sample(logits.cpu().numpy(), request.temperature, request.top_p, self._random)
            top = request.logprobs
            scored = [] if top is None else scored_tokens(tokenizer, logits[None], [token], top)
        except QueryError as error:
            return self.fail(error)
        self.row.append(token)
        self._new_tokens += 1
        ended = token == tokenizer.eos or token in tokenizer.ends
        data = b"" if ended else tokenizer.tokens[token]
        if self._drops_space and self._new_tokens == 1:
            data = data.removeprefix(b" ")
        text = self._detokenizer.add(data, final=ended or not self.tokens_left)
        if self._detokenizer.stopped:
            return self._emit(text, scored, FinishReason.STOP)
        if ended or not self.tokens_left:
            return self._emit(text, scored, FinishReason.END if ended else FinishReason.LENGTH)
        # Dropping a quarter at once pays for reading the row again over many tokens.
        self._fit(max(2, self._window * 3 // 4))
        return self._emit(text, scored)

    def finish_empty(self) -> None:
        """End an answer for which no token was asked."""
        self._emit("", (), FinishReason.LENGTH)

    def fail(self, error: Exception) -> None:
        self.done = True
        self._send(error)

    def _emit(self, text: str, tokens: Sequence[Token], finish: FinishReason | None = None) -> None:
        if finish:
            self.done = True
        self._send(
            Piece(self._index, text, self.prompt_tokens, self._new_tokens, tokens, finish, self._truncated)
        )

    def _fit(self, length: int) -> None:
        """Cut a row that has outgrown the window to `length`."""
        if len(self.row) > self._window:
            self.row, self._truncated = self._model.newest(self.row, length), True

    def _allowance(self) -> int:
        """The most tokens to make. Raises QueryError if they would not fit the window."""
        request, room = self._request, self._window - len(self.row)
        wanted = min(max(room, 1), MAX_NEW_TOKENS) if request.max_tokens is None else request.max_tokens
        if wanted > room and (request.echo or not request.truncate):
            raise QueryError(
                FailureKind.BAD_REQUEST,
                f"{OVER_WINDOW}: this model's maximum context length is {self._window:,} tokens, "
                f"but the prompt has {len(self.row):,} and the answer may take {wanted:,}",
            )
        return wanted


class Detokenizer:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # it may be the start of a stop string
        self.stopped = False

    def add(self, data: bytes, *, final: bool = False) -> str:
        """The text that `data` settles. At a stop string, that is what comes before it."""
        text = self._held + self._decoder.decode(data, final)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        settled = len(text) if final else self._settled(text)
        self._held = text[settled:]
        return text[:settled]

    def _settled(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
