"""Generate and Tokenize as plain values, and the limits that both sides enforce."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from protocol.errors import FailureKind, QueryError
from protocol.synapse import MAX_MESSAGES, MAX_VOCAB_SIZE, require_within

MAX_PROMPTS = 128
MAX_PROMPT_BYTES = 1 << 20  # of text, in all of a call's prompts
MAX_PROMPT_IDS = 1 << 19  # likewise
MAX_NEW_TOKENS = 16_384
MAX_STOPS = 16
MAX_STOP_CHARS = 256
MAX_TOP_LOGPROBS = 20
MAX_REPLY_TOKENS = 1 << 19  # made, echoed or listed as an alternative
MAX_PIECE_BYTES = 8 << 20
PULSE_SECONDS = 1  # a server with nothing to send says so this often
MAX_WAIT_SECONDS = 600  # that a caller waits for a piece while the pulse goes on
LEAST_LOGPROB = -9_999.0  # stands for any that is less, since JSON has no infinity

# The details of two refusals begin with these words, so that a caller can tell them from the rest.
OVER_WINDOW = "over the window"
NO_CHAT_TEMPLATE = "no chat template"


@dataclass(frozen=True)
class Chat:
    """A conversation, for the server's chat template. Each message has a `role` and a `content`."""

    messages: Sequence[Mapping[str, str]]


Prompt = str | list[int] | Chat  # ids are the server's own


@dataclass(frozen=True)
class GenerationRequest:
    """Prompts to continue, each by itself."""

    prompts: Sequence[Prompt]
    max_tokens: int | None = None  # None is as many as fit the window
    temperature: float = 0
    top_p: float = 1
    seed: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None  # alternatives to list beside each token; None lists no tokens at all
    echo: bool = False  # send the prompt first, with its log-probabilities
    truncate: bool = False  # drop the oldest tokens of a text that outgrows the window, and do not refuse

    def check(self) -> None:
        """Raise QueryError if the request is over a limit."""
        check_prompts(self.prompts)
        require_within("max_tokens", self.max_tokens or 0, 0, MAX_NEW_TOKENS)
        require_within("logprobs", self.logprobs or 0, 0, MAX_TOP_LOGPROBS)
        require_within("stop strings", len(self.stop), 0, MAX_STOPS)
        for stop in self.stop:
            require_within("characters in a stop string", len(stop), 1, MAX_STOP_CHARS)
        if not (0 <= self.temperature < math.inf and 0 <= self.top_p <= 1):
            raise QueryError(
                FailureKind.BAD_REQUEST, "temperature must be finite and not negative, and top_p from 0 to 1"
            )


def check_prompts(prompts: Sequence[Prompt]) -> None:
    require_within("prompts", len(prompts), 1, MAX_PROMPTS)
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    messages = [message for prompt in prompts if isinstance(prompt, Chat) for message in prompt.messages]
    texts += [text for message in messages for text in message.values()]
    rows = [prompt for prompt in prompts if isinstance(prompt, list)]
    require_within("messages", len(messages), 0, MAX_MESSAGES)
    require_within("bytes of prompt", sum(len(text.encode()) for text in texts), 0, MAX_PROMPT_BYTES)
    require_within("token ids in the prompt", sum(map(len, rows)), 0, MAX_PROMPT_IDS)
    for row in filter(None, rows):
        for token in (min(row), max(row)):
            require_within("token id in the prompt", token, 0, MAX_VOCAB_SIZE - 1)


class FinishReason(StrEnum):
    END = "end"  # the model ended the text
    STOP = "stop"  # at a stop string
    LENGTH = "length"  # at max_tokens, or the end of the window


@dataclass(frozen=True)
class Token:
    """A token, with the model's own log-probability for it: before temperature and top-p."""

    text: bytes  # a special token's name
    special: bool = False
    logprob: float | None = None  # None where no token comes before it
    top: Sequence["Token"] = ()  # the likeliest in its place, likeliest first


@dataclass(frozen=True)
class Piece:
    """The next part of one prompt's answer. Its text is whole characters, so it may lag behind its tokens."""

    index: int  # of the prompt
    text: str
    prompt_tokens: int
    new_tokens: int  # made so far; 0 in an echo
    tokens: Sequence[Token] = ()
    finish: FinishReason | None = None  # in the prompt's last piece
    truncated: bool = False  # whether the model has lost sight of the text's start


@dataclass(frozen=True)
class Tokenized:
    """A prompt in the server's tokens, and what a caller must know to build its own."""

    ids: list[int]
    text: str  # that the ids spell, with special tokens by name
    window: int
    bos_token: str  # empty where there is none
    eos_token: str
