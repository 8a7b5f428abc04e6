"""Which address a server listens on, which it announces, and whether that one reaches it."""

import errno
import socket
from ipaddress import ip_address

import psutil
from loguru import logger

from neurons.config import server as config
from protocol.axon import Axon
from protocol.dendrite import Dendrite
from protocol.endpoint import Endpoint, is_loopback
from protocol.errors import InputError, QueryError

PORTS_TO_TRY = 1_000
SELF_CHECK_SECONDS = 5


def check_bindable(settings: config.Axon) -> None:
    """Name a bad address or a taken port before the model loads, not after."""
    with socket.socket(socket.AF_INET6 if ":" in settings.ip else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((settings.ip, settings.port or 0))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise _in_use(settings) from None
            raise InputError(
                f"cannot listen on {settings.ip}: {error.strerror}. Give --axon.ip one of this machine's "
                "addresses or 0.0.0.0, and a router's address to --axon.external_ip."
            ) from None


async def listen(axon: Axon, settings: config.Axon) -> int:
    free = range(config.FIRST_PORT, config.FIRST_PORT + PORTS_TO_TRY)
    for port in free if settings.port is None else [settings.port]:
        try:
            return await axon.start(settings.ip, port)
        except OSError:
            continue
    raise _in_use(settings)


def _in_use(settings: config.Axon) -> InputError:
    if settings.port is None:
        return InputError(f"no port from {config.FIRST_PORT} up is free. Choose one with --axon.port.")
    return InputError(
        f"port {settings.port} is in use. Choose another with --axon.port, or leave the flag out."
    )


def announced_ip(settings: config.Axon) -> str:
    """With a wildcard address, this machine's own: a public one if it has one."""
    listening = ip_address(settings.ip)
    if settings.external_ip or not listening.is_unspecified:
        return settings.external_ip or settings.ip
    families = (socket.AF_INET,) if listening.version == 4 else (socket.AF_INET, socket.AF_INET6)
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    own = [
        ip_address(entry.address.partition("%")[0])
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family in families
    ]
    usable = [ip for ip in own if not ip.is_link_local] or [ip_address("127.0.0.1")]
    return str(max(usable, key=lambda ip: (ip.is_global, not ip.is_loopback)))


def is_private(settings: config.Axon) -> bool:
    """Whether only this machine can reach the server."""
    return is_loopback(settings.ip) and is_loopback(settings.external_ip or settings.ip)


async def check_reachable(endpoint: Endpoint) -> None:
    try:
        async with Dendrite(timeout=SELF_CHECK_SECONDS).connect(endpoint):
            pass
    except QueryError as error:
        logger.warning(
            f"The announced address {endpoint.address} does not reach this server from here ({error}). "
            "Check --axon.external_ip, --axon.external_port and the firewall. Some routers cannot loop "
            f"back; to be sure, run on another machine: logitnet check --address {endpoint.address}"
        )
