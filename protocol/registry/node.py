"""A hivemind DHT peer that keeps its store level with the peers nearest to each key."""

import asyncio
import contextlib
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.p2p import P2P, PeerID
from hivemind.proto.dht_pb2 import PingRequest
from hivemind.utils.multiaddr import Multiaddr

from protocol.registry.base import keep_until, parse, slot
from protocol.registry.store import Key, RecordStore, SignedOnly, key_of, keys_of

REPLICAS = 5
TIMEOUT_SECONDS = 8
VISIT_SECONDS = 4 * TIMEOUT_SECONDS
REPAIRS_A_VISIT = 64
BYTES_A_STORE = 1 << 20

Item = tuple[Key, str, bytes, float]  # key, subkey, value, expiration


def id_of(peer: Any) -> Key:
    """A peer's place in the DHT follows from its key. In stock hivemind it may claim any, even another's."""
    return DHTID.generate(source=peer.to_bytes())  # type: ignore[no-any-return]


class _AwaitedCalls(dict[Any, "asyncio.Future[bytes]"]):
    """hivemind's reader dies of a reply to a call that has just been cancelled, so it must not find one."""

    def __contains__(self, call: object) -> bool:
        return super().__contains__(call) and not self[call].done()


class DhtNode:
    def __init__(self, dht: Any, store: RecordStore) -> None:
        self.store, self.p2p = store, dht.p2p
        self._dht, self._protocol = dht, dht.protocol
        self._nearest: dict[Key, dict[Any, Any]] = {}  # node id to peer id, from the last search
        self._visiting: set[Any] = set()
        self._update_routes, dht.protocol.update_routing_table = dht.protocol.update_routing_table, self._note

    @classmethod
    async def start(cls, store: RecordStore, **listening: Any) -> Self:
        """`listening` goes to hivemind's P2P; with `no_listen` the peer only dials, and serves nobody."""
        client = listening.get("no_listen", False)
        p2p = await P2P.create(
            auto_nat=False,
            nat_port_map=False,
            use_relay=False,
            check_if_identity_free=False,
            dht_mode="client" if client else "server",
            startup_timeout=60,
            **listening,
        )
        p2p._client.control._pending_calls = _AwaitedCalls()
        dht = await DHTNode.create(
            p2p,
            node_id=id_of(p2p.peer_id),
            num_replicas=REPLICAS,
            wait_timeout=TIMEOUT_SECONDS,
            blacklist_time=30,
            backoff_rate=1,
            client_mode=client,
            record_validator=SignedOnly(store),
        )
        dht.protocol.storage, dht.protocol.cache = store, RecordStore(None, capacity=0)
        return cls(dht, store)

    @property
    def daemon_link(self) -> "asyncio.Task[None]":
        """Ends if hivemind's daemon dies or stops being heard; the peer is of no use after that."""
        task: asyncio.Task[None] = self.p2p._client.control._read_task
        return task

    def knows(self, url: str) -> bool:
        peer = PeerID.from_base58(url.rpartition("/")[2])
        return bool(peer == self.p2p.peer_id or peer in self._protocol.routing_table)

    async def neighbours(self) -> list[str]:
        """The addresses of the connected peers that serve."""
        peers = [peer for peer in await self.p2p.list_peers() if peer.peer_id in self._protocol.routing_table]
        return [f"{address}/p2p/{peer.peer_id}" for peer in peers for address in peer.addrs]

    async def meet(self, url: str) -> float | None:
        """Dial a peer. Gives the seconds by which its clock is ahead, or None if it does not answer."""
        address, _, name = url.rpartition("/p2p/")
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                peer = PeerID.from_base58(name)
                await self.p2p._client.connect(peer, [Multiaddr(address)])
                asked = time.time()
                reply = await self._protocol.get_stub(peer).rpc_ping(
                    PingRequest(peer=self._protocol.node_info)
                )
        except Exception:  # noqa: BLE001 (hivemind's errors share no base, and each means "no answer")
            return None
        await self._note(id_of(peer), peer)
        return float(reply.dht_time - min(max(reply.dht_time, asked), time.time()))

    async def search(self) -> None:
        """Find the peers nearest to this one, and to each key."""
        keys = keys_of(self.store.charter) if self.store.charter else []
        # One bit off each key: the same peers are nearest, and none sends its records along.
        queries = {DHTID(key ^ 1): key for key in [self._dht.node_id, *keys]}
        # A malformed reply can stall or break hivemind's search; the last one's result then stands.
        with contextlib.suppress(Exception):
            async with asyncio.timeout(VISIT_SECONDS):
                found = await self._dht.find_nearest_nodes(queries, 2 * REPLICAS, exclude_self=True)
            self._nearest = {
                queries[query]: {node: peer for node, peer in peers.items() if node == id_of(peer)}
                for query, peers in found.items()
            }

    async def push(self, data: bytes) -> int:
        """Store an entry with its replicas, and count those that answered."""
        entry = parse(data)
        self.store.add(data)
        item = key_of(entry), slot(entry), data, keep_until(entry)
        return sum(await asyncio.gather(*(self._store(peer, [item]) for peer in self._replicas(item[0]))))

    async def sync(self, replicas: int = REPLICAS) -> None:
        """Read every key from some of its replicas and from one peer at random; give each what it lacks.

        Every neuron holds every record, so whoever takes all the places nearest a key still hides nothing.
        """
        self.store.forget_expired()
        anyone = self._some(self._protocol.routing_table.peer_id_to_uid, 1)
        done: set[Key] = set()
        # A second pass reads the weights of validators that a newer charter names.
        while self.store.charter and (keys := set(keys_of(self.store.charter)) - done):
            visits = defaultdict(list)
            for key in keys:
                for peer in {*anyone, *self._some(self._replicas(key), replicas)}:
                    visits[peer].append(key)
            await asyncio.gather(*(self._visit(peer, wanted) for peer, wanted in visits.items()))
            done |= keys

    def _some(self, peers: Iterable[Any], count: int) -> list[Any]:
        free = [peer for peer in peers if peer not in self._visiting]
        return random.sample(free, min(count, len(free)))

    async def _note(self, node: Key | None, peer: Any, responded: bool = True) -> None:
        if not responded or node == id_of(peer):
            await self._update_routes(node, peer, responded)

    def _replicas(self, key: Key) -> list[Any]:
        known = self._protocol.routing_table.get_nearest_neighbors(key, REPLICAS, exclude=self._dht.node_id)
        peers = self._nearest.get(key, {}) | dict(known)
        return [peers[node] for node in sorted(peers, key=lambda node: node ^ key)[:REPLICAS]]

    async def _visit(self, peer: Any, keys: Sequence[Key]) -> None:
        lacking: list[Item] = []
        self._visiting.add(peer)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(VISIT_SECONDS):
                while keys and (reply := await self._protocol.call_find(peer, keys)):
                    again = []
                    for key, (found, _) in reply.items():
                        theirs = dict(found.value.items()) if found else {}
                        if found and not theirs:
                            again.append(key)
                        else:
                            lacking += self._compare(key, theirs)
                    keys = again if len(again) < len(keys) else []
                if keys:
                    self._forget(peer)
                else:
                    await self._store(peer, random.sample(lacking, min(len(lacking), REPAIRS_A_VISIT)))
        self._visiting.discard(peer)

    def _compare(self, key: Key, theirs: dict[str, Any]) -> list[Item]:
        """Take what is newer in `theirs`; give back what is newer here."""
        for name, (data, expiration) in theirs.items():
            self.store.store_subkey(key, name, data, expiration)
        return [
            (key, name, *held)
            for name, held in self.store.under(key).items()
            if name not in theirs or theirs[name].expiration_time < held.keep_until
        ]

    async def _store(self, peer: Any, items: Iterable[Item]) -> bool:
        batches: list[list[Item]] = []
        size = BYTES_A_STORE
        for item in items:
            if size >= BYTES_A_STORE:
                batches.append([])
                size = 0
            batches[-1].append(item)
            size += len(item[2])
        for batch in batches:
            keys, names, values, expirations = zip(*batch, strict=True)
            if await self._protocol.call_store(peer, keys, values, expirations, names) is None:
                self._forget(peer)
                return False
        return True

    def _forget(self, peer: Any) -> None:
        for key, peers in self._nearest.items():
            self._nearest[key] = {node: other for node, other in peers.items() if other != peer}
