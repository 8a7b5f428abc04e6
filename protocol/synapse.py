"""The three synapses as plain values, and the limits that both sides enforce."""

import hashlib
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from protocol.errors import FailureKind, QueryError

STANDARD_VOCAB_SIZE = 50_257  # GPT-2's tokens
DEFAULT_NEXT_TOPK = 4_096
DEFAULT_LM_TOPK = 512

MAX_ROWS = 256
MAX_ROW_TOKENS = 4_096
MAX_PHRASE_TOKENS = 32
MAX_REQUEST_BYTES = 8 << 20
MAX_REPLY_BYTES = 256 << 20
MAX_CONTEXT_BYTES = 256 << 10
MAX_MESSAGES = 4_096  # in a conversation
MAX_STREAM_MESSAGES = 65_536
MAX_CHOICES = 64
MAX_SPAN_BYTES = 16 << 10
MAX_JOINED_BYTES, MAX_END_TOKENS = 16, 3
MAX_STREAM_TOKENS = 4_096
MAX_STREAM_SECONDS = 900
MAX_VOCAB_SIZE = 1 << 19
MAX_TOKEN_BYTES = 1_024
MAX_VOCABULARY_BYTES = 64 << 20
STATED_STEP_BYTES = 1_024

Offer = Literal["score", "topk", "generate"]
OFFERS: tuple[Offer, ...] = get_args(Offer)
OFFER_OF: dict[str, Offer] = {
    "Declare": "score",
    "Quota": "score",
    "Answer": "score",
    "TextCausalLMStream": "score",
    "Forward": "topk",
    "Generate": "generate",
    "Tokenize": "generate",
}


def not_offered(wanted: Offer, offers: Collection[Offer]) -> QueryError:
    has, needs = (" ".join(each for each in OFFERS if each in some) for some in (offers, {*offers, wanted}))
    detail = f"this server offers only `{has}`. Its owner would need --neuron.offer {needs}"
    return QueryError(FailureKind.NOT_OFFERED, detail)


def quota_bytes(pieces: Iterable[bytes]) -> int:
    """What contexts or tokens take from a quota. None is free, since each earns a prediction."""
    return sum(max(1, len(piece)) for piece in pieces)


