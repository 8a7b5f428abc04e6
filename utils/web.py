"""What the dashboard and the gateway share of HTTP."""

import contextlib
import socket
from collections.abc import Collection, Iterator
from ipaddress import ip_address
from urllib.parse import urlsplit

import uvicorn
from starlette.types import ASGIApp

from protocol.endpoint import join_address


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(
            uvicorn.Config(app, loop="asyncio", ws="none", lifespan="off", log_config=None, log_level="error")
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the command's."""
        yield


def url(ip: str, listener: socket.socket) -> str:
    host = "localhost" if ip_address(ip).is_unspecified else ip
    return f"http://{join_address(host, listener.getsockname()[1])}"


def is_our_host(host_header: str, names: Collection[str]) -> bool:
    """Whether the header holds localhost, an IP address or one of `names`.

    A hostile site can point its own name at this machine, but cannot make a browser send another.
    """
    try:
        host = urlsplit(f"//{host_header}").hostname or ""
        return host in {"localhost", *map(str.lower, names)} or bool(ip_address(host))
    except ValueError:
        return False
