"""The calling side: prove who answers, sign requests, and check everything that comes back."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

import grpc
import numpy as np
from numpy.typing import NDArray

from protocol import wire_pb2 as wire
from protocol.endpoint import Endpoint, is_loopback, split_address
from protocol.errors import FailureKind, QueryError
from protocol.identity import Hotkey
from protocol.rpc import codec, generation_codec
from protocol.rpc.auth import NONCE_BYTES, Exchange, Transcript
from protocol.rpc.codec import REPLY
from protocol.rpc.generation import (
    MAX_PIECE_BYTES,
    MAX_WAIT_SECONDS,
    GenerationRequest,
    Piece,
    Prompt,
    Tokenized,
    check_prompts,
)
from protocol.rpc.quiz import Quiz, SignedSheet, decode_sheet, encode_quiz
from protocol.rpc.receipts import ClaimedRow, Opening, Ticket, encode_claim, encode_opening
from protocol.rpc.transport import (
    ENVELOPE_BYTES,
    KIND,
    MAX_DETAIL_CHARS,
    OPTIONS,
    SERVICE,
    WIRE,
    fetch_certificate,
    other_wire,
    server_name,
)
from protocol.synapse import (
    MAX_REPLY_BYTES,
    MAX_STREAM_SECONDS,
    MAX_VOCABULARY_BYTES,
    OFFER_OF,
    OFFERS,
    Capacity,
    Context,
    Query,
    Reply,
    Vocabulary,
    require_within,
    stated_bytes,
)
from protocol.vocab.standard import standard_vocabulary

MAX_GREETING_BYTES = 8 << 10
DEADLINE_SLACK_SECONDS = 0.5
REDIAL_SECONDS = 0.5  # between a connection's tries to reach a server that it has lost

T = TypeVar("T")


class Dendrite:
    """A client of servers. Every way that a server can fail is a QueryError.

    With no `hotkey` it signs with a new one, which has no stake.
    """

    def __init__(self, hotkey: Hotkey | None = None, *, network: str = "local", timeout: float = 12) -> None:
        self.hotkey = hotkey or Hotkey.generate()
        self.network = network
        self.timeout = timeout

    async def ask(self, server: Endpoint | str, query: Query) -> Reply:
        """TextCausalLMNext, TextCausalLM or both, from an endpoint or a "host:port"."""
        query.check()
        async with self.connect(server, max_reply_bytes=query.reply_bytes) as connection:
            return await connection.forward(query)

    async def next_phrases(self, server: Endpoint | str, text: str, topk: int = 5) -> list[tuple[str, float]]:
        """The likeliest phrases to follow `text`, with their probabilities, likeliest first."""
        standard = standard_vocabulary()
        reply = await self.ask(server, Query(np.array([standard.encode(text) or [standard.eos]]), topk))
        assert reply.next is not None
        phrases = reply.next.phrases(0)
        return [(standard.decode(tokens).decode(errors="replace"), p) for tokens, p in phrases]

    @contextlib.asynccontextmanager
    async def connect(
        self, server: Endpoint | str, *, max_reply_bytes: int = MAX_REPLY_BYTES
    ) -> AsyncIterator["Connection"]:
        """A connection whose server has signed a fresh nonce, so that no text goes to an impostor."""
        endpoint = Endpoint.parse(server) if isinstance(server, str) else server
        host, port = split_address(endpoint.address)
        async with contextlib.AsyncExitStack() as stack:

            async def greet(certificate: bytes) -> Connection:
                channel = await stack.enter_async_context(_channel(endpoint, certificate, max_reply_bytes))
                return await self._greet(channel, endpoint.hotkey, certificate)

            async with _failures(self.timeout):
                if endpoint.certificate or not is_loopback(host):
                    connection = await greet(
                        endpoint.certificate or await fetch_certificate(host, port, endpoint.hotkey)
                    )
                else:
                    try:
                        connection = await greet(b"")
                    except grpc.aio.AioRpcError as error:
                        if error.code() != grpc.StatusCode.UNAVAILABLE:
                            raise
                        # A server that listens on every address speaks TLS on loopback too.
                        connection = await greet(await fetch_certificate(host, port, endpoint.hotkey))
            yield connection

    async def _greet(
        self, channel: grpc.aio.Channel, expected: str | None, certificate: bytes
    ) -> "Connection":
        request, began = _hello(self.hotkey), time.time()
        envelope = await _call(channel, "Hello", request, MAX_GREETING_BYTES)
        # The server itself refuses a caller from another network, and says so.
        exchange = Exchange(
            self.hotkey, expected or envelope.sender, envelope.network, envelope.session, request.nonce
        )
        greeting = codec.parse(wire.Greeting, exchange.open("hello reply", envelope), REPLY)
        if greeting.wire != WIRE:
            raise other_wire(server=greeting.wire, caller=WIRE)
        if b"".join(greeting.certificate.split()) != b"".join(certificate.split()):  # PEM wraps freely
            raise QueryError(
                FailureKind.UNAUTHENTICATED, "the TLS certificate is not the one that the hotkey signed"
            )
        return Connection(
            self, channel, envelope, greeting, envelope.time_ms / 1000 - (began + time.time()) / 2
        )


class Connection:
    """An open line to one server. `model`, `network` and `offers` are its own claims.

    If its TCP connection has dropped, the next call dials again, and goes on in the same session.
    """

    def __init__(
        self,
        dendrite: Dendrite,
        channel: grpc.aio.Channel,
        envelope: wire.Signed,
        greeting: wire.Greeting,
        clock_offset: float,
    ) -> None:
        self._dendrite = dendrite
        self._channel = channel
        self.session = envelope.session
        self.hotkey = envelope.sender
        self.network = envelope.network[:MAX_DETAIL_CHARS]
        self.model = greeting.model[:MAX_DETAIL_CHARS]
        self.vocabulary_digest = greeting.vocabulary_digest[:32]
        self.offers = frozenset(offer for offer in OFFERS if offer in greeting.offers)
        self.encrypted = bool(greeting.certificate)
        self.clock_offset = clock_offset  # seconds that the server's clock is ahead

    def _exchange(self) -> Exchange:
        nonce = secrets.token_bytes(NONCE_BYTES)
        return Exchange(self._dendrite.hotkey, self.hotkey, self._dendrite.network, self.session, nonce)

    async def _begin(self, method: str, body: bytes, send: Callable[[Exchange, bytes], Awaitable[T]]) -> T:
        """A call's first round trip. It is tried twice, since a dropped connection may show only in use.

        For what is not offered no text is sent, and the server is left to say why it refuses.
        """
        offered = OFFER_OF[method] in self.offers
        if self._channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._channel.channel_ready(), 4 * REDIAL_SECONDS)
        tries = 2
        while True:
            try:
                async with _failures(None):
                    return await send(self._exchange(), body if offered else b"")
            except QueryError as error:
                if offered and error.kind is FailureKind.NOT_OFFERED:
                    raise QueryError(REPLY, "the server refused what its greeting offers") from None
                if error.kind is not FailureKind.UNREACHABLE or not (tries := tries - 1):
                    raise
            with contextlib.suppress(TimeoutError):  # or the second try may meet the same dying connection
                dropped = self._channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
                await asyncio.wait_for(dropped, REDIAL_SECONDS)

    async def _request(self, method: str, body: bytes, most: int, timeout: float | None = None) -> bytes:
        async def send(exchange: Exchange, body: bytes) -> bytes:
            reply = await _call(self._channel, method, exchange.seal(f"{method.lower()} request", body), most)
            return exchange.open(f"{method.lower()} reply", reply)

        async with _failures(timeout or self._dendrite.timeout):
            return await self._begin(method, body, send)

    async def round_trip(self) -> float:
        """In seconds: the quicker of two greetings."""
        request, times = _hello(self._dendrite.hotkey), []
        for _ in range(2):
            began = time.monotonic()
            async with _failures(self._dendrite.timeout):
                await _call(self._channel, "Hello", request, MAX_GREETING_BYTES)
            times.append(time.monotonic() - began)
        return min(times)

    async def allowance(self) -> tuple[int | None, Capacity]:
        """What this caller may yet have scored, if there is a quota, and what the server can take at once."""
        return codec.decode_allowance(await self._request("Quota", b"", 0))

    async def answer(self, quiz: Quiz, timeout: float) -> SignedSheet:
        most = 4 * sum(len(each.choices) for each in quiz.questions)
        return decode_sheet(await self._request("Answer", encode_quiz(quiz), most, timeout), quiz.questions)

    async def forward(self, query: Query) -> Reply:
        query.check()
        body = await self._request("Forward", codec.encode_query(query), query.reply_bytes)
        return codec.decode_reply(body, query)

    async def vocabulary(self) -> Vocabulary:
        """The server's own tokens, in which TextCausalLMStream is spoken."""
        body = await self._request("Declare", b"", MAX_VOCABULARY_BYTES)
        vocabulary = await asyncio.to_thread(codec.decode_vocabulary, body)
        if vocabulary.digest != self.vocabulary_digest:
            raise QueryError(REPLY, "the vocabulary is not the one that the greeting named")
        return vocabulary

    async def tokenize(self, prompt: Prompt, *, bos: bool = False) -> Tokenized:
        check_prompts([prompt])
        body = await self._request(
            "Tokenize", generation_codec.encode_tokenize(prompt, bos=bos), MAX_PIECE_BYTES
        )
        return generation_codec.decode_tokenized(body)

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Piece, None]:
        """Pieces, each checked as it comes, until every prompt has its last. Closing it ends the call."""
        request.check()
        decoder, numbers = generation_codec.PieceDecoder(request), itertools.count()
        method: Any = self._channel.unary_stream(f"/{SERVICE}/Generate")

        async def send(exchange: Exchange, body: bytes) -> tuple[Exchange, Any, list[bytes]]:
            call = method(exchange.seal("generate request", body).SerializeToString())
            calls.callback(call.cancel)
            return exchange, call, [await self._read(call)]

        with contextlib.ExitStack() as calls:
            body = generation_codec.encode_request(request)
            exchange, call, first = await self._begin("Generate", body, send)
            while decoder.unfinished:
                body = b""
                async with _failures(MAX_WAIT_SECONDS):
                    while not body:  # a pulse
                        data = first.pop() if first else await self._read(call)
                        envelope = codec.parse(wire.Signed, _capped(data, MAX_PIECE_BYTES), REPLY)
                        decoder.count_bytes(len(data))
                        body = exchange.open(f"generate reply {next(numbers)}", envelope)
                yield decoder.decode(body)
            # Wait for the server's own end, or it would count the call as cancelled.
            with contextlib.suppress(QueryError):
                await self._read(call)

    async def _read(self, call: Any) -> bytes:
        async with _failures(self._dendrite.timeout):
            data = await call.read()
        if not isinstance(data, bytes):
            raise QueryError(REPLY, "the server ended the stream early")
        return data

    @contextlib.asynccontextmanager
    async def stream(
        self,
        vocabulary: Vocabulary,
        timeout: float = 60,
        *,
        patience: float | None = None,
        ticket: Ticket | None = None,
        size: int = 0,
    ) -> AsyncIterator["Stream"]:
        """A stream that the server has accepted. `timeout` covers all of it, and `patience` each turn.

        With a `ticket` it is a challenge of a comparison, and ends in a receipt. `size` is the `quota_bytes`
        of its contexts and tokens. A server with less left than its `stated_bytes` refuses it as over quota.
        """
        # gRPC's deadline tells the server how long it has. Ours falls first, and names the failure.
        deadline = min(timeout, MAX_STREAM_SECONDS) + DEADLINE_SLACK_SECONDS
        opening = encode_opening(Opening(vocabulary.digest, stated_bytes(size), ticket))

        async def send(exchange: Exchange, body: bytes) -> Stream:
            call: Any = self._channel.stream_stream(f"/{SERVICE}/TextCausalLMStream")(timeout=deadline)
            calls.callback(call.cancel)
            stream = Stream(call, exchange, vocabulary, patience)
            await stream._open(body)
            return stream

        with contextlib.ExitStack() as calls:
            async with _failures(timeout):
                yield await self._begin("TextCausalLMStream", opening, send)


