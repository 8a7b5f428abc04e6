"""What two strangers must agree on: the wire, identities, records and the standard vocabulary.
The names in `__all__` are the public library."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from protocol.dendrite import Dendrite
    from protocol.endpoint import Endpoint
    from protocol.errors import FailureKind, QueryError
    from protocol.generation import generate
    from protocol.identity import Hotkey
    from protocol.synapse import Query, Reply

__all__ = ["Dendrite", "Endpoint", "FailureKind", "Hotkey", "Query", "QueryError", "Reply", "generate"]

_MODULES = {
    "Dendrite": "dendrite",
    "Endpoint": "endpoint",
    "FailureKind": "errors",
    "Hotkey": "identity",
    "Query": "synapse",
    "QueryError": "errors",
    "Reply": "synapse",
    "generate": "generation",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and helper processes do not load gRPC.
    if name not in _MODULES:
        raise AttributeError(f"module 'protocol' has no attribute {name!r}")
    return getattr(importlib.import_module(f"protocol.{_MODULES[name]}"), name)