def stated_bytes(size: int) -> int:
    """What a stream of this size states at its opening: rounded up, so that it shows no span's end."""
    return -(-size // STATED_STEP_BYTES) * STATED_STEP_BYTES


ROLES = ("system", "user", "assistant")  # any other would be text that no quota counts


class Message(NamedTuple):
    role: str
    content: str


Context = str | tuple[Message, ...]  # what a span follows: a text, or a conversation's earlier turns


class Asked(NamedTuple):
    """A multiple-choice question as a server sees it, without its answer."""

    text: str
    choices: tuple[str, ...]

    @property
    def size(self) -> int:
        return quota_bytes(each.encode() for each in (self.text, *self.choices))


Method = Literal["letter", "cloze"]  # of answering one


def _texts(context: Context) -> list[bytes]:
    return [context.encode()] if isinstance(context, str) else [each.content.encode() for each in context]


def context_size(context: Context) -> int:
    return sum(map(len, _texts(context)))


def context_quota(contexts: Iterable[Context]) -> int:
    return quota_bytes(text for context in contexts for text in _texts(context))


class Capacity(NamedTuple):
    """How much a server says that it can take."""

    cache_tokens: int  # that its open streams can hold together
    window: int
    token_seconds: float  # for one token of one row


@dataclass(frozen=True)
class Query:
    """Rows of standard tokens, and how many candidates each synapse should list. 0 leaves one out."""

    tokens: NDArray[np.integer]  # [rows, positions]
    next_topk: int = DEFAULT_NEXT_TOPK
    lm_topk: int = 0

    @property
    def synapses(self) -> list[str]:
        asked = {"TextCausalLMNext": self.next_topk, "TextCausalLM": self.lm_topk}
        return [name for name, topk in asked.items() if topk]

    @property
    def reply_bytes(self) -> int:
        """The most that the tensors of a valid reply can take on the wire."""
        rows, positions = self.tokens.shape
        return int(rows * (self.next_topk * (5 + 2 * MAX_PHRASE_TOKENS) + positions * self.lm_topk * 6))

    def check(self) -> None:
        """Raise QueryError if the query is over a limit."""
        if self.tokens.ndim != 2 or self.tokens.dtype.kind not in "iu":
            raise QueryError(FailureKind.BAD_REQUEST, "tokens must be integers of shape [rows, positions]")
        require_within("rows", self.tokens.shape[0], 1, MAX_ROWS)
        require_within("tokens in a row", self.tokens.shape[1], 1, MAX_ROW_TOKENS)
        for topk in (self.next_topk, self.lm_topk):
            require_within("top-k", topk, 0, STANDARD_VOCAB_SIZE)
        if not self.next_topk and not self.lm_topk:
            raise QueryError(FailureKind.BAD_REQUEST, "the query asks for no synapse")
        for token in (self.tokens.min(), self.tokens.max()):
            require_within("token id", int(token), 0, STANDARD_VOCAB_SIZE - 1)
        require_within("bytes in the reply", self.reply_bytes, 0, MAX_REPLY_BYTES)


def require_within(
    name: str, value: int, least: int, most: int, blame: FailureKind = FailureKind.BAD_REQUEST
) -> None:
    if not least <= value <= most:
        raise QueryError(blame, f"{name}: {value:,} is outside {least:,} to {most:,}")


@dataclass(frozen=True)
class NextReply:
    """TextCausalLMNext: each row's likeliest next phrases, in any order. k may be under the top-k asked."""

    probabilities: NDArray[np.float32]  # [rows, k]
    lengths: NDArray[np.uint8]  # [rows, k], each 1 to MAX_PHRASE_TOKENS
    tokens: NDArray[np.uint16]  # [lengths.sum()], the phrases end to end

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """Where each phrase begins in `tokens`: [rows, k]."""
        return np.cumsum(self.lengths, dtype=np.int64).reshape(self.lengths.shape) - self.lengths

    def phrases(self, row: int) -> list[tuple[list[int], float]]:
        """A row's phrases, as standard tokens with their probabilities, likeliest first."""
        starts, lengths, probabilities = self.starts[row], self.lengths[row], self.probabilities[row]
        return [
            (self.tokens[starts[at] : starts[at] + lengths[at]].tolist(), float(probabilities[at]))
            for at in np.argsort(-probabilities, kind="stable")
        ]


@dataclass(frozen=True)
class LMReply:
    """TextCausalLM: at position t, candidates for token t + 1, in any order. Repeated ids add up."""

    probabilities: NDArray[np.float32]  # [rows, positions, k]
    tokens: NDArray[np.uint16]  # [rows, positions, k]


@dataclass(frozen=True)
class Reply:
    next: NextReply | None = None
    lm: LMReply | None = None


@dataclass(frozen=True)
class Vocabulary:
    """What a server declares for TextCausalLMStream. A special or unused id has empty bytes.

    Token i lies in bucket i // width, at place i % width; the last bucket may be short.
    """

    tokens: tuple[bytes, ...]
    tokenizer_json: bytes = b""
    undeclared_cut: bool = (
        False  # it has a tokenizer that callers cannot run, and pays for their longest match
    )
    joined: str = ""  # what goes with the first token of an answer, such as a space
    end_tokens: tuple[int, ...] = ()  # that end a turn: the last has no bytes, and any others are blank
    has_template: bool = False

    @property
    def width(self) -> int:
        return math.isqrt(len(self.tokens) - 1) + 1

    @property
    def buckets(self) -> int:
        return -(-len(self.tokens) // self.width)

    def places(self, buckets: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many tokens each of these buckets holds."""
        return np.minimum(self.width, len(self.tokens) - buckets * self.width)

    @cached_property
    def digest(self) -> bytes:
        lengths = np.array([len(self.tokens), *map(len, self.tokens)], "<u4")
        rest = [self.undeclared_cut, self.has_template, len(self.end_tokens), *self.end_tokens]
        tail = np.array(rest, "<u4").tobytes() + self.joined.encode() if any(rest) or self.joined else b""
        return hashlib.sha256(lengths.tobytes() + b"".join(self.tokens) + self.tokenizer_json + tail).digest()


def probability(listed: NDArray[np.float32], right: NDArray[np.bool_]) -> NDArray[np.float64]:
    """[..., k] to [...]: the mass of the right entries, and the floor, an even share of what is unlisted."""
    total = listed.sum(-1, dtype=np.float64)
    # Derived here, never read from the reply: a peer could declare any floor it liked.
    floor = (1 - total).clip(min=0) / STANDARD_VOCAB_SIZE
    # A total may pass 1 by rounding, and that margin must not be worth claiming.
    return np.asarray(listed.sum(-1, dtype=np.float64, where=right) / total.clip(min=1) + floor)
