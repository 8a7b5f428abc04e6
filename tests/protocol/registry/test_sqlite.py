import contextlib
import sqlite3
import subprocess
import sys

import pytest

from protocol.errors import InputError
from protocol.identity import Hotkey
from protocol.network import records, work
from protocol.network.fields import RecordError
from protocol.registry import sqlite
from protocol.registry.base import RegistryError
from protocol.registry.sqlite import SqliteRegistry
from tests.records import Network, models
from tests.support import ROOT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "registry.sqlite"


def connect(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def test_uids_count_from_zero_and_survive_a_restart(path):
    network, keys = Network(), [Hotkey.generate() for _ in range(3)]
    with SqliteRegistry(path, network.id) as registry:
        registry.put(network.charter.encode())
        for key in [keys[0], keys[1], keys[0]]:
            registry.put(network.server(key))
    with SqliteRegistry(path, network.id) as registry:
        registry.put(network.server(keys[2]))
        assert registry.snapshot().uids == {key.address: uid for uid, key in enumerate(keys)}


@pytest.mark.slow
def test_processes_that_start_together_all_register(path):
    script = (
        "import pathlib, sys; from tests.records import *; from protocol.registry.sqlite import *\n"
        "network = Network(); network.id = 'local'; print(flush=True); input()\n"
        "registry = SqliteRegistry(pathlib.Path(sys.argv[1]), 'local')\n"
        "for _ in range(10): registry.put(network.server(Hotkey.generate()))"
    )
    line, pipes = [sys.executable, "-c", script, path], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen(line, cwd=ROOT, bufsize=0, **pipes) for _ in range(4)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write(b"\n")
    assert [child.wait() for child in children] == [0] * 4
    with SqliteRegistry(path, "local") as registry:
        assert sorted(registry.snapshot().uids.values()) == list(range(40))


@pytest.mark.parametrize("junk", ["forged", None, 5, "text"])
def test_a_row_changed_in_the_file_is_ignored_and_does_not_hold_its_slot(path, junk):
    network, key = Network(), Hotkey.generate()
    with SqliteRegistry(path, network.id) as registry:
        registry.put(network.server(key, ago=1))
    with connect(path) as db:
        db.execute("UPDATE entries SET keep_until = 1e18, data = ?", [network.attacks(key).get(junk, junk)])
    with SqliteRegistry(path, network.id) as registry:
        assert models(registry) == {}
        assert registry.put(network.server(key, "good"))
        assert models(registry) == {key.address: "good"}


def test_a_snapshot_verifies_only_what_is_new(path, monkeypatch):
    network, checked, verify = Network(), [], records.verify
    with SqliteRegistry(path, network.id) as writer, SqliteRegistry(path, network.id) as reader:
        for _ in range(5):
            writer.put(network.server(Hotkey.generate()))
        reader.snapshot()
        writer.put(network.server(key := Hotkey.generate()))
        monkeypatch.setattr(records, "verify", lambda *args: checked.append(args[0]) or verify(*args))
        assert len(models(reader)) == len(models(reader)) == 6
    assert checked == [key.address]


def test_work_is_asked_only_where_it_is_needed(path):
    network, key = Network(work_bits=8), Hotkey.generate()
    lazy = next(nonce for nonce in range(99) if not work.is_done(network.id, key.address, nonce))
    with SqliteRegistry(path, network.id, needs_work=True) as registry:
        with pytest.raises(RecordError, match="proof of work"):
            registry.put(network.server(key, nonce=lazy))
        assert registry.put(network.server(key, ago=1))
    with SqliteRegistry(path, network.id) as registry:
        assert registry.put(network.server(key, nonce=lazy))


def test_a_locked_file_is_a_registry_error_and_passes(path, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.05)
    network, keys = Network(), [Hotkey.generate(), Hotkey.generate()]
    with SqliteRegistry(path, network.id) as registry, connect(path) as other:
        registry.put(network.server(keys[0]))
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(RegistryError, match="locked"):
            registry.put(network.server(keys[1]))
        assert list(models(registry)) == [keys[0].address]
        other.execute("ROLLBACK")
        assert registry.put(network.server(keys[1]))


def journal(path):
    """From the file's header: bytes 18 and 19 are 1 for a rollback journal, and 2 for WAL."""
    return {b"\1\1": "rollback", b"\2\2": "wal"}[subprocess.check_output(["head", "-c20", path])[18:]]


def test_the_file_needs_no_shared_memory_so_it_may_lie_on_nfs(path):
    network = Network()
    with SqliteRegistry(path, network.id) as registry:
        registry.put(network.server(Hotkey.generate()))
        assert journal(path) == "rollback"
        assert {file.suffix for file in path.parent.iterdir()} == {".sqlite"}


def test_a_file_that_was_stored_in_wal_mode_is_switched_with_its_records(path):
    network = Network()
    with SqliteRegistry(path, network.id) as registry:
        registry.put(network.server(Hotkey.generate()))
    with connect(path) as db:
        db.execute("PRAGMA journal_mode = WAL")
    assert journal(path) == "wal"
    with SqliteRegistry(path, network.id) as registry:
        assert (len(models(registry)), journal(path)) == (1, "rollback")


def test_a_damaged_file_is_named_and_kept(path):
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(RegistryError, match=f"{path.name}.*Move it aside"):
        SqliteRegistry(path, "local")
    assert path.read_bytes() == b"not a database" * 100


def test_a_newer_format_is_refused(path):
    with connect(path) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="format 2"):
        SqliteRegistry(path, "local")
