"""What axon and dendrite share of gRPC: names, options, and how a failure crosses the wire."""

import grpc

from protocol.errors import FailureKind, QueryError

SERVICE = "logitnet.v1.Axon"
WIRE = 3  # raise it when a message or its meaning changes; only neurons of one version talk
MAX_DETAIL_CHARS = 300
ENVELOPE_BYTES = 4 << 10  # room for headers and signature around a body

# Compression is off so that a size limit is a limit on memory too.
OPTIONS = [("grpc.compression_enabled_algorithms_bitset", 1)]

STATUS = {
    FailureKind.UNREACHABLE: grpc.StatusCode.UNAVAILABLE,
    FailureKind.TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    FailureKind.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    FailureKind.VERSION: grpc.StatusCode.FAILED_PRECONDITION,
    FailureKind.DENIED: grpc.StatusCode.PERMISSION_DENIED,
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
