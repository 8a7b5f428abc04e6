"""The sections of the two web servers: the dashboard and the gateway."""

from typing import Annotated

from pydantic import Field

from neurons.config.common import IpAddress, Port
from utils.settings import Items, Section

DASHBOARD_PORT, GATEWAY_PORT = 8290, 8390  # the first that are tried


def _is_host(word: str) -> bool:
    return "." in word and "/" not in word and not word.endswith(".gguf") and ".py:" not in word


class DashboardSettings(Section):
    port: Port | None = None
    """Serve the dashboard on this port; 0 takes any free one. `logitnet dashboard` tries 8290 and up."""
    ip: IpAddress = "127.0.0.1"
    """The address that the dashboard is served on. It has no password."""
    host_names: Annotated[list[str], Items(_is_host)] = Field(default_factory=list)
    """Names by which browsers may reach the dashboard, beside localhost and IP addresses."""


class GatewaySettings(Section):
    port: Port | None = None
    """The port to listen on; 0 takes any free one. Left out, the first that is free from 8390."""
    ip: IpAddress = "127.0.0.1"
    """The address to listen on. Beyond loopback, it needs --gateway.api_key."""
    api_key: Annotated[str, Field(min_length=1)] | None = None
    """Answer only requests that bear this key. LOGITNET_GATEWAY_API_KEY keeps it out of the process list."""
    host_names: list[str] = Field(default_factory=list)
    """Names by which clients may reach the gateway, beside localhost and IP addresses."""
