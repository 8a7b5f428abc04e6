"""What axon and dendrite share: gRPC's names and options, how a failure crosses the wire, and TLS.

Certificates are self-made. A hotkey's signature vouches for one, so no authority is needed.
"""

import asyncio
import contextlib
import datetime
import ssl
from dataclasses import dataclass, field
from typing import Self

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from protocol.errors import FailureKind, QueryError
from protocol.identity import is_address

SERVICE = "logitnet.v1.Axon"
WIRE = 3  # raise it when a message or its meaning changes; only neurons of one version talk
MAX_DETAIL_CHARS = 300
ENVELOPE_BYTES = 4 << 10  # room for headers and signature around a body

KEEPALIVE_SECONDS = 10  # of silence before a ping: well within the time in which a NAT forgets a connection
PING_TIMEOUT_SECONDS = 20

OPTIONS = [
    ("grpc.compression_enabled_algorithms_bitset", 1),  # off, so that a size limit is a limit on memory too
    ("grpc.keepalive_time_ms", KEEPALIVE_SECONDS * 1000),
    ("grpc.keepalive_timeout_ms", PING_TIMEOUT_SECONDS * 1000),
    ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_SECONDS * 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_SECONDS * 500),  # that a server tolerates
]

STATUS = {
    FailureKind.UNREACHABLE: grpc.StatusCode.UNAVAILABLE,
    FailureKind.TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    FailureKind.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    FailureKind.VERSION: grpc.StatusCode.FAILED_PRECONDITION,
    FailureKind.DENIED: grpc.StatusCode.PERMISSION_DENIED,
    FailureKind.NOT_OFFERED: grpc.StatusCode.UNIMPLEMENTED,
    FailureKind.OVER_QUOTA: grpc.StatusCode.OUT_OF_RANGE,
    FailureKind.BUSY: grpc.StatusCode.RESOURCE_EXHAUSTED,
    FailureKind.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    FailureKind.NAN: grpc.StatusCode.DATA_LOSS,
    FailureKind.SERVER_ERROR: grpc.StatusCode.INTERNAL,
}
KIND = {status: kind for kind, status in STATUS.items()}


def other_wire(*, server: int, caller: int) -> QueryError:
    older = "server" if server < caller else "caller"
    detail = f"the server and the caller run different versions of logitnet. Upgrade the {older}"
    return QueryError(FailureKind.VERSION, detail)


SERVER_NAME = "logitnet"  # a certificate's name; that of a relayed server is its hotkey


@dataclass(frozen=True)
class Credentials:
    certificate: bytes  # PEM
    key: bytes = field(repr=False)  # PEM; made at every start and never stored

    @classmethod
    def generate(cls, server_name: str = SERVER_NAME) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, server_name)])
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
            # The record that carries it expires; dates here would only turn a wrong clock into a riddle.
            .not_valid_before(datetime.datetime(2000, 1, 1))
            .not_valid_after(datetime.datetime(9999, 12, 31))
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(server_name)]), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        return cls(
            certificate.public_bytes(pem),
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        )


def server_name(certificate: bytes) -> str:
    """The name to give in TLS to the holder of a certificate. A relay finds its server by that."""
    with contextlib.suppress(ValueError, TypeError, x509.InvalidVersion):
        name = x509.load_pem_x509_certificate(certificate).subject.rfc4514_string().removeprefix("CN=")
        if is_address(name):
            return name
    return SERVER_NAME


async def fetch_certificate(host: str, port: int, hotkey: str | None) -> bytes:
    """The certificate that a server shows. It proves nothing until its signed greeting repeats it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        name = hotkey if hotkey and is_address(hotkey) else SERVER_NAME
        _, writer = await asyncio.open_connection(host, port, ssl=context, server_hostname=name)
    except ssl.SSLError as error:
        if "UNRECOGNIZED_NAME" not in str(error):
            raise
        cause = "and this server is not connected to it" if hotkey else "so write HOTKEY@HOST:PORT"
        raise QueryError(FailureKind.UNREACHABLE, f"a relay answers there, {cause}") from None
    try:
        shown = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
    finally:
        writer.transport.abort()
    return ssl.DER_cert_to_PEM_cert(shown).encode()
