"""logitnet relay."""

import sys

from loguru import logger

from neurons.config.common import Logging
from neurons.config.server import RelaySettings
from protocol.endpoint import is_loopback, join_address
from protocol.errors import InputError
from utils.lifecycle import run_until_stopped
from utils.log import many
from utils.ports import bind_free, listening_socket
from utils.settings import Command


class RelayCommand(Command):
    """Pass callers on to servers that have no open port.

    A server joins with --axon.relay HOST:PORT, and its callers dial HOTKEY@HOST:PORT. The relay sees no text.
    """

    relay: RelaySettings
    logging: Logging

    def run(self) -> None:
        from neurons.relay import Relay

        ip, listed = self.relay.ip, set(self.relay.allow)
        if not listed:
            raise InputError("name the servers to relay with --relay.allow HOTKEY. Each logs its hotkey.")
        relay = Relay(listed)
        # Or `ssl` would print a traceback for each caller who gives a name that is not ASCII.
        sys.unraisablehook = lambda failure: logger.debug(f"Ignored {failure.exc_value!r}")
        with bind_free(listening_socket, ip, self.relay.port, 0, "relay") as listener:
            if is_loopback(ip):
                logger.info("Only this machine can reach the relay. For others, add --relay.ip 0.0.0.0")
            address = join_address(ip, listener.getsockname()[1])
            logger.info(f"Relay ready: address {address}, {many(len(listed), 'listed server')}")
            run_until_stopped(relay.serve(listener))
