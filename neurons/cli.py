"""The three console commands. A module is imported only when it is asked for, and once Ctrl-C is handled."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from protocol.errors import InputError
from utils.signals import stoppable

if TYPE_CHECKING:
    from utils.settings import Command

# What is typed, and its class in neurons.commands.
COMMANDS = {
    "core_server": "core_server:CoreServer",
    "core_validator": "core_validator:CoreValidator",
    "logitnet compare": "compare:Compare",
    "logitnet verify": "compare:Verify",
    "logitnet localnet": "core_validator:Localnet",
    "logitnet table": "table:Table",
    "logitnet dashboard": "table:Dashboard",
    "logitnet peers": "peers:Peers",
    "logitnet check": "check:Check",
    "logitnet explain": "explain:Explain",
    "logitnet query": "query:QueryCommand",
    "logitnet gateway": "gateway:Gateway",
    "logitnet relay": "relay:RelayCommand",
    "logitnet usage": "usage:Usage",
    "logitnet wallet new": "wallet:New",
    "logitnet wallet show": "wallet:Show",
    "logitnet network create": "network:Create",
    "logitnet network stake": "network:Stake",
    "logitnet registry serve": "network:Serve",
    "logitnet data inspect": "data:Inspect",
    "logitnet data prepare": "data:Prepare",
    "logitnet train": "train:Train",
    "logitnet eval": "evaluate:Eval",
}
SERVING = {
    "core_server",
    "core_validator",
    "logitnet localnet",
    "logitnet dashboard",
    "logitnet gateway",
    "logitnet relay",
    "logitnet registry serve",
}


def command_class(name: str) -> "type[Command]":
    found: type[Command] = pkgutil.resolve_name(f"neurons.commands.{COMMANDS[name]}")
    return found


def main(words: Sequence[str]) -> int:
    """Run a whole command line, program name included."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # a stranger's failed handshake is not news
    name = next((name for name in COMMANDS if list(words[: len(name.split())]) == name.split()), "")

    def work() -> int:
        from utils.lifecycle import exit_code

        if name:
            return exit_code(name, lambda: _run(name, words[len(name.split()) :]))
        return exit_code("logitnet", lambda: _choose(words))

    return stoppable(name or "logitnet", work, serves=name in SERVING)


def _run(name: str, argv: Sequence[str]) -> int | None:
    from utils import log
    from utils.settings import leaves

    others = (key for other in COMMANDS for key, _ in leaves(command_class(other)))
    command = command_class(name).parse(argv, name, others)
    logging = getattr(command, "logging", None)
    log.configure(debug=bool(logging and logging.debug), as_json=bool(logging and logging.as_json))
    return command.run()


def _choose(words: Sequence[str]) -> int:
    """Answer a line that names no whole command."""
    from importlib.metadata import version

    from utils.settings import suggestion

    if words[-1] == "--version":
        print(f"logitnet {version('logitnet')}")
        return 0
    typed = " ".join(word for word in words if word not in ("-h", "--help"))
    names = [name for name in COMMANDS if typed == "logitnet" or name.startswith(f"{typed} ")]
    if not names:
        hint = suggestion(" ".join(words[1:3]), [name.removeprefix("logitnet ") for name in COMMANDS])
        raise InputError(f"unknown command {' '.join(words[1:3])!r}.{hint or ' See logitnet --help.'}")
    print(f"usage: {typed} COMMAND [flags]; every command takes --help\n")
    for name in names:
        print(f"  {name:<25}{(command_class(name).__doc__ or '').splitlines()[0]}")
    return 0 if words[-1] in ("-h", "--help") else 2


def core_server() -> int:
    return main(["core_server", *sys.argv[1:]])


def core_validator() -> int:
    return main(["core_validator", *sys.argv[1:]])


def logitnet() -> int:
    return main(["logitnet", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
