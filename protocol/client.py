"""Continuing a text with the network's best servers."""

import asyncio
import codecs
import collections
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from loguru import logger

from protocol.endpoint import Endpoint
from protocol.errors import FailureKind, InputError, QueryError
from protocol.network.charter import LOCAL_NETWORK
from protocol.network.metagraph import build_metagraph
from protocol.registry.sqlite import open_embedded
from protocol.rpc.dendrite import Connection, Dendrite
from protocol.rpc.generation import (
    MAX_NEW_TOKENS,
    MAX_PIECE_BYTES,
    MAX_PROMPT_BYTES,
    FinishReason,
    GenerationRequest,
)
from protocol.synapse import MAX_ROW_TOKENS, LMReply, NextReply, Query
from protocol.vocab.standard import standard_vocabulary

TOPK = 256  # phrases that each server lists; sampling draws from these alone

Server = Endpoint | str


T = TypeVar("T")


def mix(replies: Sequence[NextReply], weights: Sequence[float]) -> NextReply:
    """The weighted average of predictions. A phrase that several list is repeated, and so adds up."""
    shares = [weight / sum(weights) for weight in weights]
    rows = [np.split(reply.tokens, reply.starts[1:, 0]) for reply in replies]
    return NextReply(
        np.hstack([share * reply.probabilities for share, reply in zip(shares, replies, strict=True)]),
        np.hstack([reply.lengths for reply in replies]),
        np.concatenate([part for row in zip(*rows, strict=True) for part in row]),
    )


class ServerPool(contextlib.AsyncExitStack):
    """The best few servers, for `async with`. Those of weight 0 are asked last, as equals."""

    def __init__(self, dendrite: Dendrite, servers: Mapping[Endpoint, float], size: int) -> None:
        super().__init__()
        self._dendrite = dendrite
        self._servers = dict(sorted(servers.items(), key=lambda server: -server[1]))
        self._size = size
        self.connections: dict[Endpoint, Connection] = {}
        self.failures: dict[Endpoint, QueryError] = {}

    @property
    def members(self) -> dict[Endpoint, float]:
        """Who is asked next, with shares that add up to 1."""
        left = {server: weight for server, weight in self._servers.items() if server not in self.failures}
        ranked = [item for item in left.items() if item[1] > 0] or [(server, 1.0) for server in left]
        total = sum(weight for _, weight in ranked[: self._size])
        return {server: weight / total for server, weight in ranked[: self._size]}

    async def connect(self) -> list[Connection]:
        """A connection to each member. Raises QueryError once every server has failed."""
        await self._from_members(self._connection)
        return [self.connections[server] for server in self.members]

    async def predict(self, query: Query) -> NextReply:
        """The members' mix. A TextCausalLM query gives the prediction of its rows' last tokens.

        Raises QueryError once every server has failed.
        """
        replies = await self._from_members(lambda server: self._ask(server, query))
        members = self.members
        return mix([replies[server] for server in members], list(members.values()))

    def drop(self, server: Endpoint, error: QueryError) -> None:
        self.failures[server] = error
        if self.members:
            logger.warning(f"Going on without {server.address}: {error.kind}: {error.detail!r}")

    async def _from_members(self, get: Callable[[Endpoint], Awaitable[T]]) -> dict[Endpoint, T]:
        results: dict[Endpoint, T] = {}

        async def ask(server: Endpoint) -> None:
            try:
                results[server] = await get(server)
            except QueryError as error:
                self.drop(server, error)

        while missing := self.members.keys() - results.keys():
            await asyncio.gather(*map(ask, missing))
        if self.members:
            return results
        if not self.failures:
            raise QueryError(FailureKind.UNREACHABLE, "there is no server to ask")
        server, error = next(iter(self.failures.items()))
        raise QueryError(
            error.kind, f"no server is left to ask; {server.address} failed with: {error.detail}"
        )

    async def _connection(self, server: Endpoint) -> Connection:
        if server not in self.connections:
            line = self._dendrite.connect(server, max_reply_bytes=MAX_PIECE_BYTES)
            self.connections[server] = await self.enter_async_context(line)
        return self.connections[server]

    async def _ask(self, server: Endpoint, query: Query) -> NextReply:
        reply = await (await self._connection(server)).forward(query)
        phrases = _before_last(reply.lm) if reply.lm else reply.next
        assert phrases is not None
        if not phrases.probabilities.any(-1).all():
            raise QueryError(FailureKind.BAD_REPLY, "every probability is 0")
        return phrases


def _before_last(reply: LMReply) -> NextReply:
    """The candidates for each row's last token, as phrases of one token."""
    tokens = reply.tokens[:, -2]
    return NextReply(reply.probabilities[:, -2], np.ones(tokens.shape, np.uint8), tokens.ravel())


class PhraseWriter:
    """A text in standard tokens, which grows by one phrase for each query."""

    def __init__(self, text: str, temperature: float, random: np.random.Generator) -> None:
        self._standard = standard_vocabulary()
        self._tokens = self._standard.encode(text) or [self._standard.eos]
        self._temperature, self._random = temperature, random
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character may span tokens
        self._word_follows = False

    async def write(self, pool: ServerPool, most: int) -> tuple[str, int, FinishReason | None]:
        """Add a phrase of up to `most` tokens. Gives its text, its length, and why it is the last, if so."""
        standard = self._standard
        phrase = choose(await pool.predict(self._query()), self._temperature, self._random)[:most]
        finish = FinishReason.LENGTH if len(phrase) == most else None
        if standard.eos in phrase:
            phrase, finish = phrase[: phrase.index(standard.eos)], FinishReason.END
        data = standard.decode(phrase)
        self._word_follows = len(data) == 1 and data.isspace() and self._ends_in_space()
        self._tokens += phrase
        return self._decoder.decode(data, final=finish is not None), len(phrase), finish

    def _ends_in_space(self) -> bool:
        return self._standard.tokens[self._tokens[-1]][-1:].isspace()

    def _query(self) -> Query:
        """The question of what comes next, put so that each server cuts the text as it wrote it.

        A tokenizer parts the last of a run of white space from the rest only where a word follows. Sent as
        it is, the run would become one token, after which a model expects more white space, for ever.
        So a stand-in word is added, and TextCausalLM gives the prediction from just before it.
        """
        if not self._word_follows:
            return Query(np.array([self._tokens[-MAX_ROW_TOKENS:]]), TOPK)
        row = [*self._tokens, *self._standard.encode("x")]
        return Query(np.array([row[-MAX_ROW_TOKENS:]]), next_topk=0, lm_topk=TOPK)


