"""The serving side: authenticate, admit, check limits, hand over to a service, sign the answer."""

import asyncio
import contextlib
import errno
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import grpc
import numpy as np
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from loguru import logger
from numpy.typing import NDArray

from protocol import wire_pb2 as wire
from protocol.endpoint import join_address
from protocol.errors import FailureKind, QueryError
from protocol.identity import Hotkey, is_address
from protocol.rpc import codec, generation_codec
from protocol.rpc.account import Account, Meter
from protocol.rpc.admission import Admission, Booking, Policy
from protocol.rpc.auth import NONCE_BYTES, Exchange, RequestVerifier, Transcript
from protocol.rpc.codec import REQUEST
from protocol.rpc.generation import PULSE_SECONDS, GenerationRequest, Piece, Prompt, Tokenized
from protocol.rpc.quiz import Shares, SignedSheet, decode_quiz, encode_sheet, question_hash, sheet_lines
from protocol.rpc.receipts import (
    ClaimedRow,
    Opening,
    SeriesBook,
    Statement,
    Ticket,
    decode_claim,
    decode_opening,
)
from protocol.rpc.transport import MAX_DETAIL_CHARS, OPTIONS, SERVICE, STATUS, WIRE, Credentials, other_wire
from protocol.synapse import (
    MAX_REQUEST_BYTES,
    MAX_STREAM_SECONDS,
    MAX_STREAM_TOKENS,
    OFFER_OF,
    OFFERS,
    Asked,
    Capacity,
    Context,
    Method,
    Query,
    Reply,
    Vocabulary,
    context_quota,
    not_offered,
    quota_bytes,
    require_within,
)

CallContext = grpc.aio.ServicerContext[bytes, bytes]
Observer = Callable[[str, str, float], None]  # synapse, outcome, seconds


class Predictor(Protocol):
    """One stream. Every array of log-probabilities has a row for each row that is still live."""

    async def start(self) -> NDArray[np.float16]: ...
    async def within(self, buckets: NDArray[np.int64]) -> NDArray[np.float16]: ...
    async def advance(self, tokens: NDArray[np.int64], keep: NDArray[np.bool_]) -> NDArray[np.float16]: ...
    def close(self) -> None: ...


class Service(Protocol):
    """What an axon serves. A call is cancelled when its caller has gone."""

    @property
    def model(self) -> str: ...
    @property
    def vocabulary(self) -> Vocabulary: ...
    @property
    def capacity(self) -> Capacity: ...
    async def forward(self, query: Query, stake: float) -> Reply: ...
    async def answer(self, questions: Sequence[Asked], stake: float) -> tuple[Method, Shares]: ...
    def stream(self, contexts: Sequence[Context], stake: float) -> Predictor: ...
    def signer(self) -> "ReceiptSigner": ...


class NamedTokens(NamedTuple):
    """One token of each live row: the server's two predictions, and what the caller named after each."""

    over_buckets: NDArray[np.float16]
    buckets: NDArray[np.int64]
    over_places: NDArray[np.float16]
    tokens: NDArray[np.int64]
    keep: NDArray[np.bool_]


class ReceiptSigner(Protocol):
    """A server's own account of one challenge of a comparison."""

    def note(self, step: NamedTokens) -> None: ...
    async def confirm(self, contexts: Sequence[Context], claim: Sequence[ClaimedRow]) -> None:
        """Raise QueryError unless the claim is fair, and is what the stream was."""


class Generator(Protocol):
    """What an axon needs to offer Generate and Tokenize."""

    async def tokenize(self, prompt: Prompt, *, bos: bool) -> Tokenized: ...
    def generate(
        self, request: GenerationRequest
    ) -> contextlib.AbstractContextManager["asyncio.Queue[Piece | Exception]"]: ...


@dataclass
class _Call:
    names: list[str]  # what to count it under
    caller: str = ""  # once its signature has been checked
    stake: float = 0


