"""A relay: one port, on which servers log in by SSH, and callers name one of them in their TLS greeting.

It joins the two beneath TLS, so it reads no text and can forge nothing.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import asyncssh
from loguru import logger

from protocol.identity import is_address, verify
from protocol.rpc.tunnel import FORWARDED, LOGIN_SECONDS, SSH_OPTIONS, VERSION, login_statement

MAX_CONNECTIONS = 512  # callers, and servers until they have logged in
MAX_FROM_ONE_ADDRESS = 128
MAX_GREETING_BYTES = 16 << 10
WINDOW_BYTES = 1 << 20  # held for a caller that does not read
LINES_A_MINUTE = 100
TLS_HANDSHAKE = b"\x16"  # a caller's first byte
HTTP2 = b"PRI * HTTP/2.0"


class Relay:
    def __init__(self, listed: Collection[str]) -> None:
        self._listed = frozenset(listed)
        self._servers: dict[str, asyncssh.SSHServerConnection] = {}
        self._open: Counter[str] = Counter()  # by IP address
        self._told: set[str] = set()
        self._minute = 0.0
        self._host_key = asyncssh.generate_private_key("ssh-ed25519")
        self._options = asyncssh.SSHServerConnectionOptions(
            server_host_keys=[self._host_key], server_version=VERSION, max_auth_tries=2, **SSH_OPTIONS
        )
        # With no certificate it ends every handshake, having read the name and written the refusal.
        self._tls, self._name = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ""
        self._tls.sni_callback = self._note_name

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        tasks: set[asyncio.Task[None]] = set()
        try:
            while True:
                try:
                    sock, (ip, *_) = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    self._tell(f"Cannot take a connection: {error.strerror}")
                    await asyncio.sleep(0.1)
                    continue
                tasks.add(task := asyncio.create_task(self._attend(sock, ip)))
                task.add_done_callback(tasks.discard)
                await asyncio.sleep(0)  # or a flood of arrivals would hold up all else
        finally:
            for task in tasks:
                task.cancel()
            for line in list(self._servers.values()):
                line.abort()

    async def _attend(self, sock: socket.socket, ip: str) -> None:
        with contextlib.closing(sock):
            if self._open.total() >= MAX_CONNECTIONS or self._open[ip] >= MAX_FROM_ONE_ADDRESS:
                limits = f"{MAX_CONNECTIONS} connections, and {MAX_FROM_ONE_ADDRESS} from one address"
                return self._tell(f"Refused {ip}: the relay takes {limits}")
            self._open[ip] += 1
            try:
                async with asyncio.timeout(LOGIN_SECONDS) as patience:
                    first = await _peek(sock)
                    if first.startswith(TLS_HANDSHAKE):
                        await self._join_caller(sock, ip, patience)
                    elif first.startswith(b"S"):
                        await self._log_in(sock, ip)
                    elif first and first != HTTP2:  # a caller on loopback tries that before TLS
                        self._tell(f"Refused {ip}: it is neither a server nor a caller")
            except TimeoutError:
                self._tell(f"Refused {ip}: its handshake took over {LOGIN_SECONDS} s")
            except (OSError, asyncssh.Error) as error:
                logger.debug(f"Lost {ip}: {error}")
            finally:
                self._open -= Counter([ip])

    async def _log_in(self, sock: socket.socket, ip: str) -> None:
        login = _Login(lambda hotkey, password: self._admits(ip, hotkey, password), self._servers)
        try:
            # Its transport closes what it is given, in its own time.
            await asyncssh.run_server(sock.dup(), options=self._options, server_factory=lambda: login)
        except Exception:  # noqa: BLE001 - a stranger's bytes can raise anything in a parser
            if not login.tried:
                self._tell(f"Refused {ip}: it is neither a server nor a caller")

    def _admits(self, ip: str, hotkey: str, password: str) -> bool:
        with contextlib.suppress(ValueError):
            if verify(hotkey, login_statement(self._host_key), bytes.fromhex(password)):
                if hotkey not in self._listed:
                    self._tell(f"Refused the server {hotkey} at {ip}: --relay.allow does not list it")
                return hotkey in self._listed
        self._tell(f"Refused {ip}: it cannot sign as {hotkey if is_address(hotkey) else 'a hotkey'}")
        return False

    async def _join_caller(self, sock: socket.socket, ip: str, patience: asyncio.Timeout) -> None:
        loop = asyncio.get_running_loop()
        greeting, name, refusal = await self._read_greeting(sock)
        if not (server := self._servers.get(name)):
            cause = f"{name} is not connected" if name in self._listed else "it names no listed server"
            self._tell(f"Refused {ip}: {cause}")
            return await loop.sock_sendall(sock, refusal)
        far: Any = _Splice()  # asyncssh's types do not know its forwarder for a session
        channel, _ = await server.create_connection(lambda: far, *FORWARDED, window=WINDOW_BYTES)
        with contextlib.closing(channel):
            near, _ = await loop.connect_accepted_socket(lambda: _Splice(far), sock)
            try:
                channel.write(greeting)
                patience.reschedule(None)
                await channel.wait_closed()
            finally:
                near.abort()

    async def _read_greeting(self, sock: socket.socket) -> tuple[bytes, str, bytes]:
        """A caller's ClientHello, the name in it, and the alert that would refuse it."""
        heard, said, greeting = ssl.MemoryBIO(), ssl.MemoryBIO(), b""
        tls = self._tls.wrap_bio(heard, said, server_side=True)
        while data := await asyncio.get_running_loop().sock_recv(sock, MAX_GREETING_BYTES - len(greeting)):
            greeting, self._name = greeting + data, ""
            heard.write(data)
            try:
                tls.do_handshake()
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLError:
                return greeting, self._name, said.read()
        return greeting, "", b""

    def _note_name(self, _: object, name: str | None, __: object) -> int:
        self._name = name or ""
        return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME

    def _tell(self, line: str) -> None:
        """Each line once a minute, so that strangers cannot fill the disk."""
        if time.monotonic() > self._minute + 60:
            self._told, self._minute = set(), time.monotonic()
        if line not in self._told and len(self._told) < LINES_A_MINUTE:
            self._told.add(line)
            logger.warning(line)


