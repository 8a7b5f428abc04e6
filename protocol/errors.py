"""The two kinds of error that logitnet raises on purpose."""

from collections.abc import Sequence
from enum import StrEnum


class InputError(Exception):
    """The user's mistake. The message is one line that names the cause and, if it can, the fix."""


class InputErrors(InputError):
    """Several mistakes at once: a heading, and then a line for each."""

    def __init__(self, heading: str, errors: Sequence[InputError]) -> None:
        self.lines = [heading, *(f"- {error}" for error in errors)]
        super().__init__("\n".join(self.lines))


class FailureKind(StrEnum):
    UNREACHABLE = "unreachable"
    TIMEOUT = "timeout"
    UNAUTHENTICATED = "unauthenticated"
    VERSION = "other version"
    DENIED = "denied"
    NOT_OFFERED = "not offered"
    OVER_QUOTA = "over quota"
    BUSY = "busy"
    BAD_REQUEST = "bad request"
    BAD_REPLY = "bad reply"
    NAN = "nan"
    SERVER_ERROR = "server error"


class QueryError(Exception):
    """A query failed. The axon turns this into a gRPC status, and the dendrite turns that back.

    `detail` may hold a peer's words, so it is untrusted text.
    """

    def __init__(self, kind: FailureKind, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class OtherHotkey(QueryError):
    """A message is soundly signed, but not by the hotkey that was asked."""
