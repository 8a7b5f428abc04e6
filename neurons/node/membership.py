"""A neuron's membership of a network: announcing itself, keeping that alive, and reading the metagraph."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from neurons.config import network as config
from neurons.node.registries import open_registry, peer_ip
from protocol.endpoint import is_loopback, split_address
from protocol.errors import InputError
from protocol.formats import Damaged, Format
from protocol.identity import Hotkey
from protocol.network import records, work
from protocol.network.charter import LOCAL_NETWORK, Charter
from protocol.network.consensus import ACTIVITY_CUTOFF, BLOCK_SECONDS
from protocol.network.fields import RecordError
from protocol.network.metagraph import Metagraph, build_metagraph
from protocol.network.records import may_dial
from protocol.registry.base import Registry, RegistryError
from protocol.storage import home, write_atomic

POLL_SECONDS = 2

REGISTRATION = Format()
NONCES_A_TRY = 1 << 16


class Membership:
    """A neuron's access to its network. Methods block, are thread-safe, and may raise RegistryError."""

    def __init__(
        self,
        registry: Registry,
        lifetime: float,
        charter_path: Path | None = None,
        *,
        spans_machines: bool = False,
    ) -> None:
        self.id = registry.network
        self.chartered = self.id != LOCAL_NETWORK
        self.refresh_seconds = lifetime / 3
        self._registry, self._lifetime, self._charter_path = registry, lifetime, charter_path
        self._spans_machines = spans_machines
        self._lock = threading.RLock()
        self._leaving = threading.Event()
        self._announced: dict[str, dict[str, Any]] = {}
        self._last_time = 0.0
        self._charter_stamp: int | None = None
        self._charter = registry.snapshot().charter

    def announce_server(self, hotkey: Hotkey, model: str, address: str, certificate: bytes) -> None:
        news = self._announce(hotkey, kind="server", model=model, address=address, certificate=certificate)
        if news and not self.may_dial(address):
            logger.warning(
                f"No validator of this network may dial {address}. Give a public address: a relay's to "
                "--axon.relay, or with --axon.ip 0.0.0.0 a router's to --axon.external_ip."
            )
        elif news and self._spans_machines and is_loopback(split_address(address)[0]):
            advice = "Add --axon.ip 0.0.0.0, or --axon.relay with an address that they reach"
            logger.warning(f"Validators on other machines cannot reach {address}. {advice}")

    def announce_validator(self, hotkey: Hotkey) -> None:
        if self._announce(hotkey, kind="validator") and not self.metagraph().stake(hotkey.address):
            logger.warning(
                "This validator has no stake, so its weights do not count and servers may refuse it. "
                f"The founder grants stake with: logitnet network stake {hotkey.address} AMOUNT"
            )

    def withdraw(self, hotkey: Hotkey) -> None:
        """Leave the metagraph now. A validator's weights stay until they are stale."""
        self._leaving.set()
        with self._lock:
            self._leaving.clear()
            if fields := self._announced.pop(hotkey.address, None):
                self._publish(hotkey, 0, fields)

    def publish_weights(self, hotkey: Hotkey, weights: Mapping[str, float], summary: bytes) -> None:
        cutoff = self._charter.activity_cutoff if self._charter else ACTIVITY_CUTOFF
        given = {server: float(weight) for server, weight in weights.items()}
        with self._lock:
            lifetime = (cutoff + 1) * BLOCK_SECONDS
            self._publish(hotkey, lifetime, {"kind": "weights", "weights": given, "summary": summary})

    def metagraph(self) -> Metagraph:
        self.follow_charter_file()
        snapshot = self._registry.snapshot()
        self._charter = snapshot.charter
        if self.chartered and not snapshot.charter:
            raise RegistryError("the registry has lost the charter. Restart this neuron.")
        return build_metagraph(snapshot, time.time())

    def may_dial(self, address: str) -> bool:
        allow_private = self._charter.allow_private if self._charter else not self.chartered
        return may_dial(address, allow_private=allow_private)

    def _announce(self, hotkey: Hotkey, **fields: Any) -> bool:
        """True if this is news, not a renewal."""
        with self._lock:
            is_news = self._announced.get(hotkey.address) != fields
            self._publish(hotkey, self._lifetime, fields)
            self._announced[hotkey.address] = fields
        return is_news

    def _publish(self, hotkey: Hotkey, lifetime: float, fields: Mapping[str, Any]) -> None:
        nonce, registered = self._register(hotkey.address)
        now = self._last_time = max(time.time(), self._last_time + 1e-3)
        times = {"registered": min(registered, now), "time": now, "expires": now + lifetime}
        try:
            data = records.sign(hotkey, network=self.id, nonce=nonce, **times, **fields)
        except RecordError as error:
            raise InputError(f"cannot publish this neuron's record: {error}.") from None
        try:
            stored = self._registry.put(data)
        except RecordError as error:
            self._last_time = 0.0
            raise RegistryError(f"this neuron's record was refused: {error}. Check the clock.") from None
        if not stored:
            raise RegistryError(
                f"a later record by {hotkey.address} exists. Check the clock, and that no other neuron has "
                "this hotkey."
            )

    def _register(self, hotkey: str) -> tuple[int, float]:
        """The hotkey's proof of work and the time of it, made once and then read from a file."""
        path = home() / "registry" / self.id / f"{hotkey}.json"
        proves = self._registry.needs_work
        with contextlib.suppress(OSError, Damaged):
            nonce, then = REGISTRATION.read(path, lambda saved: (int(saved["nonce"]), float(saved["time"])))
            if not proves or (0 <= nonce < 1 << 64 and work.is_done(self.id, hotkey, nonce)):
                return nonce, then
        nonce, now = self._prove(hotkey) if proves else 0, time.time()
        try:
            write_atomic(path, REGISTRATION.encode({"nonce": nonce, "time": now}))
        except OSError as error:
            raise RegistryError(f"cannot write {path}: {error.strerror}.") from error
        return nonce, now

    def _prove(self, hotkey: str) -> int:
        logger.info(f"Registering {hotkey}: a proof of work of about {1 << work.bits_of(self.id):,} hashes")
        start = 0
        while (nonce := work.search(self.id, hotkey, range(start, start + NONCES_A_TRY))) is None:
            if self._leaving.is_set():
                raise RegistryError("stopped before the proof of work was done.")
            start += NONCES_A_TRY
        return nonce

    def follow_charter_file(self) -> None:
        """Publish the charter's file whenever it changes, so that a newer version needs no restart."""
        if not self._charter_path:
            return
        try:
            stamp = self._charter_path.stat().st_mtime_ns
        except OSError:
            return
        if stamp != self._charter_stamp:
            try:
                self._registry.put(Charter.load(self._charter_path).encode())
            except (InputError, RecordError) as error:
                logger.warning(f"Ignoring the change to {self._charter_path}: {error}")
            self._charter_stamp = stamp


