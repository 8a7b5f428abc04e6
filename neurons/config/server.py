"""The sections of a server, and of its relay."""

from typing import Annotated, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from neurons.config.caller import Address, HotkeyAddress
from neurons.config.common import Answering, IpAddress, Port
from protocol.endpoint import is_loopback
from protocol.synapse import OFFERS, Offer
from utils.settings import Section

FIRST_PORT = 8091
VENDOR_QUOTA_BYTES, MAX_QUOTA_BYTES = 2_000_000, 10**18


class Blacklist(Section):
    stake: NonNegativeFloat = 0
    """The least stake that a caller needs."""
    time: NonNegativeFloat = 0
    """The least seconds between a caller's queries of one kind."""


class ServerNeuron(Answering):
    model_name: Annotated[str, Field(min_length=1)] = "gpt2"
    """A hub name or NAME@REVISION, a folder, an adapter, FILE.gguf, or FILE.py:Class."""
    display_name: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """What the server declares as its model. Left out, the name as typed, or a folder's last part."""
    open: bool = False
    """Answer callers with no stake, even when listening beyond loopback."""
    allow: list[HotkeyAddress] = Field(default_factory=list)
    """Answer only these hotkeys, which then need no stake."""
    offer: list[Offer] = Field(default_factory=list)
    """What callers may ask: some of score, topk and generate. Left out, all three; but with --neuron.allow
    and no charter, score alone."""
    quota_bytes: Annotated[ByteSize, Field(ge=0, le=MAX_QUOTA_BYTES)] | None = None
    """What one listed caller may have scored in all, such as 5MB. Left out, 2MB, or no limit under a
    charter."""
    cache_bytes: Annotated[ByteSize, Field(ge=1 << 20)] | None = None
    """The most KV cache for streams and generations, such as 8GB. Left out, 70% of what a GPU has free once
    the model is loaded; on a CPU, 2 GiB or 8,192 tokens' worth, whichever is more."""
    blacklist: Blacklist = Blacklist()
    local_train: bool = False
    """While idle, train a copy on --dataset.path, and serve it once its held-out loss is lower."""

    @model_validator(mode="after")
    def _open_or_listed(self) -> Self:
        if self.open and self.allow:
            raise ValueError("--neuron.open answers anyone, and --neuron.allow only those listed. Give one")
        if self.quota_bytes is not None and not self.allow:
            raise ValueError("--neuron.quota_bytes is for listed callers. Name them with --neuron.allow")
        return self

    def offers(self, *, chartered: bool) -> frozenset[Offer]:
        """A list with no charter is a vendor's, who gives a score and no more."""
        return frozenset(self.offer or (["score"] if self.allow and not chartered else OFFERS))

    def quota(self, *, chartered: bool) -> int | None:
        usual = VENDOR_QUOTA_BYTES if self.allow and not chartered else None
        return usual if self.quota_bytes is None else self.quota_bytes


class AxonSettings(Section):
    ip: IpAddress = "127.0.0.1"
    """The address to listen on. Beyond loopback, traffic uses TLS."""
    relay: Address | None = None
    """Open no port, and take callers through the `logitnet relay` at this HOST:PORT."""
    tls: bool = False
    """Use TLS on loopback too, as behind a tunnel."""
    port: Port | None = None
    """The port to listen on. Left out, the first that is free from 8091."""
    external_ip: IpAddress | None = None
    """The address to announce, where it is not the one listened on."""
    external_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port to announce, where it is not the one listened on."""
    max_queue: PositiveInt = 64
    """Requests that may wait or run at once. One caller may hold half."""
    max_streams: PositiveInt = 16
    """Streams that may be open at once. One caller may hold half."""
    max_generations: NonNegativeInt = 64
    """Open calls to generate text. One caller may hold half. 0 switches generation off."""
    stream_idle_seconds: PositiveFloat = 20
    """Close a stream whose caller has been silent for this long."""

    @model_validator(mode="after")
    def _relayed_or_listening(self) -> Self:
        if self.relay and not is_loopback(self.ip):
            raise ValueError("--axon.relay opens no port, and --axon.ip opens one. Give one")
        return self

    @property
    def private(self) -> bool:
        """Whether only this machine can reach the server. A relay's callers arrive on loopback too."""
        return not self.relay and is_loopback(self.ip) and is_loopback(self.external_ip or self.ip)


class RelaySettings(Section):
    ip: IpAddress = "127.0.0.1"
    """The address to listen on; 0.0.0.0 for other machines."""
    port: Port = 8490
    """The one port, for both servers and their callers."""
    allow: list[HotkeyAddress] = Field(default_factory=list)
    """The hotkeys of the servers that it relays."""
