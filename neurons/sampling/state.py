"""The sampler's two files: a home's record of sent text, and a validator's place in its corpus."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from loguru import logger
from pydantic import TypeAdapter

from neurons.corpus.part import Part
from neurons.sampling.cuts import TextRange
from neurons.sampling.plan import EpochPlan
from neurons.sampling.sent import SENT_TABLE, SentText
from protocol.errors import InputError
from protocol.formats import Format
from protocol.storage import home, set_aside, write_atomic

FORMAT = Format()
RECORD_FILE, PLACE_FILE = "sent.sqlite", "place.sqlite"
UNMERGED = ("validators/*/supply.sqlite", "comparisons/supply.sqlite")  # places that held their own records
RECORD_SCHEMA = f"{SENT_TABLE}; CREATE TABLE spent_files (digest TEXT PRIMARY KEY)"
PLACE_SCHEMA = f"{SENT_TABLE}; CREATE TABLE state (name TEXT PRIMARY KEY, json BLOB)"
BUSY_SECONDS = 600  # another sender may be searching a large corpus
PLAN = TypeAdapter(EpochPlan)
CURSORS = TypeAdapter(dict[int, int])


class Record:
    """All the text that this home has sent. Senders take turns, so no two draw the same."""

    def __init__(self) -> None:
        path = self._path = home() / RECORD_FILE
        with _stopping_at_damage(path):
            self.database = _open(path, RECORD_SCHEMA)
        for earlier in (path for pattern in UNMERGED for path in home().glob(pattern)):
            self._merge(earlier)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A transaction, of which nothing counts unless the database is committed within it."""
        try:
            self.database.execute("BEGIN IMMEDIATE")
            yield
        except sqlite3.DatabaseError as error:
            with _stopping_at_damage(self._path):
                _require_damage(self._path, error)
                if self.database.execute("PRAGMA quick_check").fetchone() != ("ok",):
                    raise
                self.database.execute("SELECT 1 FROM sent, spent_files LIMIT 0")
            raise  # it is a place that is damaged
        finally:
            self.database.rollback()

    def mark_spent_files(self, parts: Iterable[Part]) -> None:
        """Those that a merged record had gone all the way round, and so had forgotten."""
        digests = {digest for (digest,) in self.database.execute("SELECT digest FROM spent_files")}
        for part in (part for part in parts if part.summary.digest in digests):
            for start, end, *_ in part.entries():
                SentText([], [self.database]).mark(TextRange(part.read, start, end - start), 0, end - start)
            self.database.execute("DELETE FROM spent_files WHERE digest = ?", [part.summary.digest])

    def _merge(self, path: Path) -> None:
        """Take in its record. What is left of the file is a place."""
        with self.held():
            if not path.exists():  # another sender has just merged it
                return
            with _stopping_at_damage(path), contextlib.closing(_open(path, PLACE_SCHEMA)) as earlier:
                rows = earlier.execute("SELECT * FROM sent")
                self.database.executemany("INSERT OR IGNORE INTO sent VALUES (?, ?, ?, ?, ?, ?)", rows)
                for (saved,) in earlier.execute("SELECT json FROM state WHERE name LIKE '%plan'"):
                    plan = PLAN.validate_json(saved)
                    spent = [[digest] for digest in plan.gone_round]
                    self.database.executemany("INSERT OR IGNORE INTO spent_files VALUES (?)", spent)
            self.database.commit()
        with self.held(), contextlib.suppress(FileNotFoundError):
            path.replace(path.with_name(PLACE_FILE))


class Place:
    """A domain's plan and cursors; and what was drawn in this epoch, where the record cannot tell that."""

    def __init__(self, folder: Path, domain: str) -> None:
        self._path, self._prefix = folder / PLACE_FILE, f"{domain}/" if domain else ""
        try:
            self._open()
        except (sqlite3.DatabaseError, ValueError) as error:
            self.start_afresh(error)

    def _open(self) -> None:
        self.database = _open(self._path, PLACE_SCHEMA)
        saved = dict(self.database.execute("SELECT name, json FROM state"))
        plan, cursors = (saved.get(self._prefix + name, "") for name in ("plan", "cursors"))
        self.plan = PLAN.validate_json(plan) if plan or cursors else None
        self.cursors = CURSORS.validate_json(cursors) if plan or cursors else {}

    def start_afresh(self, error: Exception) -> None:
        _require_damage(self._path, error)
        logger.warning("The place in the corpus is damaged, and is kept as {}.", set_aside(self._path))
        self._open()

    def save(self, plan: EpochPlan, cursors: dict[int, int]) -> None:
        rows = [(f"{self._prefix}cursors", CURSORS.dump_json(cursors))]
        rows += [(f"{self._prefix}plan", PLAN.dump_json(plan))] if plan != self.plan else []
        self.database.executemany("REPLACE INTO state VALUES (?, ?)", rows)
        self.database.commit()
        self.plan, self.cursors = plan, cursors


def _open(path: Path, schema: str) -> sqlite3.Connection:
    if not path.exists():
        with contextlib.closing(sqlite3.connect(":memory:")) as new, contextlib.suppress(FileExistsError):
            FORMAT.prepare(new, schema, path)
            write_atomic(path, new.serialize(), mode=0o600, replace=False)
    if not path.stat().st_size:
        raise ValueError("it has been emptied")
    database = sqlite3.connect(path, BUSY_SECONDS, check_same_thread=False)
    FORMAT.prepare(database, schema, path)
    return database


def _require_damage(path: Path, error: Exception) -> None:
    """As against a full disk or a locked file, where the file is sound."""
    if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
        raise OSError(f"cannot use {path}: {error}") from error


@contextlib.contextmanager
def _stopping_at_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, ValueError) as error:
        _require_damage(path, error)
        raise InputError(
            f"the record of sent text, {path}, is damaged, so no text is sent. Restore it from a backup; or "
            "move it aside, and from then on give only text that this home has never sent."
        ) from error
