"""What two strangers must agree on: the wire, identities, records and the standard vocabulary.
The names in `__all__` are the public library."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from protocol.client import generate
    from protocol.endpoint import Endpoint
    from protocol.errors import FailureKind, QueryError
    from protocol.identity import Hotkey
    from protocol.rpc.dendrite import Dendrite
    from protocol.synapse import Query, Reply

__all__ = ["Dendrite", "Endpoint", "FailureKind", "Hotkey", "Query", "QueryError", "Reply", "generate"]

_MODULES = ["errors", "endpoint", "identity", "synapse", "rpc.dendrite", "client"]


def __getattr__(name: str) -> Any:
    # Imported on first use, the lightest first, so that `--help` and helper processes do not load gRPC.
    for module in _MODULES if name in __all__ else []:
        if found := getattr(importlib.import_module(f"protocol.{module}"), name, None):
            return found
    raise AttributeError(f"module 'protocol' has no attribute {name!r}")
