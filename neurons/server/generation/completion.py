"""One prompt's answer in the making: from logits to a token, and from tokens to text that can be sent."""

import codecs
from collections import abc
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from neurons.engine.sequence import Request, Sequence
from neurons.engine.worker import GENERATION
from neurons.model.backend import Backend, require_finite
from neurons.model.tokenizer import Tokenizer
from neurons.server.generation.prompts import (
    adds_space,
    begun_row,
    prompt_ids,
    prompt_texts,
    spell,
    token_text,
)
from protocol.errors import FailureKind, QueryError
from protocol.rpc.generation import (
    LEAST_LOGPROB,
    MAX_NEW_TOKENS,
    OVER_WINDOW,
    Chat,
    FinishReason,
    GenerationRequest,
    Piece,
    Token,
)

ECHO_TOKENS = 256  # in a piece
LEAST_TEMPERATURE = 1e-6  # any less is greedy

Outlet = Callable[[Piece | Exception], None]


class Completion(Request):
    """A request that samples its own tokens. Its pieces, or the error that ends it, go to `send`."""

    def __init__(
        self, model: Backend, window: int, request: GenerationRequest, index: int, send: Outlet
    ) -> None:
        super().__init__(model, GENERATION, window)
        self._request, self._index, self._send = request, index, send
        self._prompt = prompt = request.prompts[index]
        tokenizer = model.tokenizer
        self._given = prompt_ids(tokenizer, prompt)
        row = begun_row(model, prompt, self._given)
        self.prompt_tokens = len(row)
        self.max_tokens = self._allowance()
        self._new_tokens = 0
        self._truncated = len(row) > window
        self.sequence = Sequence(self, model.newest(row, window))
        self.sequences = [self.sequence]
        self._random = np.random.default_rng(None if request.seed is None else [request.seed, index])
        self._detokenizer = Detokenizer(request.stop)
        # A tokenizer that writes a space before every text would put one before the assistant's turn.
        self._drops_space = isinstance(prompt, Chat) and adds_space(tokenizer)

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - self._new_tokens

    def echo(self, scored: abc.Sequence[Token]) -> None:
        """Send the prompt, less any BOS that was added. `scored` is every token of the row but the first."""
        tokenizer, tokens = self.model.tokenizer, []
        if self._request.logprobs is not None and self._given:
            first = Token(b"", special=not tokenizer.tokens[self.sequence.tokens[0]])
            given = zip(
                [first, *scored][-len(self._given) :], prompt_texts(tokenizer, self._given), strict=True
            )
            tokens = [replace(token, text=text) for token, text in given]
        text = self._prompt if isinstance(self._prompt, str) else spell(tokenizer, self._given)
        for start in range(0, max(len(tokens), 1), ECHO_TOKENS):
            self._emit("" if start else text, tokens[start : start + ECHO_TOKENS])

    def predicted(self) -> None:
        """Add the token that follows, and send what it settles."""
        request, tokenizer, logits = self._request, self.model.tokenizer, self.sequence.logits
        assert logits is not None
        token = sample(logits.cpu().numpy(), request.temperature, request.top_p, self._random)
        top = request.logprobs
        scored = [] if top is None else scored_tokens(tokenizer, logits[None], [token], top)
        self._new_tokens += 1
        outgrown = self.sequence.append(token)
        ended = token == tokenizer.eos or token in tokenizer.ends
        # A special token is written by name, since it may be a mark, as around reasoning, or a stop string.
        data = b"" if ended else tokenizer.tokens[token] or tokenizer.special_names.get(token, "").encode()
        if self._drops_space and self._new_tokens == 1:
            data = data.removeprefix(b" ")
        text = self._detokenizer.add(data, final=ended or not self.tokens_left)
        if self._detokenizer.stopped:
            return self._emit(text, scored, FinishReason.STOP)
        if ended or not self.tokens_left:
            return self._emit(text, scored, FinishReason.END if ended else FinishReason.LENGTH)
        self._truncated |= outgrown
        return self._emit(text, scored)

    def finish_empty(self) -> None:
        """End an answer for which no token was asked."""
        self._emit("", (), FinishReason.LENGTH)

    def fail(self, error: Exception) -> None:
        self._send(error)

    def _emit(self, text: str, tokens: abc.Sequence[Token], finish: FinishReason | None = None) -> None:
        if finish:
            self.end()
        self._send(
            Piece(self._index, text, self.prompt_tokens, self._new_tokens, tokens, finish, self._truncated)
        )

    def _allowance(self) -> int:
        """The most tokens to make. Raises QueryError if they would not fit the window."""
        request, room = self._request, self.window - self.prompt_tokens
        wanted = min(max(room, 1), MAX_NEW_TOKENS) if request.max_tokens is None else request.max_tokens
        if wanted > room and (request.echo or not request.truncate):
            raise QueryError(
                FailureKind.BAD_REQUEST,
                f"{OVER_WINDOW}: this model's maximum context length is {self.window:,} tokens, "
                f"but the prompt has {self.prompt_tokens:,} and the answer may take {wanted:,}",
            )
        return wanted


class Detokenizer:
    def __init__(self, stops: abc.Sequence[str]) -> None:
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


def sample(logits: NDArray[np.float32], temperature: float, top_p: float, random: np.random.Generator) -> int:
    """One token from one row's logits. `top_p` keeps the fewest tokens that hold that much probability."""
    best = int(logits.argmax())  # a NaN counts as the greatest
    require_finite(torch.as_tensor(logits[best]))
    if temperature < LEAST_TEMPERATURE or top_p == 0:
        return best
    odds = np.exp((logits - logits[best]).clip(min=LEAST_LOGPROB) * (1 / temperature))
    if top_p < 1:
        falling = np.sort(odds)[::-1]
        mass = falling.cumsum(dtype=np.float64)
        odds[odds < falling[mass.searchsorted(top_p * mass[-1])]] = 0
    mass = odds.cumsum(dtype=np.float64)
    return int(mass.searchsorted(random.random() * mass[-1], "right"))


def scored_tokens(tokenizer: Tokenizer, logits: Tensor, ids: abc.Sequence[int], top: int) -> list[Token]:
    """The token `ids[r]` under each row of logits [rows, vocabulary], with the `top` likeliest."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(ids, device=logits.device)[:, None])[:, 0]
    require_finite(chosen.clamp_min(LEAST_LOGPROB))  # one bad logit spoils its whole row
    values, others = logprobs.topk(min(top, logits.shape[1]))

    def token(at: int, logprob: float, alternatives: abc.Sequence[Token] = ()) -> Token:
        special = not tokenizer.tokens[at]
        return Token(token_text(tokenizer, at), special, max(logprob, LEAST_LOGPROB), alternatives)

    tops = [list(map(token, *row)) for row in zip(others.tolist(), values.tolist(), strict=True)]
    return list(map(token, ids, chosen.tolist(), tops))