class _Login(asyncssh.SSHServer):
    """One server's line. It may ask for its callers; asyncssh refuses all else, such as a shell or a dial."""

    def __init__(
        self, admits: Callable[[str, str], bool], servers: dict[str, asyncssh.SSHServerConnection]
    ) -> None:
        self._admits, self._servers, self._hotkey = admits, servers, ""
        self.tried = False

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._line = conn

    def password_auth_supported(self) -> bool:
        return True

    def validate_password(self, username: str, password: str) -> bool:
        self.tried = True
        if admitted := self._admits(username, password):
            self._hotkey = username
        return admitted

    def auth_completed(self) -> None:
        if old := self._servers.get(self._hotkey):
            old.abort()  # a NAT may have dropped it unseen
        self._servers[self._hotkey] = self._line
        logger.info(f"The server {self._hotkey} has joined from {self._line.get_extra_info('peername')[0]}")

    def server_requested(self, listen_host: str, listen_port: int) -> asyncssh.SSHListener | bool:
        return (listen_host, listen_port) == FORWARDED and asyncssh.SSHListener()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._servers.get(self._hotkey) is self._line:
            del self._servers[self._hotkey]
            logger.info(f"The server {self._hotkey} has left")


class _Splice(asyncssh.SSHForwarder):
    def eof_received(self) -> bool:
        self.close()  # gRPC has no use for half a connection, which would hold its place for ever
        return False


async def _peek(sock: socket.socket) -> bytes:
    """The first bytes, left for whoever is to read them."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock)
    return sock.recv(len(HTTP2), socket.MSG_PEEK)