class Stream:
    """A caller's stream: `start`, then `within` and `advance` in turn. Results are unnormalised logs."""

    def __init__(self, call: Any, exchange: Exchange, vocabulary: Vocabulary, patience: float | None) -> None:
        self._patience = patience
        self._call = call
        self._exchange = exchange
        self._vocabulary = vocabulary
        self._transcript = Transcript()
        self._accepted = False

    async def _open(self, opening: bytes) -> None:
        turn = await self._play(wire.Move(open=self._exchange.seal("stream open", opening)))
        self._exchange.open("stream accept", turn.accept)
        self._accepted = True

    async def start(self, contexts: Sequence[Context]) -> NDArray[np.float16]:
        """Send the contexts. Gives [rows, buckets] for each row's first token."""
        move = wire.Move(contexts=wire.Contexts(rows=map(codec.encode_context, contexts)))
        return await self._predict(move, len(contexts), self._vocabulary.buckets)

    async def within(self, buckets: NDArray[np.integer]) -> NDArray[np.float16]:
        """Name each live row's bucket. Gives [live rows, width] for the places in it."""
        move = wire.Move(buckets=codec.pack(buckets, "<u4"))
        return await self._predict(move, len(buckets), self._vocabulary.width)

    async def advance(self, tokens: NDArray[np.integer], keep: NDArray[np.bool_]) -> NDArray[np.float16]:
        """Name each live row's token. Gives [kept rows, buckets]; keeping none ends the stream."""
        move = wire.Move(tokens=wire.Tokens(ids=codec.pack(tokens, "<u4"), keep=codec.pack(keep, "u1")))
        if keep.any():
            return await self._predict(move, int(keep.sum()), self._vocabulary.buckets)
        await self._send(move)
        digest = self._transcript.digest
        if self._exchange.open("stream seal", (await self._receive()).seal) != digest:
            raise QueryError(FailureKind.UNAUTHENTICATED, "the server signed another transcript")
        return np.empty((0, self._vocabulary.buckets), np.float16)

    async def receipt(self, claim: Sequence[ClaimedRow]) -> tuple[bytes, bytes]:
        """Show an ended comparison's stream its spans. Gives the server's series and signature, unchecked."""
        receipt = (await self._play(wire.Move(claim=encode_claim(claim)))).receipt
        return receipt.series, receipt.signature

    async def _predict(self, move: wire.Move, rows: int, columns: int) -> NDArray[np.float16]:
        turn = await self._play(move, 2 * rows * columns)
        return codec.decode_log_probabilities(turn.log_probabilities, (rows, columns))

    async def _play(self, move: wire.Move, most: int = 0) -> wire.Turn:
        await self._send(move)
        return await self._receive(most)

    async def _send(self, move: wire.Move) -> None:
        # A write fails vaguely when the server has closed; the read that follows tells why.
        with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
            await self._call.write(self._transcript.add(move.SerializeToString()))

    async def _receive(self, most: int = 0) -> wire.Turn:
        try:
            async with _failures(self._patience):
                data = await self._call.read()
        except QueryError as error:
            # Those refusals are no fault of a server's, so one that has seen the text must not claim them.
            if self._accepted and error.kind in (FailureKind.OVER_QUOTA, FailureKind.NOT_OFFERED):
                raise QueryError(REPLY, f"the server accepted the stream, and then said: {error}") from None
            raise
        if not isinstance(data, bytes):
            raise QueryError(REPLY, "the server ended the stream early")
        return codec.parse(wire.Turn, self._transcript.add(_capped(data, most)), REPLY)