class Axon:
    def __init__(
        self,
        service: Service,
        hotkey: Hotkey,
        network: str = "local",
        admission: Admission | None = None,
        credentials: Credentials | None = None,
        observe: Observer = lambda *_: None,
        generator: Generator | None = None,
        account: Account | None = None,
    ) -> None:
        """Without a `generator` it generates no text."""
        self._generator = generator
        self._hotkey = hotkey
        self._series = SeriesBook()
        self._service = service
        self._gate = RequestVerifier(hotkey, network)
        self._admission = admission or Admission(Policy())
        self._account = account or Account()
        offered = self._admission.policy.offers
        self.offers = [each for each in OFFERS if each in offered and (generator or each != "generate")]
        self._credentials = credentials
        self._observe = observe
        self.certificate = credentials.certificate if credentials else b""
        # gRPC would otherwise share a port with another server, and say nothing.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        self._server = grpc.aio.server(options=OPTIONS + options)
        # Handlers take bytes: a transcript covers them as sent, and a parse error gets our own status.
        handlers: dict[str, Any] = {
            "Hello": grpc.unary_unary_rpc_method_handler(self._hello),
            "Forward": self._unary("Forward", self._forward),
            "Declare": self._unary("Declare", self._declare),
            "Quota": self._unary("Quota", self._quota),
            "Answer": self._unary("Answer", self._answer),
            "TextCausalLMStream": grpc.stream_stream_rpc_method_handler(self._stream),
            "Generate": grpc.unary_stream_rpc_method_handler(self._generate),
            "Tokenize": self._unary("Tokenize", self._tokenize),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    def bind(self, host: str, port: int) -> int:
        """Take the port, and return it. Raises OSError, and may be called again, if it is in use."""
        address = join_address(host, port)
        try:
            if not self._credentials:
                return self._server.add_insecure_port(address)
            pair = (self._credentials.key, self._credentials.certificate)
            return self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError as error:
            raise OSError(errno.EADDRINUSE, f"cannot listen on {address}") from error

    async def start(self) -> None:
        await self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self, grace: float = 0) -> None:
        await self._server.stop(grace)

    @contextlib.asynccontextmanager
    async def _answering(self, context: CallContext, method: str) -> AsyncIterator[_Call]:
        """The one place where a failure becomes a status."""
        call, outcome, began = _Call([method]), "cancelled", time.monotonic()
        try:
            yield call
            outcome = "ok"
        except QueryError as error:
            outcome = error.kind
            logger.log("ERROR" if error.kind is FailureKind.NAN else "DEBUG", "{} failed: {}", method, error)
            await self._admission.hold_refusal(call.caller)
            await context.abort(STATUS[error.kind], error.detail[:MAX_DETAIL_CHARS])
        except grpc.aio.BaseError:
            pass  # a write to a caller that has gone
        except Exception as error:  # noqa: BLE001 - one bad query must not stop a server
            outcome = FailureKind.SERVER_ERROR
            logger.exception("{} failed", method)
            await context.abort(STATUS[outcome], f"{type(error).__name__}; the server's log has the cause")
        finally:
            for name in call.names:
                self._observe(name, outcome, time.monotonic() - began)

    async def _hello(self, data: bytes, context: CallContext) -> bytes:
        async with self._answering(context, "Hello"):
            request = codec.parse(wire.HelloRequest, data, REQUEST)
            if request.wire != WIRE:
                raise other_wire(server=WIRE, caller=request.wire)
            if not is_address(request.sender) or len(request.nonce) != NONCE_BYTES:
                raise QueryError(REQUEST, f"Hello needs a hotkey and a nonce of {NONCE_BYTES} bytes")
            greeting = wire.Greeting(
                model=self._service.model,
                vocabulary_digest=self._service.vocabulary.digest,
                certificate=self.certificate,
                offers=self.offers,
                wire=WIRE,
            )
            exchange = self._gate.exchange(request.sender, request.nonce)
            return exchange.seal("hello reply", greeting.SerializeToString()).SerializeToString()

    @contextlib.asynccontextmanager
    async def _admitted(
        self, call: _Call, method: str, purpose: str, envelope: wire.Signed
    ) -> AsyncIterator[tuple[Exchange, bytes]]:
        """The body of a request that is rightly signed, while its caller holds a seat."""
        exchange, body = self._gate.open(purpose, envelope)
        call.caller = exchange.peer
        if (offer := OFFER_OF[method]) not in self.offers:
            self._admission.check_caller(call.caller)
            raise not_offered(offer, self.offers)
        async with self._admission.admit(call.caller, method) as call.stake:
            self._account.called(call.caller, offer)
            yield exchange, body

    def _unary(self, method: str, answer: Callable[[bytes, _Call], Awaitable[bytes]]) -> Any:
        """gRPC's handler around one that takes a request's body and gives the reply's."""

        async def handle(data: bytes, context: CallContext) -> bytes:
            async with self._answering(context, method) as call:
                envelope = codec.parse(wire.Signed, data, REQUEST)
                async with self._admitted(call, method, f"{method.lower()} request", envelope) as (
                    exchange,
                    body,
                ):
                    reply = await answer(body, call)
                return exchange.seal(f"{method.lower()} reply", reply).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _forward(self, body: bytes, call: _Call) -> bytes:
        query = codec.decode_query(body)
        call.names = query.synapses
        reply = await self._service.forward(query, call.stake)
        predictions = len(query.tokens) * bool(query.next_topk) + query.tokens.size * bool(query.lm_topk)
        self._account.add(call.caller, predictions=predictions)
        return codec.encode_reply(reply)

    async def _declare(self, body: bytes, call: _Call) -> bytes:
        return await asyncio.to_thread(codec.encode_vocabulary, self._service.vocabulary)

    async def _quota(self, body: bytes, call: _Call) -> bytes:
        left = self._account.quota_left(call.caller)
        return wire.Allowance(bytes_left=left, **self._service.capacity._asdict()).SerializeToString()

    async def _answer(self, body: bytes, call: _Call) -> bytes:
        questions, commitment, ticket = decode_quiz(body)
        async with self._account.metered(call.caller, size := sum(each.size for each in questions)) as meter:
            series = self._series.spend(call.caller, ticket)
            self._account.compares(call.caller, ticket)
            meter.charge(size)
            method, shares = await self._service.answer(questions, call.stake)
        lines = sheet_lines(commitment, method, list(map(question_hash, questions)), shares)
        return encode_sheet(
            SignedSheet(method, shares, series, await self._sign(call.caller, series, ticket, lines))
        )

    async def _sign(self, referee: str, series: bytes, ticket: Ticket, lines: Sequence[str]) -> bytes:
        parties = referee, self._hotkey.address, self._service.model
        statement = Statement(*parties, self._gate.session, series, ticket, lines)
        signature = self._hotkey.sign(statement.text())
        await self._account.keep(statement, signature)
        return signature

    async def _tokenize(self, body: bytes, call: _Call) -> bytes:
        assert self._generator
        prompt, bos = generation_codec.decode_tokenize(body)
        return generation_codec.encode_tokenized(await self._generator.tokenize(prompt, bos=bos))

    async def _generate(self, data: bytes, context: CallContext) -> None:
        async with self._answering(context, "Generate") as call:
            envelope = codec.parse(wire.Signed, data, REQUEST)
            async with self._admitted(call, "Generate", "generate request", envelope) as (exchange, body):
                await self._send_pieces(context, exchange, generation_codec.decode_request(body))

    async def _send_pieces(
        self, context: CallContext, exchange: Exchange, request: GenerationRequest
    ) -> None:
        assert self._generator
        unfinished, numbers, made = len(request.prompts), itertools.count(), dict[int, int]()
        try:
            with self._generator.generate(request) as pieces:
                while unfinished:
                    if piece := await _next_piece(pieces):
                        made[piece.index] = piece.new_tokens
                        unfinished -= bool(piece.finish)
                    body = generation_codec.encode_piece(piece) if piece else b""
                    envelope = exchange.seal(f"generate reply {next(numbers)}", body)
                    async with _patience(self._admission.policy.stream_idle_seconds):
                        await context.write(envelope.SerializeToString())
        finally:
            self._account.add(exchange.peer, tokens=sum(made.values()))

    async def _stream(self, _: object, context: CallContext) -> None:
        """A server that is busy, or whose quota is too small, says so before it is sent any text."""
        async with self._answering(context, "TextCausalLMStream") as call:
            talk = _StreamChannel(context, self._admission.policy.stream_idle_seconds)
            signed, workload = (await talk.hear("open")).open, self._admission.workload
            async with self._admitted(call, "TextCausalLMStream", "stream open", signed) as (exchange, body):
                opening = decode_opening(body)
                if opening.vocabulary_digest != self._service.vocabulary.digest:
                    raise QueryError(
                        REQUEST, "the server's vocabulary is not the one that the caller expects"
                    )
                with workload.book(exchange.peer, call.stake, context.time_remaining()) as booking:
                    await self._converse(talk, exchange, booking, opening)

    async def _converse(
        self, talk: "_StreamChannel", exchange: Exchange, booking: Booking, opening: Opening
    ) -> None:
        """A stream from its acceptance to its seal, and in a comparison to its receipt."""
        ticket, series, signer = opening.ticket, b"", None
        async with self._account.metered(exchange.peer, opening.most_bytes) as meter:
            if ticket:
                series, signer = self._series.spend(exchange.peer, ticket), self._service.signer()
                self._account.compares(exchange.peer, ticket)
            await talk.say(wire.Turn(accept=exchange.seal("stream accept", b"")))
            contexts = codec.decode_contexts((await talk.hear("contexts")).contexts.rows)
            # A prediction pays for its token's first byte, or one whose token is never named would be free.
            meter.charge(context_quota(contexts) + len(contexts))
            with contextlib.closing(self._service.stream(contexts, booking.stake)) as predictor:
                await self._predict(talk, booking, meter, predictor, len(contexts), signer)
        await talk.say(wire.Turn(seal=exchange.seal("stream seal", talk.transcript.digest)))
        if ticket and signer:
            claim = decode_claim((await talk.hear("claim")).claim)
            await signer.confirm(contexts, claim)
            signature = await self._sign(exchange.peer, series, ticket, [row.line() for row in claim])
            await talk.say(wire.Turn(receipt=wire.Receipt(series=series, signature=signature)))

    async def _predict(
        self,
        talk: "_StreamChannel",
        booking: Booking,
        meter: Meter,
        predictor: Predictor,
        rows: int,
        signer: ReceiptSigner | None,
    ) -> None:
        vocabulary = self._service.vocabulary
        with self._admission.workload.working(booking):
            over_buckets = await predictor.start()
        for _ in range(MAX_STREAM_TOKENS):
            await talk.commit(over_buckets)
            buckets = _ids((await talk.hear("buckets")).buckets, rows, "bucket", vocabulary.buckets)
            over_places = await predictor.within(buckets)
            await talk.commit(over_places)
            named = (await talk.hear("tokens")).tokens
            tokens = _ids(named.ids, rows, "token id", len(vocabulary.tokens))
            keep = codec.unpack(named.keep, "u1", (rows,), "keep", REQUEST) != 0
            named_bytes = quota_bytes(vocabulary.tokens[token] for token in tokens.tolist())
            meter.charge(named_bytes - rows + int(keep.sum()))
            if signer:
                signer.note(NamedTokens(over_buckets, buckets, over_places, tokens, keep))
            if not (rows := int(keep.sum())):
                return
            with self._admission.workload.working(booking):
                over_buckets = await predictor.advance(tokens, keep)
        raise QueryError(REQUEST, f"a stream may name {MAX_STREAM_TOKENS:,} tokens a row at most")


