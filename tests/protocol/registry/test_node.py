"""Real hivemind peers on loopback, in this process. A stock one plays the attacker."""

import asyncio
import time

import pytest

pytest.importorskip("hivemind")

from hivemind.dht.node import DHTNode
from hivemind.dht.storage import DictionaryDHTValue
from hivemind.p2p import P2P
from hivemind.p2p.p2p_daemon_bindings import control as hivemind_control

from protocol.identity import Hotkey
from protocol.network import work
from protocol.registry import store as stores
from protocol.registry.base import keep_until, parse, slot
from protocol.registry.node import DhtNode, id_of
from protocol.registry.store import RecordStore, key_of, keys_of
from tests.records import Network
from tests.support import wait_for


@pytest.fixture
async def start():
    running = []

    async def start(charter, through=None, stock=False, claims=None):
        urls = [str(url) for url in await through.p2p.get_visible_maddrs()] if through else []
        if stock:
            quiet = {"auto_nat": False, "nat_port_map": False, "use_relay": False}
            p2p = await P2P.create(urls, check_if_identity_free=False, startup_timeout=60, **quiet)
            running.append(await DHTNode.create(p2p, claims or id_of(p2p.peer_id), urls, wait_timeout=60))
            return running[-1]
        running.append(node := await DhtNode.start(RecordStore(charter)))
        for url in urls:
            assert await node.meet(url) == 0
        await node.search()
        return node

    yield start
    for node in running:
        await node.p2p.shutdown()


def held(node):
    return {held.data for key in keys_of(node.store.charter) for held in node.store.under(key).values()}


@pytest.mark.parametrize("chartered", [True, False])
@pytest.mark.slow
async def test_no_store_by_a_hostile_peer_erases_or_hides_a_good_record(start, chartered):
    network, key = Network(work_bits=6), Hotkey.generate()
    victim = await start(network.charter if chartered else None)
    attacker = await start(None, victim, stock=True)
    replayed, good = network.server(key, "old", ago=899), network.server(key, "good")
    place, name, until = key_of(parse(good)), slot(parse(good)), keep_until(parse(good))

    async def store(value, expiration, subkey, **options):
        return await attacker.protocol.call_store(
            victim.p2p.peer_id, [place], [value], expiration, [subkey], **options
        )

    assert await store(good, until, name) == [True]
    lazy = next(nonce for nonce in range(99) if not work.is_done(network.id, key.address, nonce))
    attacks = [*network.attacks(key).values(), replayed, network.server(key, "evil", nonce=lazy), b"", b"{"]
    for data in attacks:
        try:
            own_expiration = keep_until(parse(data))
        except ValueError:
            own_expiration = until + 1
        for expiration in (own_expiration, until + 1e6):
            whole = DictionaryDHTValue()
            whole.store(name, data, until + 1e6)
            for value, subkey in [(data, name), (data, None), (data, "server/x"), (data, 7), (whole, None)]:
                assert await store(value, expiration, subkey) == [False]
    # A record that is valid in itself, offered to the cache, would hide the whole shard in stock hivemind.
    later = network.server(key, "good", ago=-1)
    assert await store(later, keep_until(parse(later)), name, in_cache=True) == [False]
    await asyncio.to_thread(wait_for, lambda: time.time() > keep_until(parse(replayed)))
    victim.store.forget_expired()
    found, _ = (await attacker.protocol.call_find(victim.p2p.peer_id, [place]))[place]
    assert {subkey: item.value for subkey, item in found.value.items()} == {name: good}


async def test_a_replica_that_lies_cannot_hide_what_an_honest_one_holds(start):
    network, keys = Network(), [Hotkey.generate() for _ in range(8)]
    honest = await start(network.charter)
    liar = await start(None, honest, stock=True)
    good = [network.server(key, "good") for key in keys]
    for key, data, attack in zip(keys, good, network.attacks(keys[0]), strict=True):
        honest.store.add(data)
        entry = parse(data)
        subkey = None if attack == "unsigned" else slot(entry)
        liar.protocol.storage.store(key_of(entry), network.attacks(key)[attack], time.time() + 1e6, subkey)
    reader = await start(network.charter, liar)
    await reader.sync()
    assert held(reader) == set(good)


async def test_a_peer_cannot_take_anothers_place_or_stop_a_reader_with_a_malformed_id(start):
    network = Network()
    data, honest = network.server(Hotkey.generate()), await start(network.charter)
    honest.store.add(data)
    reader = await start(network.charter, honest)
    impostor = await start(None, reader, stock=True, claims=id_of(honest.p2p.peer_id))
    await impostor.protocol.call_ping(reader.p2p.peer_id)
    assert await reader.neighbours() == [str(url) for url in await honest.p2p.get_visible_maddrs()]
    impostor.protocol.node_info.node_id = b"\xff" * 21
    await reader.meet(str((await impostor.p2p.get_visible_maddrs())[0]))
    await reader.search()
    await reader.sync()
    assert held(reader) == {data}


