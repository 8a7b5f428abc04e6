"""The DHT peer as a process: starting, dying, and what it says when it cannot join."""

import asyncio
import json
import os
import socket
import time

import psutil
import pytest
from loguru import logger

pytest.importorskip("hivemind")

from neurons.config.network import RegistrySettings
from neurons.node.registries import open_registry
from protocol.identity import Hotkey
from protocol.registry import contacts, dht
from protocol.registry.base import RegistryError
from protocol.registry.node import DhtNode
from protocol.registry.store import RecordStore
from tests.records import Network, models
from tests.support import Process, all_ended, run, wait_for


def family(process):
    """The peer and its daemon."""
    children = psutil.Process(process.popen.pid).children(recursive=True)
    assert len(children) == 2
    return children


def gone(processes):
    return wait_for(lambda: all_ended(processes), 20)


@pytest.mark.slow
def test_a_bootstrap_peer_serves_visitors_survives_its_child_and_leaves_no_daemon(tmp_path):
    def logitnet(home, *args):
        done = run("logitnet", *args, env=os.environ | {"LOGITNET_HOME": str(tmp_path / home)})
        assert done.returncode == 0, done.stderr
        return done.stdout

    charter, first, validator = tmp_path / "charter.json", tmp_path / "first.json", Hotkey.generate().address
    logitnet("founder", "network", "create", charter)
    first.write_bytes(charter.read_bytes())
    with Process(tmp_path / "log", "logitnet", "registry", "serve", "--registry.port", 0) as bootstrap:
        flag = bootstrap.wait_for("ready").output.split("Join with:")[1].split()
        assert flag[0] == "--registry.url" and flag[1].startswith("/ip4/127.0.0.1/tcp/")

        killed = family(bootstrap)
        assert not any("libtorch" in mapping.path for mapping in killed[0].memory_maps())
        killed[0].kill()
        gone(killed)
        port = int(flag[1].split("/")[4])
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        assert "starts again" in bootstrap.output

        logitnet("founder", "network", "stake", validator, 3, "--network.charter", charter, *flag)
        seen = json.loads(logitnet("stranger", "peers", "--json", "--network.charter", first, *flag))
        assert seen["charter"] == {"name": "charter", "version": 2}

        children = family(bootstrap)
        bootstrap.popen.kill()
        gone(children)


@pytest.mark.slow
def test_a_neuron_rejoins_through_a_peer_it_met_and_stops_its_own_children(tmp_path, monkeypatch):
    network, key = Network(), Hotkey.generate()
    before = set(psutil.Process().children(recursive=True))

    def enter(home, **settings):
        monkeypatch.setenv("LOGITNET_HOME", str(tmp_path / home))
        return open_registry(RegistrySettings(port=0, lifetime=3, **settings), network.charter)

    with enter("other") as other:
        with enter("neuron", url=other.peer.urls) as neuron:
            dead = neuron.peer.urls  # its next run takes another port, and so another key
        other.put(network.server(key))
        with enter("neuron", url=dead) as neuron:
            assert key.address in models(neuron)
            children = set(psutil.Process().children(recursive=True)) - before
            neuron.put(network.server(key, "last words"))
        wait_for(lambda: models(other)[key.address] == "last words", 20)
    assert len(children) == 4 and gone(children)
    with pytest.raises(RegistryError, match="no DHT peer answered at /ip4"), enter("new", url=dead):
        pass


@pytest.mark.slow
async def test_a_clock_that_is_far_off_is_named_with_its_offset(monkeypatch):
    monkeypatch.setattr("hivemind.dht.protocol.get_dht_time", lambda: time.time() + 600)
    node = await DhtNode.start(RecordStore(None))
    try:
        settings = RegistrySettings(url=[str(url) for url in await node.p2p.get_visible_maddrs()], port=0)
        with pytest.raises(RegistryError, match=r"clock is (59\d|600) s behind.*set-ntp"):
            await asyncio.to_thread(open_registry(settings, Network().charter).__enter__)
    finally:
        await node.p2p.shutdown()


def test_a_crowd_of_new_peers_does_not_oust_the_old_contacts(tmp_path):
    path = str(tmp_path / "peers.json")
    old, *crowd = (f"/ip4/127.0.0.1/tcp/{port}/p2p/Qm{'a' * 44}" for port in range(1, 200))
    contacts.remember(path, [old], [])
    contacts.remember(path, crowd, [])
    assert old in contacts.recall(path) and len(contacts.recall(path)) <= contacts.MAX_CONTACTS


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"format": 1, "peers": [1]}', '{"format": 1, "peers": ["x"]}']
)
def test_a_damaged_file_of_contacts_is_no_obstacle(tmp_path, text):
    (tmp_path / "peers.json").write_text(text)
    assert contacts.recall(str(tmp_path / "peers.json")) == []


@pytest.mark.slow
def test_a_peer_that_cannot_be_started_again_is_logged_and_tried_until_it_runs(monkeypatch):
    monkeypatch.setattr(dht, "RESTART_SECONDS", 0.01)
    said = []
    sink = logger.add(said.append, level="ERROR")
    with open_registry(RegistrySettings(port=0), Network().charter) as registry:
        first = registry.peer._child
        with monkeypatch.context() as patch:
            patch.setattr(dht.sys, "executable", "/no/such/python")
            first.kill()
            wait_for(lambda: len(said) >= 2)
        wait_for(lambda: registry.peer._child is not first)
    logger.remove(sink)
    assert "Cannot start this machine's DHT peer" in said[0] and "/no/such/python" in said[0]