async def _next_piece(pieces: "asyncio.Queue[Piece | Exception]") -> Piece | None:
    """None if it is time for a pulse."""
    try:
        async with asyncio.timeout(PULSE_SECONDS):
            piece = await pieces.get()
    except TimeoutError:
        return None
    if isinstance(piece, Exception):
        raise piece
    return piece


@contextlib.asynccontextmanager
async def _patience(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise QueryError(FailureKind.TIMEOUT, f"the caller was silent for {seconds:g} s") from None


def _ids(data: bytes, rows: int, name: str, count: int) -> NDArray[np.int64]:
    ids = codec.unpack(data, "<u4", (rows,), f"{name}s", REQUEST).astype(np.int64)
    require_within(name, int(ids.max()), 0, count - 1)
    return ids


class _StreamChannel:
    """The server's end of a stream. A caller that neither speaks nor listens is dropped."""

    def __init__(self, context: CallContext, idle_seconds: float) -> None:
        self._context = context
        self._idle_seconds = idle_seconds
        self._deadline = time.monotonic() + MAX_STREAM_SECONDS
        self.transcript = Transcript()

    def _patience(self) -> contextlib.AbstractAsyncContextManager[None]:
        if time.monotonic() > self._deadline:
            raise QueryError(FailureKind.TIMEOUT, f"a stream may stay open for {MAX_STREAM_SECONDS} s")
        return _patience(self._idle_seconds)

    async def hear(self, kind: str) -> wire.Move:
        async with self._patience():
            data = await self._context.read()
        if not isinstance(data, bytes):
            raise QueryError(REQUEST, "the caller ended the stream early")
        move = codec.parse(wire.Move, self.transcript.add(data), REQUEST)
        if move.WhichOneof("kind") != kind:
            blame = FailureKind.UNAUTHENTICATED if kind == "open" else REQUEST
            raise QueryError(blame, f"expected {kind}, not {move.WhichOneof('kind')}")
        return move

    async def say(self, turn: wire.Turn) -> None:
        async with self._patience():
            await self._context.write(self.transcript.add(turn.SerializeToString()))

    async def commit(self, log_probabilities: NDArray[np.float16]) -> None:
        await self.say(wire.Turn(log_probabilities=codec.pack(log_probabilities, "<f2")))
