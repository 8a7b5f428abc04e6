"""Where a server can be reached, and who must answer there."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Self

from protocol.errors import FailureKind, QueryError


@dataclass(frozen=True)
class Endpoint:
    address: str  # "127.0.0.1:8091" or "[::1]:8091"
    hotkey: str | None = None  # None accepts whoever answers
    certificate: bytes = b""  # PEM; if empty, TLS trusts the one that the server's hotkey signs for

    @classmethod
    def parse(cls, text: str) -> Self:
        """From HOST:PORT or HOTKEY@HOST:PORT. It is checked when it is dialled."""
        hotkey, _, address = text.rpartition("@")
        return cls(address, hotkey or None)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(
        r"(?:\[([0-9A-Fa-f:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*)):(\d{1,5})", address[:300], re.ASCII
    )
    if not match or not 0 < int(match[3]) < 65536:
        raise QueryError(FailureKind.UNREACHABLE, f"{address[:80]!r} is not HOST:PORT")
    return match[1] or match[2], int(match[3])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
