"""A validator's place in its corpus, in one SQLite file: the plan, the cursors and what was sent."""

import contextlib
import sqlite3
from pathlib import Path

from loguru import logger
from pydantic import TypeAdapter

from neurons.sampling.plan import EpochPlan
from neurons.sampling.sent import SENT_TABLE, SentText
from protocol.formats import Format
from protocol.storage import set_aside, write_atomic

FORMAT = Format()
SCHEMA = f"{SENT_TABLE}; CREATE TABLE state (name TEXT PRIMARY KEY, json BLOB)"
PLAN = TypeAdapter(EpochPlan)
CURSORS = TypeAdapter(dict[int, int])


def is_damage(error: Exception) -> bool:
    """As against a full disk or a locked file, where the state is sound."""
    return not isinstance(error, sqlite3.OperationalError) or error.sqlite_errorcode == sqlite3.SQLITE_ERROR


class SamplerState:
    """The sampler's database. Nothing counts until `save`, and `abandon` undoes all since."""

    def __init__(self, path: Path, domain: str = "") -> None:
        """Each domain has a place of its own, and all share the record of what was sent."""
        self.path, self._prefix = path, f"{domain}/" if domain else ""
        try:
            self._open()
        except (sqlite3.DatabaseError, ValueError) as error:
            self.start_afresh(error)

    def _open(self) -> None:
        if not self.path.exists():
            with contextlib.closing(sqlite3.connect(":memory:")) as new:
                FORMAT.prepare(new, SCHEMA, self.path)
                write_atomic(self.path, new.serialize(), mode=0o600)
        try:
            self._database = sqlite3.connect(self.path, check_same_thread=False)
        except sqlite3.Error as error:
            raise OSError(f"cannot open {self.path}: {error}") from error
        self.sent = SentText(self._database)
        if not self.path.stat().st_size:
            raise ValueError("it has been emptied")
        FORMAT.prepare(self._database, SCHEMA, self.path)
        saved = dict(self._database.execute("SELECT name, json FROM state"))
        plan, cursors = (saved.get(self._prefix + name, "") for name in ("plan", "cursors"))
        self.plan = PLAN.validate_json(plan) if plan or cursors else None
        self.cursors = CURSORS.validate_json(cursors) if plan or cursors else {}

    def start_afresh(self, error: Exception) -> None:
        if not is_damage(error):
            raise OSError(f"cannot use {self.path}: {error}") from error
        self.close()
        logger.warning(
            "The record of sent text is damaged, and is kept as {}. Text that was sent before may be sent "
            "again, so replace it if you can.",
            set_aside(self.path),
        )
        self._open()

    def save(self, plan: EpochPlan, cursors: dict[int, int]) -> None:
        rows = [(f"{self._prefix}cursors", CURSORS.dump_json(cursors))]
        rows += [(f"{self._prefix}plan", PLAN.dump_json(plan))] if plan != self.plan else []
        self._database.executemany("REPLACE INTO state VALUES (?, ?)", rows)
        self._database.commit()
        self.plan, self.cursors = plan, cursors

    def abandon(self) -> None:
        self._database.rollback()

    def close(self) -> None:
        self._database.close()
