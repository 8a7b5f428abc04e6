"""logitnet network create, network stake and registry serve: a founder's commands."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Annotated, ClassVar

from filelock import FileLock
from loguru import logger
from pydantic import Field

from neurons.config.common import Logging, UserPath, Wallet
from neurons.config.network import NetworkSettings, RegistrySettings
from neurons.node.membership import Membership
from neurons.node.registries import open_registry, peer_settings, url_flag
from neurons.node.wallet import open_hotkey
from protocol.errors import InputError
from protocol.identity import Hotkey
from protocol.network.charter import MAX_STAKE, Charter, Cutoff, Kappa, Name, WorkBits
from protocol.network.consensus import ACTIVITY_CUTOFF, KAPPA
from protocol.network.fields import HotkeyAddress, RecordError
from protocol.registry.base import RegistryError
from protocol.registry.dht import DhtRegistry, PeerProcess
from protocol.storage import home, write_atomic
from utils.settings import Command

FOUNDER_HOTKEY = "founder"


class Create(Command):
    """Write the charter of a new network, signed by your founder key.

    The key is the hotkey `founder`, made on first use, unless --wallet.hotkey names another.
    """

    positionals: ClassVar = {"FILE": "file"}

    file: UserPath
    """Where to write the charter."""
    name: Name | None = None
    """The network's name. Left out, it is the file's."""
    allow_private: bool = Field(False, alias="allow-private")
    """Let validators dial loopback, private and link-local addresses."""
    work_bits: WorkBits = 20
    """A hotkey computes about 2 to this power hashes, once, to register. It cannot be changed later."""
    kappa: Kappa = KAPPA
    """The share of stake that must support a weight for it to escape clipping."""
    activity_cutoff: Cutoff = ACTIVITY_CUTOFF
    """Blocks of 12 s after which a validator's weights are stale."""
    wallet: Wallet

    def run(self) -> None:
        if self.file.exists():
            raise InputError(f"{self.file} exists. Choose another name, or move it aside.")
        founder = open_hotkey(self.wallet, FOUNDER_HOTKEY)
        constants = self.model_dump(include={"allow_private", "work_bits", "kappa", "activity_cutoff"})
        try:
            charter = Charter.found(founder, name=self.name or self.file.stem[:64], **constants)
        except RecordError as error:
            raise InputError(f"{error}. Give the network a name with --name.") from None
        _write(self.file, charter, replace=False)
        print(
            f"Wrote {self.file}, the charter of {charter.name} ({charter.network}). Give every neuron a copy."
        )
        print(f"Only the founder key can change it, so back that up: {_founder_path(self.wallet)}")
        print(f"Next, stake a validator: logitnet network stake HOTKEY AMOUNT --network.charter {self.file}")


class Stake(Command):
    """Set a validator's stake in a newer version of the charter.

    With --registry.url the new version is published too. Stake is granted by the founder key; it is
    not a currency.
    """

    positionals: ClassVar = {"HOTKEY": "hotkey", "AMOUNT": "amount"}

    hotkey: HotkeyAddress
    """The validator's address, which it logs when it starts and `logitnet wallet show` prints."""
    amount: Annotated[float, Field(ge=0, le=MAX_STAKE)]
    """Its whole stake from now on; 0 removes it."""
    network: NetworkSettings
    registry: RegistrySettings
    wallet: Wallet
    logging: Logging

    def run(self) -> None:
        if not self.network.charter:
            raise InputError("--network.charter is required: the file that `logitnet network create` wrote.")
        path = self.network.charter
        charter = Charter.load(path)
        founder = self._founder(charter)
        # Two edits at once would both make the same next version, and one would be lost.
        with FileLock(home() / "locks" / charter.network), contextlib.ExitStack() as stack:
            charter = Charter.load(path)
            registry = stack.enter_context(open_registry(self.registry, charter, visitor=True))
            try:
                newer = (registry.snapshot().charter or charter).with_stake(founder, self.hotkey, self.amount)
            except RecordError as error:
                raise InputError(f"{error}. Remove a validator first, with an AMOUNT of 0.") from None
            _write(path.resolve(), newer, replace=True)
            # A neuron on this machine that follows the file may have published it first.
            if not registry.put(newer.encode()) and registry.snapshot().charter != newer:
                raise InputError("the charter was changed elsewhere at the same moment. Run this again.")
        share = self.amount / (sum(newer.stakes.values()) or 1)
        print(f"{self.hotkey} has stake {self.amount:g}, which is {share:.1%} of all.")
        print(f"Wrote version {newer.version} of {path}.")
        if self.registry.url:
            print("Published.")
        else:
            print("Other machines get it from a neuron that has this file, or if you add --registry.url.")

    def _founder(self, charter: Charter) -> Hotkey:
        path = _founder_path(self.wallet)
        if not path.exists() or (hotkey := Hotkey.load(path)).address != charter.founder:
            raise InputError(
                f"only the founder, {charter.founder}, can change stakes, and {path} is not that key. "
                "Name it with --wallet.name and --wallet.hotkey."
            )
        return hotkey


def _founder_path(wallet: Wallet) -> Path:
    return wallet.folder / (wallet.hotkey or FOUNDER_HOTKEY)


def _write(path: Path, charter: Charter, *, replace: bool) -> None:
    try:
        write_atomic(path, charter.encode(), replace=replace)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error


class Serve(Command):
    """Run a bootstrap peer of the DHT, and print the --registry.url that others should pass.

    It is trusted with nothing, and the network goes on without it. With a charter it holds that
    network's records alone, and keeps them across restarts.
    """

    registry: RegistrySettings
    network: NetworkSettings
    logging: Logging

    def run(self) -> None:

        def show(urls: list[str]) -> None:
            if not self.registry.ip and "/127.0.0.1/" in url_flag(urls):
                logger.info("Only this machine can join. For others, add --registry.ip 0.0.0.0")
            print(f"Bootstrap peer ready. Join with: {url_flag(urls)}", flush=True)

        charter = Charter.load(self.network.charter) if self.network.charter else None
        with peer_settings(self.registry, charter) as settings:
            if not charter:
                with contextlib.closing(PeerProcess(settings)) as peer:
                    show(peer.urls)
                    threading.Event().wait()
                return
            with DhtRegistry(charter, settings) as registry:
                show(registry.peer.urls)
                membership = Membership(registry, self.registry.lifetime, self.network.charter)
                while True:
                    with contextlib.suppress(RegistryError):
                        membership.follow_charter_file()
                    time.sleep(1)
