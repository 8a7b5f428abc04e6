"""Signed envelopes: who sent a body, to whom, when, on which network, and only once."""

import hashlib
import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass

from protocol import wire_pb2 as wire
from protocol.errors import FailureKind, OtherHotkey, QueryError
from protocol.identity import Hotkey, verify

MAX_CLOCK_SKEW_SECONDS = 30
NONCE_BYTES = 16


def signed_text(purpose: str, envelope: wire.Signed, body: bytes) -> bytes:
    lines = [
        "logitnet/1",
        purpose,
        envelope.network,
        envelope.sender,
        envelope.receiver,
        str(envelope.time_ms),
        envelope.session.hex(),
        envelope.nonce.hex(),
        hashlib.sha256(body).hexdigest(),
    ]
    return "\n".join(lines).encode()


@dataclass(frozen=True)
class Exchange:
    """One request and its replies, seen from the side that holds `hotkey`."""

    hotkey: Hotkey
    peer: str
    network: str
    session: bytes
    nonce: bytes

    def seal(self, purpose: str, body: bytes) -> wire.Signed:
        envelope = wire.Signed(
            body=body,
            network=self.network,
            sender=self.hotkey.address,
            receiver=self.peer,
            time_ms=int(time.time() * 1000),
            session=self.session,
            nonce=self.nonce,
        )
        envelope.signature = self.hotkey.sign(signed_text(purpose, envelope, body))
        return envelope

    def open(self, purpose: str, envelope: wire.Signed) -> bytes:
        """The body, if the peer sealed it for this exchange and this purpose."""
        body = envelope.body
        if not verify(envelope.sender, signed_text(purpose, envelope, body), envelope.signature):
            raise _refusal("the signature is missing or wrong")
        if envelope.sender != self.peer:
            detail = f"signed by {envelope.sender}, not by the hotkey that was asked"
            raise OtherHotkey(FailureKind.UNAUTHENTICATED, detail)
        if envelope.receiver != self.hotkey.address:
            raise _refusal("the message was meant for another hotkey")
        if envelope.network != self.network:
            raise _refusal(
                f"the message is for network {envelope.network[:80]}, not {self.network}; "
                "both sides need the same --network.charter"
            )
        if envelope.session != self.session:
            raise _refusal("the message was signed before the server last started")
        if envelope.nonce != self.nonce or len(self.nonce) != NONCE_BYTES:
            raise _refusal("the nonce is wrong")
        return body


class RequestVerifier:
    """A server's check of requests.

    The session is new at every start, so nonces need only be remembered in memory, and only
    for as long as their time would still be accepted.
    """

    def __init__(self, hotkey: Hotkey, network: str) -> None:
        self._hotkey = hotkey
        self._network = network
        self.session = secrets.token_bytes(NONCE_BYTES)
        self._seen: OrderedDict[tuple[str, bytes], float] = OrderedDict()

    def exchange(self, caller: str, nonce: bytes) -> Exchange:
        return Exchange(self._hotkey, caller, self._network, self.session, nonce)

    def open(self, purpose: str, envelope: wire.Signed) -> tuple[Exchange, bytes]:
        exchange = self.exchange(envelope.sender, envelope.nonce)
        body = exchange.open(purpose, envelope)
        now = time.time()
        if abs(offset := envelope.time_ms / 1000 - now) > MAX_CLOCK_SKEW_SECONDS:
            raise _refusal(
                f"the caller's clock is {abs(offset):.0f} s {'ahead of' if offset > 0 else 'behind'} "
                f"the server's, and {MAX_CLOCK_SKEW_SECONDS} s is the limit; set both by NTP"
            )
        while self._seen and next(iter(self._seen.values())) < now:
            self._seen.popitem(last=False)
        if (key := (envelope.sender, envelope.nonce)) in self._seen:
            raise _refusal("the request is a replay")
        self._seen[key] = now + 2 * MAX_CLOCK_SKEW_SECONDS
        return exchange, body


class Transcript:
    """A running hash of a stream's messages, as they crossed the wire."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, message: bytes) -> bytes:
        self._hash.update(len(message).to_bytes(4, "little") + message)
        return message

    @property
    def digest(self) -> bytes:
        return self._hash.digest()


def _refusal(detail: str) -> QueryError:
    return QueryError(FailureKind.UNAUTHENTICATED, detail)