def _hello(hotkey: Hotkey) -> wire.HelloRequest:
    return wire.HelloRequest(sender=hotkey.address, nonce=secrets.token_bytes(NONCE_BYTES), wire=WIRE)


def _channel(endpoint: Endpoint, certificate: bytes, max_reply_bytes: int) -> grpc.aio.Channel:
    options: list[tuple[str, Any]] = [
        *OPTIONS,
        ("grpc.max_receive_message_length", max_reply_bytes + ENVELOPE_BYTES),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),  # so that a restarted server inherits no back-off
        ("grpc.initial_reconnect_backoff_ms", int(REDIAL_SECONDS * 1000)),
        ("grpc.max_reconnect_backoff_ms", int(REDIAL_SECONDS * 1000)),
    ]
    target = f"dns:///{endpoint.address}"  # an address is never read as another of gRPC's schemes
    if not certificate:
        return grpc.aio.insecure_channel(target, options)
    options.append(("grpc.ssl_target_name_override", server_name(certificate)))
    return grpc.aio.secure_channel(target, grpc.ssl_channel_credentials(certificate), options)


async def _call(
    channel: grpc.aio.Channel, method: str, request: wire.Signed | wire.HelloRequest, most: int
) -> wire.Signed:
    call: Any = channel.unary_unary(f"/{SERVICE}/{method}")
    data = await call(request.SerializeToString())
    return codec.parse(wire.Signed, _capped(data or b"", most), REPLY)


def _capped(data: bytes, most: int) -> bytes:
    """A channel's cap suits its largest call. Each message has its own, or padding would cost us to hash."""
    require_within("bytes in a message", len(data), 0, most + ENVELOPE_BYTES, REPLY)
    return data


@contextlib.asynccontextmanager
async def _failures(seconds: float | None) -> AsyncIterator[None]:
    """The one place where a status, a dead socket or silence becomes a QueryError."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise QueryError(FailureKind.TIMEOUT, f"no answer within {seconds:g} s") from None
    except ConnectionRefusedError:
        raise QueryError(FailureKind.UNREACHABLE, "connection refused") from None
    except OSError as error:
        raise QueryError(FailureKind.UNREACHABLE, error.strerror or "the connection was closed") from None
    except grpc.aio.AioRpcError as error:
        detail = (error.details() or error.code().name)[:MAX_DETAIL_CHARS]
        if detail == "Internal error from Core":  # all that gRPC says of a write to a connection that dropped
            raise QueryError(FailureKind.UNREACHABLE, "the connection was closed") from None
        too_large = "larger than max" in detail
        raise QueryError(
            REPLY if too_large else KIND.get(error.code(), FailureKind.SERVER_ERROR), detail
        ) from None