def choose(reply: NextReply, temperature: float, random: np.random.Generator) -> tuple[int, ...]:
    """One phrase of the first row. Whole phrases, so that no server must go on from half of its own token."""
    pooled: dict[tuple[int, ...], float] = collections.defaultdict(float)
    for phrase, probability in reply.phrases(0):
        pooled[tuple(phrase)] += probability
    odds = np.array(list(pooled.values()))
    if not temperature or not odds.any():
        return list(pooled)[odds.argmax()]
    odds = (odds / odds.max()) ** (1 / temperature)
    return list(pooled)[random.choice(len(odds), p=odds / odds.sum())]


def generate(
    prompt: str,
    servers: Mapping[Server, float] | Iterable[Server] | Server | None = None,
    *,
    peers: int = 1,
    max_tokens: int = 64,
    temperature: float = 0,
    seed: int | None = None,
    dendrite: Dendrite | None = None,
) -> "Continuation":
    """The text that follows `prompt`, piece by piece, from the mix of the `peers` best servers.

    `servers` are endpoints or "[hotkey@]host:port"s, with weights or as equals. Left out, they are this
    machine's, weighted by incentive. A `temperature` of 0 is greedy. The text is untrusted.
    Raises QueryError once every server has failed.
    """
    if isinstance(servers, Server):
        servers = [servers]
    if servers is None:
        weights = _local_servers()
    else:
        given = servers if isinstance(servers, Mapping) else dict.fromkeys(servers, 1.0)
        weights = {Endpoint.parse(key) if isinstance(key, str) else key: float(given[key]) for key in given}
    if peers < 1 or not all(0 <= number < math.inf for number in (temperature, *weights.values())):
        raise ValueError("peers must be at least 1, and temperature and weights finite and not negative")
    pool = ServerPool(dendrite or Dendrite(), weights, peers)
    return Continuation(pool, prompt, max_tokens, temperature, seed)


class Continuation(AsyncGenerator[str, None]):
    """An async generator of a text's pieces, which closes its pool.

    Once it has ended, `finish_reason` is "length" if it reached `max_tokens`, or "end" if the model ended it.
    """

    def __init__(
        self, pool: ServerPool, prompt: str, max_tokens: int, temperature: float, seed: int | None
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.truncated = False  # whether a server said that the text had outgrown its window
        self._pool, self._text, self._tokens_left = pool, prompt, max_tokens
        self._temperature, self._seed = temperature, seed
        self._pieces = self._write()

    async def asend(self, value: None) -> str:
        return await self._pieces.asend(value)

    async def athrow(self, *error: Any) -> str:
        return await self._pieces.athrow(*error)

    async def aclose(self) -> None:
        await self._pieces.aclose()

    async def _write(self) -> AsyncGenerator[str, None]:
        """A lone server writes in its own tokens, if it can. When it fails, the next goes on from there."""
        if any("\ud800" <= char <= "\udfff" for char in self._text):
            raise InputError("the prompt is not UTF-8 text.")
        async with self._pool as pool:
            while self._tokens_left > 0:
                first, *others = await pool.connect()
                alone = not others and ("generate" in first.offers or "topk" not in first.offers)
                async with contextlib.aclosing(self._tokens(first) if alone else self._phrases()) as pieces:
                    async for piece in pieces:
                        self._text += piece
                        if piece:
                            yield piece
                if self.finish_reason:
                    return
            self.finish_reason = FinishReason.LENGTH

    async def _tokens(self, connection: Connection) -> AsyncGenerator[str, None]:
        [server], left = self._pool.members, self._tokens_left
        newest = self._text.encode()[-MAX_PROMPT_BYTES:].decode(errors="ignore")
        most = min(left, MAX_NEW_TOKENS)
        request = GenerationRequest([newest], most, self._temperature, seed=self._seed, truncate=True)
        try:
            async with contextlib.aclosing(connection.generate(request)) as pieces:
                async for piece in pieces:
                    self._tokens_left = left - (most if piece.finish else piece.new_tokens)
                    self.truncated |= piece.truncated
                    yield piece.text
            if piece.finish is not FinishReason.LENGTH:
                self.finish_reason = FinishReason.END
        except QueryError as error:
            self._pool.drop(server, error)

    async def _phrases(self) -> AsyncGenerator[str, None]:
        writer = PhraseWriter(self._text, self._temperature, np.random.default_rng(self._seed))
        while not self.finish_reason:
            text, tokens, self.finish_reason = await writer.write(self._pool, self._tokens_left)
            self._tokens_left -= tokens
            yield text


def _local_servers() -> dict[Endpoint, float]:
    with open_embedded(LOCAL_NETWORK) as registry:
        metagraph = build_metagraph(registry.snapshot(), time.time())
    return {server.endpoint: server.incentive for server in metagraph.servers}
