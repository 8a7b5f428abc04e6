"""The process that runs a DHT peer for `dht.py`, and copies what it learns into the local mirror.

hivemind starts a daemon and parses what strangers send, so it is kept out of the neuron. Standard input
gives the settings, then one slot to publish a line; standard output gives events. The end of input stops it.
"""

import asyncio
import contextlib
import json
import random
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from hivemind.p2p import P2P

from protocol.registry.base import RegistryError
from protocol.registry.contacts import recall, remember
from protocol.registry.dht import PeerSettings
from protocol.registry.node import DhtNode
from protocol.registry.sqlite import SqliteRegistry
from protocol.registry.store import RecordStore
from protocol.storage import replacing

CLOCK_WARNING_SECONDS = 3
CLOCK_LIMIT_SECONDS = 20  # a third of a record's usual life
SEARCH_SECONDS = 60
DIALS_A_ROUND = 8
FAREWELL_SECONDS = 3


def tell(event: str, value: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps({"event": event, "value": value}), flush=True)


class DhtPeer:
    def __init__(self, settings: PeerSettings, node: DhtNode, mirror: SqliteRegistry | None) -> None:
        self.settings, self.node, self.mirror = settings, node, mirror
        self.pushes: set[asyncio.Task[None]] = set()
        self._contacts = recall(settings.contacts)
        self._dials: list[asyncio.Task[float | None]] = []
        self._alone = False

    async def run(self) -> None:
        await self._enter()
        await self.node.search()
        await self.node.sync()
        await self._save()
        await self._keep_in_touch(dial=False)
        visible = await self.node.p2p.get_visible_maddrs() if self.settings.listen else []
        tell("joined", [str(address) for address in visible])
        async with asyncio.TaskGroup() as group:
            group.create_task(_every(0.1, self._save))
            group.create_task(_every(self.settings.sync_seconds, self._keep_in_touch))
            group.create_task(_every(SEARCH_SECONDS, self.node.search))
            while True:
                await asyncio.sleep(self.settings.sync_seconds)
                group.create_task(self.node.sync(replicas=1))  # not awaited: a slow peer delays no round

    async def listen(self, lines: asyncio.StreamReader) -> None:
        async for line in lines:
            task = asyncio.create_task(self._publish(line.decode().strip()))
            self.pushes.add(task)
            task.add_done_callback(self.pushes.discard)

    async def _publish(self, slot: str) -> None:
        try:
            for data in self.mirror.rows(slot) if self.mirror else []:
                tell("published", await self.node.push(data))
        except Exception as error:  # noqa: BLE001 - nobody awaits this task
            tell("warning", f"Cannot pass a record on to the DHT: {error!r}")

    def _strangers(self) -> list[str]:
        return [
            url for url in dict.fromkeys([*self.settings.urls, *self._contacts]) if not self.node.knows(url)
        ]

    async def _enter(self) -> None:
        """Wait for one peer with a good clock, or for all to fail."""
        self._dials = [asyncio.create_task(self.node.meet(url)) for url in self._strangers()]
        offsets = []
        for dial in asyncio.as_completed(self._dials):
            if (offset := await dial) is not None:
                if abs(offset) <= CLOCK_WARNING_SECONDS:
                    return
                offsets.append(offset)
        if offsets:
            offset = min(offsets, key=abs)
            advice = (
                f"clock is {abs(offset):.0f} s {'behind' if offset > 0 else 'ahead of'} the DHT peers'. "
                "Set it right, for example with `timedatectl set-ntp true`."
            )
            if abs(offset) > CLOCK_LIMIT_SECONDS:
                raise RegistryError(f"this machine's {advice}")
            tell("warning", f"This machine's {advice}")
        elif self.settings.visitor or (self._dials and not self._contacts):
            raise RegistryError(
                f"no DHT peer answered at {' or '.join(self.settings.urls)}. "
                "Check --registry.url, and that the peer is running and its port is open."
            )

    async def _keep_in_touch(self, dial: bool = True) -> None:
        """Dial peers that have dropped out, which is what heals a partition, and remember the rest."""
        strangers = self._strangers()
        if dial:
            await asyncio.gather(
                *map(self.node.meet, random.sample(strangers, min(len(strangers), DIALS_A_ROUND)))
            )
        neighbours = await self.node.neighbours()
        if not set(neighbours) <= set(self._contacts):
            self._contacts = remember(self.settings.contacts, neighbours, self._contacts)
        if self._alone and neighbours:
            self._alone = False
            tell("info", "In touch with the DHT again")
        elif not self._alone and not neighbours and strangers:
            self._alone = True
            tell("warning", "No DHT peer answers. Still trying; records from other machines will expire.")

    async def _save(self) -> None:
        unsaved = self.node.store.unsaved
        if self.mirror and unsaved:
            with contextlib.suppress(RegistryError):  # kept for the next try
                self.mirror.merge(unsaved.values())
                unsaved.clear()


async def _every(seconds: float, action: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        await action()


def _listening(settings: PeerSettings) -> dict[str, Any]:
    if not settings.listen:
        return {"no_listen": True, "host_maddrs": None}
    identity = Path(settings.identity)
    if not identity.exists():
        with replacing(identity) as draft:
            P2P.generate_identity(draft)
    announce = [settings.announce] if settings.announce else None
    return {"host_maddrs": [settings.listen], "announce_maddrs": announce, "identity_path": str(identity)}


async def main() -> None:
    loop, lines = asyncio.get_running_loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    loop.add_signal_handler(signal.SIGTERM, lines.feed_eof)
    settings = PeerSettings(**json.loads(await lines.readline()))
    mirror = (
        SqliteRegistry(Path(settings.mirror), settings.network, needs_work=True) if settings.mirror else None
    )
    store = RecordStore(mirror.snapshot().charter if mirror else None)
    for data in mirror.rows() if mirror else []:
        store.add(data)
    store.unsaved.clear()
    node = await DhtNode.start(store, **_listening(settings))
    try:
        peer = DhtPeer(settings, node, mirror)
        await _until_one_ends(node.daemon_link, peer.run(), peer.listen(lines))
        if peer.pushes:
            await asyncio.wait(peer.pushes, timeout=FAREWELL_SECONDS)
    finally:
        await node.p2p.shutdown()


async def _until_one_ends(link: "asyncio.Task[None]", *jobs: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    done, _ = await asyncio.wait([link, *tasks], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    done.pop().result()
