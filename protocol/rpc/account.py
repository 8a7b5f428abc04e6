"""A server's account of its callers: what each took, the receipts that it signed, and the quota.

A stream's bytes are written down before it is accepted, and what it did not use is given back when it ends.
So a kill can overcharge a caller by its open streams, and can never undercharge it. No text is kept.
"""

import asyncio
import contextlib
import sqlite3
import time
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from protocol.errors import FailureKind, QueryError
from protocol.formats import Damaged, Format
from protocol.rpc.receipts import Statement, Ticket

FORMAT = Format(advice="Restore it, or move it aside, which gives every caller its whole quota again.")
FILE = "account.sqlite"
SCHEMA = """
CREATE TABLE server (model TEXT, quota INTEGER);
CREATE TABLE callers (
    hotkey TEXT PRIMARY KEY, listed INTEGER, last_call REAL,
    calls INTEGER, bytes INTEGER, topk_predictions INTEGER, generated_tokens INTEGER
);
CREATE TABLE receipts (caller TEXT, listed INTEGER, time REAL, statement TEXT, signature BLOB);
CREATE INDEX callers_by_age ON callers (listed, last_call);
CREATE INDEX receipts_by_age ON receipts (listed, time);
CREATE INDEX receipts_by_caller ON receipts (caller)
"""
ADD = """
INSERT INTO callers VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (hotkey) DO UPDATE SET
    listed = max(listed, excluded.listed), last_call = excluded.last_call,
    calls = calls + excluded.calls, bytes = bytes + excluded.bytes,
    topk_predictions = topk_predictions + excluded.topk_predictions,
    generated_tokens = generated_tokens + excluded.generated_tokens
"""
USAGE = """
SELECT hotkey, calls, bytes, topk_predictions, generated_tokens, max(0, quota - bytes) AS quota_left,
    (SELECT count(*) FROM receipts WHERE caller = hotkey) AS receipts, last_call, model
FROM callers, server ORDER BY bytes DESC, calls DESC
"""
UNLISTED_KEPT = 2_048  # the latest callers, and as many receipts: hotkeys are free, and the disk is not


@dataclass
class Meter:
    """The bytes of one call. Each is charged before the work that it pays for."""

    most: int | None  # None without a quota
    used: int = 0

    def charge(self, size: int) -> None:
        if self.most is not None and self.used + size > self.most:
            detail = f"the stream would pass the {self.most:,} bytes that its opening stated"
            raise QueryError(FailureKind.BAD_REQUEST, detail)
        self.used += size


class Account:
    """It is written on a thread of its own, so that a slow disk holds up no stream."""

    def __init__(
        self,
        path: Path | None = None,
        model: str = "",
        listed: Collection[str] = (),
        quota: int | None = None,
    ) -> None:
        """With no `path` it is kept in memory. A `quota` is for each of the `listed` callers."""
        self._path, self._listed, self.quota = path, listed, quota
        self._writer = ThreadPoolExecutor(1, "account")
        self._unwritten: deque[tuple[str, tuple[Any, ...]]] = deque()
        self._told: set[tuple[str, str]] = set()
        with _opening(path):
            self._db = sqlite3.connect(path or ":memory:", check_same_thread=False)
            FORMAT.prepare(self._db, SCHEMA, f"the account {path}")
            with self._db:
                self._db.execute("REPLACE INTO server (rowid, model, quota) VALUES (1, ?, ?)", (model, quota))
            self._scored = dict.fromkeys(listed, 0) | dict(
                self._db.execute("SELECT hotkey, bytes FROM callers")
            )

    def quota_left(self, caller: str) -> int | None:
        """Less what its open streams have stated."""
        return None if self.quota is None else max(0, self.quota - self._scored[caller])

    def called(self, caller: str, offer: str) -> None:
        self._tell_once(caller, offer, f"{caller} begins to use `{offer}`{self._left_words(caller)}")
        self.add(caller, calls=1)

    def compares(self, caller: str, ticket: Ticket) -> None:
        if ticket.number == 1:
            logger.info(f"{caller} begins the comparison {ticket.comparison.hex()[:16]}")

    def add(
        self, caller: str, *, calls: int = 0, size: int = 0, predictions: int = 0, tokens: int = 0
    ) -> Future[None]:
        if self.quota is not None:
            self._scored[caller] += size
        return self._write(ADD, caller, caller in self._listed, time.time(), calls, size, predictions, tokens)

    @contextlib.asynccontextmanager
    async def metered(self, caller: str, stated: int) -> AsyncIterator[Meter]:
        """Set `stated` bytes of the caller's quota aside, or raise QueryError. It pays for those it uses."""
        left = self.quota_left(caller)
        if left is not None and stated > left:
            self._tell_once(caller, "quota", f"{caller} has reached its quota{self._left_words(caller)}")
            raise QueryError(
                FailureKind.OVER_QUOTA,
                f"this needs {stated:,} bytes, and the caller has {left:,} left of {self.quota:,}. "
                "The server's owner can raise --neuron.quota_bytes",
            )
        meter = Meter(None if left is None else stated)
        try:
            if meter.most:
                await asyncio.wrap_future(self.add(caller, size=meter.most))
            yield meter
        finally:
            self.add(caller, size=meter.used - (meter.most or 0))

    async def keep(self, statement: Statement, signature: bytes) -> None:
        caller = statement.referee
        row = caller, caller in self._listed, time.time(), statement.text().decode(), signature
        await asyncio.wrap_future(self._write("INSERT INTO receipts VALUES (?, ?, ?, ?, ?)", *row))

    def close(self) -> None:
        self._writer.submit(self._flush)
        self._writer.shutdown()
        self._db.close()

    def _left_words(self, caller: str) -> str:
        return "" if self.quota is None else f", with {self.quota_left(caller):,} bytes left to score"

    def _tell_once(self, caller: str, topic: str, line: str) -> None:
        if caller in self._listed and (caller, topic) not in self._told:
            self._told.add((caller, topic))
            logger.info(line)

    def _write(self, statement: str, *values: Any) -> Future[None]:
        self._unwritten.append((statement, values))
        return self._writer.submit(self._flush)

    def _flush(self) -> None:
        """One transaction for all that waits. After a failure it all waits for the next."""
        if not (count := len(self._unwritten)):
            return
        try:
            with self._db:
                for at in range(count):
                    self._db.execute(*self._unwritten[at])
                for table, age in (("callers", "last_call"), ("receipts", "time")):
                    old = f"SELECT rowid FROM {table} WHERE listed = 0 ORDER BY {age} DESC LIMIT -1 OFFSET ?"
                    self._db.execute(f"DELETE FROM {table} WHERE rowid IN ({old})", [UNLISTED_KEPT])
        except sqlite3.Error as error:
            logger.error(f"Cannot write the account {self._path}: {error}")
            raise QueryError(FailureKind.SERVER_ERROR, "the server cannot write its account") from error
        for _ in range(count):
            self._unwritten.popleft()


def read_usage(path: Path) -> list[dict[str, Any]]:
    """Each caller of one server, the heaviest first."""
    with _opening(path), contextlib.closing(sqlite3.connect(path)) as database:
        FORMAT.prepare(database, SCHEMA, f"the account {path}")
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(USAGE)]


@contextlib.contextmanager
def _opening(path: Path | None) -> Iterator[None]:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except (sqlite3.Error, ValueError) as error:
        raise Damaged(f"cannot read the account {path}: {error}. {FORMAT.advice}") from error
