"""logitnet query."""

import asyncio
import contextlib
import json
import sys
import unicodedata
from typing import TYPE_CHECKING, Any, ClassVar

from loguru import logger
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from neurons.config import validator
from neurons.config.caller import CallerWallet, ServerAddress
from neurons.config.common import JsonFlag, Logging
from neurons.config.network import NetworkSettings, RegistrySettings
from neurons.node.membership import visit
from protocol.endpoint import Endpoint
from protocol.errors import FailureKind, InputError, QueryError
from utils.log import printable
from utils.settings import Command

if TYPE_CHECKING:
    from protocol.client import ServerPool

QUERY_FORMAT = 1
ENDINGS = {"end": "the model ended the text", "length": "stopped at --max_tokens"}


class QueryCommand(Command):
    """Continue a text with the best-ranked server, or a mix of the top few."""

    positionals: ClassVar = {"PROMPT": "prompt"}

    prompt: str
    """The text to continue. The servers that are asked can read it."""
    peers: PositiveInt = 1
    """Mix this many servers, weighted by incentive."""
    max_tokens: PositiveInt = 64
    """Stop after this many tokens: the server's own, or GPT-2's in a mix."""
    temperature: NonNegativeFloat = 0
    """0 takes the likeliest token each time; 1 samples from the prediction as it is."""
    seed: NonNegativeInt | None = None
    """Makes sampling repeatable."""
    address: list[ServerAddress] = Field(default_factory=list)
    """Ask these servers, each [HOTKEY@]HOST:PORT, in this order and as equals, in place of the registry's."""
    as_json: JsonFlag = False
    """Print JSON at the end, with the text exactly as it came."""
    dendrite: validator.DendriteSettings
    wallet: CallerWallet
    registry: RegistrySettings
    network: NetworkSettings
    logging: Logging

    def run(self) -> None:
        from protocol.client import ServerPool
        from protocol.rpc.dendrite import Dendrite

        with visit(self.registry, self.network) as membership:
            known = [s for s in membership.metagraph().servers if membership.may_dial(s.endpoint.address)]
        if self.address:
            servers = dict.fromkeys(map(Endpoint.parse, self.address), 1.0)
        elif not (servers := {server.endpoint: server.incentive for server in known}):
            raise InputError(
                "no server is registered. Start one with core_server gpt2, "
                "or name a network with --registry.url and --network.charter."
            )
        elif len(servers) > 1 and not any(servers.values()):
            logger.warning("No validator has ranked the servers yet, so the first to register are asked")
        dendrite = Dendrite(self.wallet.signer(), network=membership.id, timeout=self.dendrite.timeout)
        try:
            asyncio.run(self._write(ServerPool(dendrite, servers, self.peers)))
        except QueryError as error:
            if error.kind is not FailureKind.DENIED:
                raise
            advice = "Name a key that it answers with --wallet.hotkey."
            raise QueryError(error.kind, f"{error.detail}. {advice}") from None

    async def _write(self, pool: "ServerPool") -> None:
        from protocol.client import Continuation

        pieces, text = Continuation(pool, self.prompt, self.max_tokens, self.temperature, self.seed), ""
        # In a terminal the prompt comes first, to be read on from; a pipe gets only what is new.
        lead = self.prompt if sys.stdout.isatty() else ""
        try:
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    if not self.as_json:
                        print(_harmless(piece if text else lead + piece), end="", flush=True)
                    text += piece
        finally:
            if text and not self.as_json:
                print(flush=True)
        if pieces.truncated:
            logger.warning("The text outgrew the model's window, so the model did not see all of its start")
        report = self._report(pool, text, pieces.finish_reason)
        if self.as_json:
            print(json.dumps(report, indent=2))
        else:
            names = (
                f"{peer['model']} at {peer['address']} ({peer['share']:.0%})" for peer in report["peers"]
            )
            logger.info(f"Answered by {', '.join(names)}; {ENDINGS[report['finish_reason']]}")

    def _report(self, pool: "ServerPool", text: str, finish_reason: str | None) -> dict[str, Any]:
        return {
            "format": QUERY_FORMAT,
            "prompt": self.prompt,
            "text": text,
            "finish_reason": finish_reason,
            "peers": [
                {"address": server.address, "hotkey": line.hotkey, "model": line.model, "share": share}
                for server, share in pool.members.items()
                for line in [pool.connections[server]]
            ],
            "failures": [
                {"address": server.address, "status": error.kind, "detail": error.detail}
                for server, error in pool.failures.items()
            ],
        }


def _harmless(text: str) -> str:
    """Lines, tabs and spaces stay; whatever else a terminal would obey is spelled out."""
    return "".join(c if c in "\n\t" or unicodedata.category(c) == "Zs" else printable(c) for c in text)
