"""A validator's place in its corpus, in one SQLite file: the plan, the cursors and the ledger."""

import contextlib
import sqlite3
import time
from pathlib import Path

from loguru import logger
from pydantic import TypeAdapter

from neurons.corpus import ledger
from neurons.corpus.plan import Plan
from protocol.errors import InputError
from protocol.storage import write_atomic

FORMAT = 1
PLAN = TypeAdapter(Plan)
CURSORS = TypeAdapter(dict[int, int])


def is_damage(error: Exception) -> bool:
    """As against a full disk or a locked file, where the state is sound."""
    return not isinstance(error, sqlite3.OperationalError) or error.sqlite_errorcode == sqlite3.SQLITE_ERROR


class State:
    """Nothing counts until `save`, and `abandon` undoes all that the ledger was told since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._open()
        except (sqlite3.DatabaseError, ValueError) as error:
            self.start_afresh(error)

    def _open(self) -> None:
        if not self.path.exists():
            with contextlib.closing(sqlite3.connect(":memory:")) as new:
                new.executescript(
                    f"PRAGMA user_version = {FORMAT}; {ledger.SCHEMA};"
                    "CREATE TABLE state (name TEXT PRIMARY KEY, json BLOB)"
                )
                write_atomic(self.path, new.serialize(), mode=0o600)
        try:
            self._database = sqlite3.connect(self.path, check_same_thread=False)
        except sqlite3.Error as error:
            raise OSError(f"cannot open {self.path}: {error}") from error
        self.ledger = ledger.Ledger(self._database)
        if self._database.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
            self.close()
            raise InputError(f"{self.path} was written by a newer logitnet. Upgrade, or move the file away.")
        saved = dict(self._database.execute("SELECT name, json FROM state"))
        self.plan = PLAN.validate_json(saved.get("plan", "")) if saved else None
        self.cursors = CURSORS.validate_json(saved.get("cursors", "")) if saved else {}

    def start_afresh(self, error: Exception) -> None:
        if not is_damage(error):
            raise OSError(f"cannot use {self.path}: {error}") from error
        self.close()
        aside = self.path.with_name(f"{self.path.name}.damaged-{time.time_ns()}")
        self.path.replace(aside)
        logger.warning(
            "The record of sent text is damaged, and is kept as {}. Text that was sent before may be sent "
            "again, so replace it if you can.",
            aside,
        )
        self._open()

    def save(self, plan: Plan, cursors: dict[int, int]) -> None:
        rows = [("cursors", CURSORS.dump_json(cursors))]
        rows += [("plan", PLAN.dump_json(plan))] if plan != self.plan else []
        self._database.executemany("REPLACE INTO state VALUES (?, ?)", rows)
        self._database.commit()
        self.plan, self.cursors = plan, cursors

    def abandon(self) -> None:
        self._database.rollback()

    def close(self) -> None:
        self._database.close()
