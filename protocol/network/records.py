"""What a neuron signs and publishes, and which addresses in a stranger's record may be dialled."""

import functools
import re
from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from protocol.identity import Hotkey, verify
from protocol.network.charter import MAX_CUTOFF
from protocol.network.consensus import BLOCK_SECONDS
from protocol.network.fields import Fields, HotkeyAddress, RecordError, refusal

IP = IPv4Address | IPv6Address

# Only IP literals: a name can resolve to one place when checked and another when dialled, and gRPC
# reads targets such as `unix:80` as schemes.
_ADDRESS = re.compile(r"(?:(?P<v4>[0-9.]{7,15})|\[(?P<v6>[0-9a-fA-F:.]{2,45})\]):(?P<port>[1-9][0-9]{0,4})")
# Ranges that some Python versions call global. The two tunnels can wrap any IPv4 address.
_NOT_PUBLIC = [ip_network(block) for block in ("192.0.0.0/24", "fec0::/10", "2002::/16", "2001::/32")]
_THIS_NETWORK = ip_network("0.0.0.0/8")


def ip_of(address: str) -> IP | None:
    """The IP in "203.0.113.7:8091" or "[2001:db8::7]:8091"; None for every other form."""
    match = _ADDRESS.fullmatch(address)
    if not match or int(match["port"]) > 65535:
        return None
    try:
        if match["v4"]:
            return IPv4Address(match["v4"])
        ip = IPv6Address(match["v6"])
    except ValueError:
        return None
    return ip.ipv4_mapped or ip


def may_dial(address: str, *, allow_private: bool) -> bool:
    """Public addresses always; loopback, private and link-local ones if allowed; nothing else."""
    ip = ip_of(address)
    if ip is None or ip.is_unspecified or ip.is_multicast or ip in _THIS_NETWORK:
        return False
    if ip.is_reserved and not ip.is_loopback:
        return False
    return allow_private or (ip.is_global and not any(ip in block for block in _NOT_PUBLIC))


HEADER = b"logitnet record 1\n"
SIGNATURE_BYTES = 64
MAX_LIFETIME = 900  # seconds, for a server's or a validator's record
MAX_WEIGHTS = 4096
MAX_SUMMARY_BYTES = 64 << 10
MAX_RECORD_BYTES = 400 << 10

Seconds = Annotated[float, Field(ge=0, lt=1 << 33)]


class SignedRecord(Fields):
    """What every record holds. A hotkey has one record of each kind, and the latest `time` wins."""

    max_bytes: ClassVar[int] = 4096
    max_lifetime: ClassVar[int] = MAX_LIFETIME

    network: Annotated[str, Field(pattern=r"^(local|[0-9a-f]{32}-([12]?[0-9]|3[0-2]))$")]
    hotkey: HotkeyAddress
    nonce: Annotated[int, Field(ge=0, lt=1 << 53)] = 0
    registered: Seconds
    time: Seconds
    expires: Seconds  # equal to `time` in a record that only withdraws the one before

    @property
    def keep_until(self) -> float:
        """By then every earlier record has expired too, so none can be replayed in this one's place."""
        return self.time + self.max_lifetime

    @model_validator(mode="after")
    def _times_are_in_order(self) -> Self:
        if not self.registered <= self.time <= self.expires <= self.keep_until:
            raise ValueError(f"needs registered <= time <= expires <= time + {self.max_lifetime}")
        return self


class ServerRecord(SignedRecord):
    kind: Literal["server"] = "server"
    model: Annotated[str, Field(max_length=256)]
    address: str
    certificate: Annotated[bytes, Field(max_length=2048)] = b""

    @model_validator(mode="after")
    def _is_private_to_dial(self) -> Self:
        if (ip := ip_of(self.address)) is None:
            raise ValueError("the address must be an IP and a port, not a host name")
        if not ip.is_loopback and not self.certificate:
            raise ValueError("an address beyond loopback needs a TLS certificate")
        return self


class ValidatorRecord(SignedRecord):
    kind: Literal["validator"] = "validator"


class WeightsRecord(SignedRecord):
    max_bytes: ClassVar[int] = MAX_RECORD_BYTES
    max_lifetime: ClassVar[int] = (MAX_CUTOFF + 1) * BLOCK_SECONDS

    kind: Literal["weights"] = "weights"
    # Keys are only ever looked up, so one that is no hotkey does no harm.
    weights: Annotated[
        dict[Annotated[str, Field(max_length=48)], Annotated[float, Field(ge=0, le=1e9)]],
        Field(max_length=MAX_WEIGHTS),
    ]
    summary: Annotated[bytes, Field(max_length=MAX_SUMMARY_BYTES)] = b""


Record = ServerRecord | ValidatorRecord | WeightsRecord


@functools.cache
def _adapter() -> TypeAdapter[Record]:
    return TypeAdapter(Annotated[Record, Field(discriminator="kind")])


def sign(signer: Hotkey, **fields: Any) -> bytes:
    """A record by `signer`, as it is stored and sent. Raises RecordError if the fields make none."""
    try:
        record = _adapter().validate_python({"hotkey": signer.address, **fields})
    except ValidationError as error:
        raise refusal(error) from None
    message = HEADER + record.model_dump_json().encode()
    return message + signer.sign(message)


def decode(data: bytes) -> Record:
    """Raises RecordError unless `data` is a record that its hotkey signed."""
    if len(data) > MAX_RECORD_BYTES:
        raise RecordError(f"oversized: {len(data)} bytes, limit {MAX_RECORD_BYTES}")
    if not data.startswith(HEADER):
        raise RecordError("not a record of format 1; a newer one needs a newer logitnet")
    message, signature = data[:-SIGNATURE_BYTES], data[-SIGNATURE_BYTES:]
    try:
        record = _adapter().validate_json(message[len(HEADER) :])
    except ValidationError as error:
        raise refusal(error) from None
    if len(data) > record.max_bytes:
        raise RecordError(f"oversized: {len(data)} bytes, limit {record.max_bytes}")
    if not verify(record.hotkey, message, signature):
        raise RecordError("forged: its hotkey did not sign it")
    return record