@contextlib.contextmanager
def join(
    registry: config.RegistrySettings,
    network: config.NetworkSettings,
    *,
    host: str | None = None,
    relayed: bool = False,
) -> Iterator[Membership]:
    """`host` is the address that the neuron's axon listens on, if it has one."""
    charter = Charter.load(network.charter) if network.charter else None
    with open_registry(registry, charter, host=host, relayed=relayed) as opened:
        spans = registry.uses_dht and not is_loopback(peer_ip(registry, host))
        yield Membership(opened, registry.lifetime, network.charter, spans_machines=spans)


@contextlib.contextmanager
def visit(registry: config.RegistrySettings, network: config.NetworkSettings) -> Iterator[Membership]:
    """Like `join`, for a command that reads the network and leaves: it listens on no port."""
    charter = Charter.load(network.charter) if network.charter else None
    with open_registry(registry, charter, visitor=True) as opened:
        yield Membership(opened, registry.lifetime)


class Heartbeat:
    """The renewal of a neuron's record. Registry trouble is ridden out with the last metagraph."""

    metagraph: Metagraph

    def __init__(self, membership: Membership, hotkey: Hotkey) -> None:
        self.membership = membership
        self.hotkey = hotkey

    async def refresh(self) -> Metagraph:
        try:
            self.metagraph = await asyncio.to_thread(self.membership.metagraph)
        except RegistryError as error:
            if not hasattr(self, "metagraph"):
                raise
            logger.warning(f"Cannot read the registry: {error}")
        return self.metagraph

    @contextlib.asynccontextmanager
    async def announced(self, announce: Callable[[], None]) -> AsyncIterator[None]:
        renewing = None
        try:
            await attempt("announce this neuron", announce)
            await self.refresh()
            renewing = asyncio.create_task(self._renew(announce))
            yield
        finally:
            if renewing:
                renewing.cancel()
            await attempt("withdraw this neuron", lambda: self.membership.withdraw(self.hotkey))

    async def _renew(self, announce: Callable[[], None]) -> None:
        period = self.membership.refresh_seconds
        due = time.monotonic() + period
        while True:
            await asyncio.sleep(min(period, POLL_SECONDS))
            with logger.catch(message="Cannot renew this neuron's record, and will try again"):
                if time.monotonic() >= due and await attempt("announce this neuron", announce):
                    due = time.monotonic() + period
            with logger.catch(message="Cannot read the metagraph, and will try again"):
                await self.refresh()


async def attempt(what: str, action: Callable[[], None]) -> bool:
    """Run a blocking registry call off the event loop; false, with a warning, if it failed."""
    try:
        await asyncio.to_thread(action)
    except RegistryError as error:
        logger.warning(f"Cannot {what}: {error}")
        return False
    return True