@pytest.mark.slow
async def test_a_record_is_read_even_if_every_replica_of_its_key_hides_it(start, monkeypatch):
    network = Network()
    data, author = network.server(Hotkey.generate()), await start(network.charter)
    author.store.add(data)
    hider, reader = await start(None, author), await start(network.charter, author)
    monkeypatch.setattr(hider.store, "get", lambda key: None)
    monkeypatch.setattr(reader, "_replicas", lambda key: [hider.p2p.peer_id])
    for _ in range(30):
        await reader.sync()
    assert held(reader) == {data}


@pytest.mark.slow
async def test_2560_neurons_and_their_weights_are_read_though_no_one_reply_could_hold_them(start):
    network, keys = Network(stakes=[1] * 8), [Hotkey.generate() for _ in range(2560)]
    published = {network.server(key, certificate=bytes(700)) for key in keys}
    published |= {network.weights(v, {key.address: 1 / 3 for key in keys}) for v in network.validators}
    assert sum(map(len, published)) > 4 << 20
    holder = await start(network.charter)
    assert all(map(holder.store.add, published))
    reader = await start(network.charter, holder)
    await reader.sync()
    assert held(reader) == published


@pytest.mark.slow
async def test_records_outlive_the_bootstrap_peer_their_author_and_half_the_peers(start):
    network = Network()
    nodes = [await start(None)]
    for _ in range(7):
        nodes.append(await start(network.charter, nodes[0]))
    first = network.charter
    newcomer = Hotkey.generate()
    published = [network.server(Hotkey.generate()) for _ in range(20)]
    published += [network.stake(newcomer.address, 2).encode()]
    for data in published:
        assert await nodes[1].push(data) == 5
    for node in nodes:
        await node.sync()
    published.append(network.weights(newcomer, {}))
    await nodes[1].push(published[-1])
    for node in nodes[:4]:
        await node.p2p.shutdown()
    reader = await start(first, nodes[-1])
    await reader.sync()
    assert held(reader) == set(published)


@pytest.mark.slow
async def test_a_reader_gives_a_replica_what_it_lacks(start):
    network = Network()
    data = network.server(Hotkey.generate())
    empty = await start(network.charter)
    reader = await start(network.charter, empty)
    reader.store.add(data)
    await reader.sync()
    assert held(empty) == {data}


@pytest.mark.slow
async def test_a_request_for_one_key_many_times_over_is_refused(start):
    network = Network()
    victim = await start(network.charter)
    attacker = await start(None, victim, stock=True)
    key = keys_of(network.charter)[1]
    assert await attacker.protocol.call_find(victim.p2p.peer_id, [key] * 513) is None
    assert await attacker.protocol.call_find(victim.p2p.peer_id, [key] * 512)


def test_a_full_shard_turns_newcomers_away_and_still_takes_renewals(monkeypatch):
    monkeypatch.setattr(stores, "SHARDS", 1)
    monkeypatch.setattr(stores, "MAX_KEY_BYTES", 4000)
    network, keys = Network(), [Hotkey.generate() for _ in range(20)]
    store = RecordStore(network.charter)
    taken = [store.add(network.server(key, ago=600)) for key in keys]
    assert taken[0] and not taken[-1]
    assert store.add(network.server(keys[0], "a longer name than before" * 8))
    later = time.time() + 301
    monkeypatch.setattr(time, "time", lambda: later)
    store.forget_expired()
    assert store.add(network.server(keys[-1]))


def test_weights_take_room_only_if_their_validator_is_staked():
    network = Network()
    store = RecordStore(network.charter)
    assert not store.add(network.weights(Hotkey.generate(), {}))
    assert store.add(network.weights(network.validators[0], {}))


@pytest.mark.slow
async def test_a_reply_that_comes_as_its_call_is_given_up_does_not_end_the_peer(start, monkeypatch):
    first = await start(None)
    second, replied = await start(None, first), asyncio.Event()
    control, url = second.p2p._client.control, str((await first.p2p.get_visible_maddrs())[0])
    read = hivemind_control.read_pbmsg_safe

    async def read_at_the_deadline(stream, message):
        await read(stream, message)
        if asyncio.current_task() is second.daemon_link and control._pending_calls and not replied.is_set():
            meeting.cancel()
            replied.set()

    monkeypatch.setattr(hivemind_control, "read_pbmsg_safe", read_at_the_deadline)
    while not replied.is_set():  # the read that is under way is not the patched one
        await asyncio.wait([meeting := asyncio.create_task(second.meet(url))])
    assert meeting.cancelled() and not second.daemon_link.done()
    assert await second.meet(url) == 0
