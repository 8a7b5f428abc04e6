"""Finding a free port."""

import errno
import socket
from collections.abc import Callable
from typing import TypeVar

from protocol.errors import InputError

T = TypeVar("T")

PORTS_TO_TRY = 100


def listening_socket(ip: str, port: int) -> socket.socket:
    return socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET)


def bind_free(bind: Callable[[str, int], T], ip: str, port: int | None, first: int, section: str) -> T:
    """What `bind` gives for `port`, or else for the first that is free from `first`. 0 is any port."""
    for candidate in [port] if port else [*range(first, first + PORTS_TO_TRY * (port is None)), 0, 0, 0]:
        try:
            return bind(ip, candidate)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise InputError(
                    f"cannot listen on {ip}, port {candidate}: {error.strerror}. Give --{section}.ip one of "
                    f"this machine's addresses or 0.0.0.0, and check --{section}.port."
                ) from None
    otherwise = ", or leave the flag out" if first else ""
    raise InputError(f"port {port} is in use. Choose another with --{section}.port{otherwise}.")
