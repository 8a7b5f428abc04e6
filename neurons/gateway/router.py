"""The servers that the gateway offers, and the way from a model's name to one that has begun to answer."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar
from weakref import WeakValueDictionary

from loguru import logger

from neurons.gateway.errors import ApiError, from_server
from neurons.node.membership import Membership
from neurons.scoring.retry import BusyRetry
from protocol.endpoint import Endpoint
from protocol.errors import FailureKind, QueryError
from protocol.registry.base import RegistryError
from protocol.rpc.admission import Policy
from protocol.rpc.dendrite import Connection, Dendrite
from protocol.rpc.generation import MAX_PIECE_BYTES, Chat, GenerationRequest, Piece, Prompt, Tokenized
from utils.settings import suggestion

MAX_TRIES = 8  # servers for one request
PASS_OVER_SECONDS = 30  # that a server which timed out is tried last, or each request would wait for it
SEATS = Policy.max_generations // 2  # the calls that a server usually lets one caller hold
QUEUE_SECONDS = 300  # that a request may wait for a busy server
TAIL_IDS = 8  # by which a list of token ids is known again
TAILS_KEPT = 1 << 17

T = TypeVar("T")

BEST = "best"
FRESH_SECONDS = 1  # how long one reading of the servers is used
GREETING_SECONDS = 2  # that a listed address gets to say who it is


@dataclass(frozen=True)
class Listing:
    """A server. One that was given by address has no UID or incentive, nor a hotkey until it answers."""

    name: str  # its model, or its hotkey where that name would lead to another server
    endpoint: Endpoint
    model: str = ""  # as it declared, so untrusted
    hotkey: str | None = None
    uid: int | None = None
    incentive: float | None = None
    created: int = 0


class Directory:
    def __init__(self, membership: Membership, dendrite: Dendrite, addresses: Sequence[str] = ()) -> None:
        self._membership, self._dendrite = membership, dendrite
        endpoints = map(Endpoint.parse, dict.fromkeys(addresses))
        self._listed = [Listing(each.address, each, hotkey=each.hotkey) for each in endpoints]
        self._servers: list[Listing] = []
        self._read_at = float("-inf")
        self._reading = asyncio.Lock()

    async def servers(self) -> list[Listing]:
        """Best first. Servers that no validator has ranked come last, in the order that they registered."""
        async with self._reading:
            if time.monotonic() - self._read_at > FRESH_SECONDS or not self._servers:
                self._servers = _named(await (self._greet() if self._listed else self._read_registry()))
                self._read_at = time.monotonic()
        return self._servers

    async def find(self, name: str) -> list[Listing]:
        """The servers that may answer for `name`, in order: every one for `best`, and otherwise one."""
        servers = await self.servers()
        if not servers:
            raise ApiError(
                503,
                "No server is registered. Start one with core_server gpt2, "
                "or give the gateway a network with --registry.url and --network.charter.",
                code="no_servers",
            )
        if name == BEST:
            return servers
        if found := _lookup(name, servers):
            return [found]
        hint = suggestion(name[:300], [BEST, *(server.name for server in servers)]) or " See /v1/models."
        raise ApiError(
            404, f"The model '{name[:300]}' does not exist.{hint}", param="model", code="model_not_found"
        )

    async def _read_registry(self) -> list[Listing]:
        try:
            metagraph = await asyncio.to_thread(self._membership.metagraph)
        except RegistryError as error:
            logger.warning(f"Cannot read the registry: {error}")
            return self._servers
        ranked = sorted(metagraph.servers, key=lambda server: -server.incentive)
        return [
            Listing(s.hotkey, s.endpoint, s.model, s.hotkey, s.uid, s.incentive, round(time.time() - s.age))
            for s in ranked
            if self._membership.may_dial(s.endpoint.address)
        ]

    async def _greet(self) -> list[Listing]:
        async def greeted(server: Listing) -> Listing:
            try:
                async with asyncio.timeout(GREETING_SECONDS), self._dendrite.connect(server.endpoint) as line:
                    created = server.created or int(time.time())
                    return replace(server, model=line.model, hotkey=line.hotkey, created=created)
            except (QueryError, TimeoutError):
                return server  # as it was last seen; a request for it will say what is wrong

        self._listed = await asyncio.gather(*map(greeted, self._listed))
        return self._listed


def _lookup(name: str, servers: Sequence[Listing]) -> Listing | None:
    """What a server cannot choose for itself counts first. Of those with one model, the best is taken."""
    matches = (
        (server for server in servers if name == server.hotkey),
        (
            server
            for server in servers
            if name == (server.endpoint.address if server.uid is None else str(server.uid))
        ),
        (server for server in servers if name == server.model),
        (server for server in servers if server.model.endswith(f"/{name}")),
    )
    return next((server for found in matches for server in found), None) if name else None


def _named(servers: Sequence[Listing]) -> list[Listing]:
    def name(server: Listing) -> str:
        own = server.model != BEST and _lookup(server.model, servers) is server
        return server.model if own else server.hotkey or server.endpoint.address

    return [replace(server, name=name(server)) for server in servers]


UNABLE = ("no_chat_template", "generation_off")  # a server that says so is passed over, and is not at fault


@dataclass(frozen=True)
class Answer:
    model: str
    hotkey: str
    pieces: AsyncIterator[Piece]  # raises ApiError


class Router:
    def __init__(self, directory: Directory, dendrite: Dendrite) -> None:
        self.directory = directory
        self._dendrite = dendrite
        self._vocabularies: OrderedDict[int, bytes] = OrderedDict()  # of the ids made for `best`
        self._timed_out: dict[Endpoint, float] = {}
        self._seats = WeakValueDictionary[Endpoint, asyncio.Semaphore]()

    @contextlib.asynccontextmanager
    async def answer(self, model: str, request: GenerationRequest) -> AsyncIterator[Answer]:
        """The answer of the first server that makes a token. Leaving ends its work."""
        servers = await self.directory.find(model)
        # Token ids belong to one tokenizer, and would mean something else to the next server.
        has_ids = any(isinstance(prompt, list) for prompt in request.prompts)
        errors: list[ApiError] = []
        tries = [(each, 0) for each in (servers[:1] if has_ids else self._silent_last(servers)[:MAX_TRIES])]
        for server, patience in tries:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    answer = await self._begin(server, request, stack, patience)
                except ApiError as error:
                    if error.status == 400 and error.code not in UNABLE:
                        raise
                    if error.code == FailureKind.BUSY and not tries[-1][1]:
                        tries.append((server, QUEUE_SECONDS))  # if no other is free
                        continue
                    logger.log("DEBUG" if error.code in UNABLE else "WARNING", f"No answer from {error}")
                    if error.code == FailureKind.TIMEOUT:
                        self._timed_out[server.endpoint] = time.monotonic()
                    errors.append(error)
                    continue
                yield answer
                return
        # A server that might have answered tells more than one that never could.
        raise min(errors, key=lambda error: error.code in UNABLE)

    async def tokenize(self, model: str, prompt: Prompt, *, bos: bool = False) -> Tokenized:
        server = (await self.directory.find(model))[0]
        try:
            async with contextlib.AsyncExitStack() as stack:
                connection, tokenized = await self._in_turn(
                    server, lambda connection: connection.tokenize(prompt, bos=bos), stack, QUEUE_SECONDS
                )
        except QueryError as error:
            raise from_server(server.name, error, "prompt") from None
        if model != BEST:  # two tokenizers may give the same ids
            self._vocabularies.pop(_tail(tokenized.ids), None)
        elif isinstance(prompt, str) and len(tokenized.ids) >= TAIL_IDS // 2:
            self._vocabularies[_tail(tokenized.ids)] = connection.vocabulary_digest
            if len(self._vocabularies) > TAILS_KEPT:
                self._vocabularies.popitem(last=False)
        return tokenized

    def _silent_last(self, servers: Sequence[Listing]) -> list[Listing]:
        since = time.monotonic() - PASS_OVER_SECONDS
        self._timed_out = {server: when for server, when in self._timed_out.items() if when > since}
        return sorted(servers, key=lambda server: server.endpoint in self._timed_out)

    async def _in_turn(
        self,
        server: Listing,
        call: Callable[[Connection], Awaitable[T]],
        stack: contextlib.AsyncExitStack,
        patience: float,
    ) -> tuple[Connection, T]:
        """Make a call once the server has room, first come first served. `stack` holds its seat."""
        seats, retry = self._seats.setdefault(server.endpoint, asyncio.Semaphore(SEATS)), BusyRetry(patience)
        try:
            async with asyncio.timeout(patience):
                await stack.enter_async_context(seats)
        except TimeoutError:
            raise QueryError(FailureKind.BUSY, f"it had no room within {patience:g} s") from None
        connecting = self._dendrite.connect(server.endpoint, max_reply_bytes=MAX_PIECE_BYTES)
        connection = await stack.enter_async_context(connecting)
        while True:
            try:
                return connection, await call(connection)
            except QueryError as error:
                if not await retry.waits_out(error):
                    raise

    async def _begin(
        self, server: Listing, request: GenerationRequest, stack: contextlib.AsyncExitStack, patience: float
    ) -> Answer:
        async def first_token(connection: Connection) -> tuple[list[Piece], AsyncIterator[Piece]]:
            self._require_own_ids(server, connection, request.prompts)
            rest = await stack.enter_async_context(contextlib.aclosing(connection.generate(request)))
            held: list[Piece] = []  # an echo needs no model, so it does not yet show that this one works
            while not held or not (held[-1].new_tokens or held[-1].finish):
                held.append(await anext(rest))
            return held, rest

        try:
            connection, (held, rest) = await self._in_turn(server, first_token, stack, patience)
        except QueryError as error:
            param = "messages" if isinstance(request.prompts[0], Chat) else "prompt"
            raise from_server(server.name, error, param) from None

        async def pieces() -> AsyncIterator[Piece]:
            for piece in held:
                yield piece
            try:
                async for piece in rest:
                    yield piece
            except QueryError as error:
                message = f"{server.name} failed in mid-answer: {error}"
                logger.warning(message)
                raise ApiError(502, f"{message}.", code="interrupted") from None

        return Answer(server.name, connection.hotkey, pieces())

    def _require_own_ids(self, server: Listing, connection: Connection, prompts: Sequence[Prompt]) -> None:
        """lm-evaluation-harness names no model to /tokenize, and could score one model on another's ids."""
        own = connection.vocabulary_digest
        rows = [prompt for prompt in prompts if isinstance(prompt, list)]
        if any(self._vocabularies.get(_tail(row), own) != own for row in rows):
            raise ApiError(
                400,
                f"These token ids came from another server's tokenizer, not from that of {server.name}. "
                "To use one server for everything, put it in the base URL: /models/NAME/v1.",
                param="prompt",
                code="foreign_token_ids",
            )


def _tail(ids: Sequence[int]) -> int:
    return hash(tuple(ids[-TAIL_IDS:]))
