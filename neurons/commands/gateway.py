"""logitnet gateway."""

from pydantic import Field

from neurons.config import validator
from neurons.config.caller import CallerWallet, ServerAddress
from neurons.config.common import Logging
from neurons.config.network import NetworkSettings, RegistrySettings
from neurons.config.web import GATEWAY_PORT, GatewaySettings
from neurons.node.membership import visit
from protocol.endpoint import is_loopback
from protocol.errors import InputError
from utils.lifecycle import run_until_stopped
from utils.ports import bind_free, listening_socket
from utils.settings import Command


class Gateway(Command):
    """Serve the network's models through the OpenAI API."""

    gateway: GatewaySettings
    address: list[ServerAddress] = Field(default_factory=list)
    """Use these servers, each [HOTKEY@]HOST:PORT, in place of the registry's. The first is `best`."""
    dendrite: validator.DendriteSettings
    wallet: CallerWallet
    registry: RegistrySettings
    network: NetworkSettings
    logging: Logging

    def run(self) -> None:
        from neurons.gateway.app import serve
        from neurons.gateway.router import Directory, Router
        from protocol.rpc.dendrite import Dendrite

        settings = self.gateway
        if not is_loopback(settings.ip) and not settings.api_key:
            raise InputError(
                f"on {settings.ip}, anyone who can reach this machine could use your hotkey's access. "
                "Give a key with --gateway.api_key, or leave --gateway.ip out."
            )
        signer = self.wallet.signer()
        with (
            bind_free(listening_socket, settings.ip, settings.port, GATEWAY_PORT, "gateway") as listener,
            visit(self.registry, self.network) as membership,
        ):
            dendrite = Dendrite(signer, network=membership.id, timeout=self.dendrite.timeout)
            router = Router(Directory(membership, dendrite, self.address), dendrite)
            run_until_stopped(serve(router, settings, listener))
