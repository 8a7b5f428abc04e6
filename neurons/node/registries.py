"""From settings to an open registry; or a look at the files that this machine's neurons keep of one."""

import contextlib
import functools
import socket
from collections.abc import Iterator, Sequence
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

from loguru import logger

from neurons.config import network as config
from protocol.endpoint import is_loopback
from protocol.errors import InputError
from protocol.network.charter import LOCAL_NETWORK, Charter
from protocol.network.metagraph import Snapshot
from protocol.registry.base import Registry, RegistryError
from protocol.registry.contacts import URL
from protocol.registry.dht import DhtRegistry, PeerSettings
from protocol.registry.sqlite import SqliteRegistry, embedded_path, open_embedded
from protocol.storage import home
from utils.ports import bind_free, listening_socket

FIRST_PORT = 8190
MAX_SYNC_SECONDS = 10


@contextlib.contextmanager
def open_registry(
    settings: config.RegistrySettings,
    charter: Charter | None,
    *,
    host: str | None = None,
    visitor: bool = False,
    relayed: bool = False,
) -> Iterator[Registry]:
    """The registry that the settings name, holding `charter` or a newer version of it."""
    if not (settings.url if visitor else settings.uses_dht):
        network = charter.network if charter else LOCAL_NETWORK
        with open_embedded(network) as embedded:
            if charter:
                embedded.put(charter.encode())
            if charter and not visitor:
                logger.info(
                    f"In the network {charter.name}, on this machine only; --registry.url joins others"
                )
            yield embedded
        return
    if not charter:
        raise InputError(
            "a DHT needs --network.charter FILE, which says who may validate. "
            "Get it from the network's founder, or make one with `logitnet network create FILE`."
        )
    with (
        peer_settings(settings, charter, host=host, visitor=visitor, relayed=relayed) as peer,
        DhtRegistry(charter, peer) as dht,
    ):
        if not visitor:
            door = (
                f"; others can join with {url_flag(dht.peer.urls)}" if peer.listen else ", with no open port"
            )
            logger.info(f"In the network {charter.name}{door}")
        yield dht


@contextlib.contextmanager
def peer_settings(
    settings: config.RegistrySettings,
    charter: Charter | None,
    *,
    host: str | None = None,
    visitor: bool = False,
    relayed: bool = False,
) -> Iterator[PeerSettings]:
    """Holds the peer's port for as long as the context lasts. A relayed server's has none, unless asked."""
    root = home().absolute() / "registry"
    folder = root / charter.network if charter else root
    peer = PeerSettings(
        settings.url, str(folder / "peers.json"), min(settings.lifetime / 6, MAX_SYNC_SECONDS), visitor
    )
    if charter:
        peer = replace(peer, network=charter.network, mirror=str(mirror_path(charter.network)))
    if visitor or (relayed and settings.url and not settings.ip and not settings.external_ip):
        yield peer
        return
    ip = peer_ip(settings, host)
    with bind_free(_reserve, ip, settings.port, FIRST_PORT, "registry") as lock:
        port = lock.getsockname()[1]
        yield replace(
            peer,
            listen=_multiaddress(ip, port),
            announce=_multiaddress(settings.external_ip, port) if settings.external_ip else "",
            # The key goes with the port, so that an address once printed is good after a restart.
            identity=str(root / "identities" / f"{ip}-{port}.key"),
        )


def mirror_path(network: str) -> Path:
    return home().absolute() / "registry" / network / "mirror.sqlite"


def peer_ip(settings: config.RegistrySettings, host: str | None) -> str:
    """Loopback, unless the neuron or one of the peers that it joins through is beyond loopback."""
    if settings.ip:
        return settings.ip
    urls = settings.url
    names = [*map(_host_of, urls), settings.external_ip or host]
    remote = [name for name in names if name and not is_loopback(name)]
    if remote:
        return "::" if all(":" in name for name in remote) else "0.0.0.0"
    return "::1" if urls and all(url.startswith("/ip6/") for url in urls) else "127.0.0.1"


def url_flag(urls: Sequence[str]) -> str:
    """The flag that others should pass; loopback addresses are shown only if there are no others."""
    return "--registry.url " + " ".join([url for url in urls if not is_loopback(_host_of(url))] or urls)


def _host_of(url: str) -> str:
    match = URL.fullmatch(url)
    return match["host"] if match else ""


def _multiaddress(ip: str, port: int) -> str:
    return f"/ip{ip_address(ip).version}/{ip}/tcp/{port}"


def _reserve(ip: str, port: int) -> socket.socket:
    """libp2p shares a TCP port silently, and binds it seconds from now. Its UDP twin serves as a lock."""
    with listening_socket(ip, port) as probe, socket.socket(probe.family, socket.SOCK_DGRAM) as lock:
        lock.bind(probe.getsockname())
        return lock.dup()


def stored_snapshot(network: str) -> Snapshot | None:
    """From the embedded registry or the DHT's mirror, whichever was written last; None if neither opens."""
    with contextlib.suppress(OSError, InputError, RegistryError):
        if paths := [path for path in (embedded_path(network), mirror_path(network)) if path.exists()]:
            return _open(max(paths, key=lambda path: path.stat().st_mtime), network).snapshot()
    return None


@functools.cache
def _open(path: Path, network: str) -> SqliteRegistry:
    """Kept open, so that each record's signature is checked once."""
    return SqliteRegistry(path, network, needs_work=path == mirror_path(network))
