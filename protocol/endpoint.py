"""Where a server can be reached, and who must answer there."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Endpoint:
    address: str  # "127.0.0.1:8091" or "[::1]:8091"
    hotkey: str | None = None  # None accepts whoever answers
    certificate: bytes = b""  # PEM; empty means no TLS


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
