"""Sections that say which network to join, and how to find it."""

from typing import Annotated

from pydantic import AfterValidator, Field

from neurons.config.common import IpAddress, Port, UserPath
from protocol.network.records import MAX_LIFETIME
from protocol.registry.contacts import URL
from utils.settings import Section


def _urls(given: list[str]) -> list[str]:
    urls = [url for text in given for url in text.replace(",", " ").split()]
    if not all(map(URL.fullmatch, urls)):
        raise ValueError(
            "--registry.url takes addresses such as /ip4/203.0.113.7/tcp/8190/p2p/Qm…, "
            "which `logitnet registry serve` prints"
        )
    return urls


class RegistrySettings(Section):
    url: Annotated[list[str], AfterValidator(_urls)] = Field(default_factory=list)
    """Addresses of DHT peers to join through. Left out, the registry is a file on this machine."""
    port: Port | None = None
    """The port of this DHT peer, for others to join through. Left out, the first free from 8190."""
    ip: IpAddress | None = None
    """The address that this DHT peer listens on. Left out, loopback while all else is on loopback,
    and none under --axon.relay."""
    external_ip: IpAddress | None = None
    """The address that other DHT peers should dial, where a router forwards the port."""
    lifetime: Annotated[float, Field(ge=1, le=MAX_LIFETIME)] = 60
    """Seconds until this neuron's record expires; it is renewed three times as often."""

    @property
    def uses_dht(self) -> bool:
        return bool(self.url or self.ip or self.external_ip or self.port is not None)


class NetworkSettings(Section):
    charter: UserPath | None = None
    """The network's charter, from `logitnet network create`. A DHT needs one."""
