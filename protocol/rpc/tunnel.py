"""A server's line to its relay: SSH's remote forwarding, with a hotkey's signature for a password.

The relay is trusted with nothing, so any host key will do. The signature covers that key, and so is of no
use at another relay.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import asyncssh
from loguru import logger

from protocol.endpoint import split_address
from protocol.identity import Hotkey
from protocol.rpc.transport import KEEPALIVE_SECONDS

VERSION = "logitnet_relay_1"  # the relay's SSH banner, and the first line that a server signs
FORWARDED = ("axon", 1)  # what a server asks the relay to listen on; it stands for the relay's own port
LOGIN_SECONDS = 10
REDIAL_SECONDS = 1

SSH_OPTIONS: dict[str, Any] = {
    "config": None,
    "x509_trusted_certs": None,
    "gss_host": None,
    "kbdint_auth": False,
    "public_key_auth": False,
    "encryption_algs": ["aes128-gcm@openssh.com"],
    "compression_algs": None,
    "keepalive_interval": KEEPALIVE_SECONDS,
    "keepalive_count_max": 2,
}


def login_statement(host_key: asyncssh.SSHKey) -> bytes:
    return f"{VERSION}\n{host_key.get_fingerprint('sha256')}".encode()


class _Login(asyncssh.SSHClient):
    def __init__(self, hotkey: Hotkey) -> None:
        self._hotkey = hotkey
        self.signed = False

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._line = conn

    def password_auth_requested(self) -> str | None:
        host_key = self._line.get_server_host_key()
        if self.signed or not host_key or self._line.get_extra_info("server_version") != f"SSH-2.0-{VERSION}":
            return None
        self.signed = True
        return self._hotkey.sign(login_statement(host_key)).hex()


class Tunnel:
    """It brings the relay's callers to the axon's address, and nowhere else."""

    ip: str  # the relay's, when it last answered

    def __init__(self, relay: str, hotkey: Hotkey, axon: str) -> None:
        self._relay, self._hotkey, self._axon = relay, hotkey, axon
        self._joined = asyncio.Event()
        self._trouble = ""

    @contextlib.asynccontextmanager
    async def kept_open(self) -> AsyncIterator[None]:
        """Waits until the relay has taken the server, which its owner may be yet to list."""
        dialling = asyncio.create_task(self._keep_dialling())
        try:
            await self._joined.wait()
            yield
        finally:
            dialling.cancel()
            await asyncio.wait([dialling])

    async def _keep_dialling(self) -> None:
        while True:
            login, key = _Login(self._hotkey), self._hotkey.address
            try:
                await self._hold(login)
                trouble = "has dropped this server"
            except asyncssh.PermissionDenied:
                trouble = "does not list this server" if login.signed else "is another program's SSH port"
            except Exception as error:  # noqa: BLE001 - nothing that a relay sends may stop a server
                cause = "connection refused" if isinstance(error, ConnectionRefusedError) else str(error)
                trouble = f"does not answer ({cause[:100] or f'silent for {LOGIN_SECONDS} s'})"
            if trouble != self._trouble:
                advice = f" Its owner must run `logitnet relay` with --relay.allow {key}"
                known = self._joined.is_set() and "list" not in trouble
                logger.warning(f"The relay {self._relay} {trouble}. Still dialling.{'' if known else advice}")
            self._trouble = trouble
            await asyncio.sleep(REDIAL_SECONDS)

    async def _hold(self, login: _Login) -> None:
        """Dial, and return when the line drops."""
        async with asyncio.timeout(LOGIN_SECONDS) as patience:
            line = await asyncssh.connect(
                *split_address(self._relay),
                username=self._hotkey.address,
                client_factory=lambda: login,
                known_hosts=None,
                client_keys=None,
                agent_path=None,
                **SSH_OPTIONS,
            )
            with contextlib.closing(line):
                await line.forward_remote_port(*FORWARDED, *split_address(self._axon))
                patience.reschedule(None)
                if self._joined.is_set():
                    logger.info(f"In touch with the relay {self._relay} again")
                self.ip, self._trouble = line.get_extra_info("peername")[0], ""
                self._joined.set()
                await line.wait_closed()
