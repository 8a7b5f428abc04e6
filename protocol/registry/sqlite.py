"""The embedded registry: one SQLite file, shared by the neurons of one machine."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from protocol.formats import Format
from protocol.network.charter import Charter
from protocol.network.fields import RecordError
from protocol.network.metagraph import Snapshot
from protocol.registry.base import Entry, Registry, RegistryError, check, keep_until, parse, slot
from protocol.storage import home

FORMAT = Format()
BUSY_SECONDS = 5.0
SCHEMA = """
CREATE TABLE entries (
    serial INTEGER PRIMARY KEY AUTOINCREMENT, slot TEXT UNIQUE, hotkey TEXT, keep_until REAL, data BLOB
);
CREATE INDEX entries_by_age ON entries (keep_until);
CREATE TABLE uids (uid INTEGER PRIMARY KEY, hotkey TEXT UNIQUE);
"""


class SqliteRegistry(Registry):
    def __init__(self, path: Path, network: str, *, needs_work: bool = False) -> None:
        self.path, self.network, self.needs_work = path, network, needs_work
        self._lock = threading.RLock()
        self._serial = 0  # rows up to here have been verified into `_held`
        self._held: dict[str, tuple[Entry, int]] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._guarded():
            self._db = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            FORMAT.prepare(self._db, SCHEMA, f"the registry {path}")
            # Some stored files are in WAL mode, which shares memory between processes: unsafe on NFS.
            with contextlib.suppress(sqlite3.OperationalError):  # another neuron is switching it
                self._db.execute("PRAGMA journal_mode = DELETE")

    def put(self, data: bytes) -> bool:
        entry = parse(data)
        check(entry, self.network, time.time(), needs_work=self.needs_work)
        return self.merge([(entry, data)]) == 1

    def merge(self, checked: Iterable[tuple[Entry, bytes]]) -> int:
        """Store the entries that are newer than those held, and count them."""
        stored = 0
        with self._guarded(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.execute("DELETE FROM entries WHERE keep_until <= ?", [time.time()])
            for entry, data in checked:
                self._read_new()  # a row that fails its checks must not hold a slot against a good one
                held = self._held.get(slot(entry))
                if held and keep_until(held[0]) >= keep_until(entry):
                    continue
                hotkey = None if isinstance(entry, Charter) else entry.hotkey
                self._db.execute(
                    "REPLACE INTO entries (slot, hotkey, keep_until, data) VALUES (?, ?, ?, ?)",
                    [slot(entry), hotkey, keep_until(entry), data],
                )
                if hotkey:
                    self._db.execute(
                        "INSERT OR IGNORE INTO uids SELECT coalesce(max(uid) + 1, 0), ? FROM uids", [hotkey]
                    )
                stored += 1
        return stored

    def snapshot(self) -> Snapshot:
        now = time.time()
        charter, records, uids = None, [], {}
        with self._guarded():
            self._read_new()
            self._held = {key: held for key, held in self._held.items() if keep_until(held[0]) > now}
            for entry, uid in self._held.values():
                if isinstance(entry, Charter):
                    charter = entry
                elif entry.expires > max(now, entry.time):
                    records.append(entry)
                    uids[entry.hotkey] = uid
        return Snapshot(tuple(records), uids, charter)

    def rows(self, only: str | None = None) -> list[bytes]:
        """The signed bytes in one slot, or in all. They are not verified here."""
        query = "SELECT CAST(data AS BLOB) FROM entries WHERE data NOT NULL"
        with self._guarded():
            found = self._db.execute(f"{query} AND slot = ?", [only]) if only else self._db.execute(query)
            return [data for (data,) in found]

    def close(self) -> None:
        with self._guarded():
            self._db.close()

    def _read_new(self) -> None:
        """Verify the rows written since the last call: the file is trusted no more than a peer."""
        rows = self._db.execute(
            "SELECT serial, CAST(data AS BLOB), uid FROM entries LEFT JOIN uids USING (hotkey)"
            " WHERE serial > ? ORDER BY serial",
            [self._serial],
        )
        for serial, data, uid in rows.fetchall():
            self._serial = serial
            with contextlib.suppress(RecordError):
                entry = parse(data or b"")
                check(entry, self.network, time.time(), needs_work=self.needs_work)
                held = self._held.get(slot(entry))
                if not held or keep_until(held[0]) < keep_until(entry):
                    self._held[slot(entry)] = entry, uid or 0

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.Error, OSError) as error:
                self._serial, self._held = 0, {}  # what was read may have been rolled back
                damaged = type(error) is sqlite3.DatabaseError
                fix = " Move it aside; neurons announce themselves again when restarted." if damaged else ""
                cause = str(error).rstrip(".")
                raise RegistryError(f"cannot use the registry {self.path}: {cause}.{fix}") from error


def embedded_path(network: str) -> Path:
    return home() / "registry" / f"{network}.sqlite"


def open_embedded(network: str) -> SqliteRegistry:
    """This machine's own registry of a network."""
    return SqliteRegistry(embedded_path(network), network)
