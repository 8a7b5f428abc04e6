"""A validator's source of fresh text."""

import sqlite3
from dataclasses import dataclass, replace
from pathlib import Path

from loguru import logger

from neurons.config.dataset import ValidatorDataset
from neurons.corpus.epochs import Dice, seed_or_secret
from neurons.corpus.part import PartGone
from neurons.corpus.passages import walk
from neurons.corpus.plan import Plan, reconcile, recut
from neurons.corpus.rows import Batch, Order, Row, fill, fill_by_repeating
from neurons.corpus.state import State
from neurons.corpus.watch import Watch

__all__ = ["Batch", "Finished", "Order", "OutOfText", "Row", "Supply", "SupplyStats"]

STATE_FILE = "supply.sqlite"
RUN_OUT = "The text has run out, and a peer that logged it would win if it were sent again."
TOO_SMALL = "The corpus is smaller than one step needs."
WAITING = "Waiting for new files under --dataset.path; --dataset.reuse goes round again instead."


class OutOfText(Exception):
    """Nothing was used; ask again once files have been added. The message is ready to be logged."""


class Finished(Exception):
    """The last of --dataset.max_epochs is over."""


@dataclass(frozen=True)
class SupplyStats:
    documents: int
    short_documents: int
    epoch: int
    bytes_left: int  # in this epoch; an estimate
    public: bool


class Supply:
    """Blocking, and for one thread at a time. What `draw` returns has already been saved as sent."""

    def __init__(self, settings: ValidatorDataset, state_folder: Path, *, reuse: bool) -> None:
        self._settings, self._reuse = settings, reuse
        self._watch = Watch(settings)
        self._state = State(state_folder / STATE_FILE)
        self._unfilled: tuple[Order, Plan] | None = None
        self._warned_small = False
        self._resume()
        if self._watch.corpus.public:
            logger.warning("The built-in text is public, so a peer can memorise it. Give --dataset.path.")

    def stats(self) -> SupplyStats:
        corpus, plan = self._watch.corpus, self._plan
        left = sum(lot.bytes_left(self._cursors.get(lot.number, 0)) for lot in plan.lots)
        return SupplyStats(len(corpus), corpus.short_documents, plan.epoch, round(left), corpus.public)

    def draw(self, order: Order) -> Batch:
        try:
            return self._draw(order)
        except sqlite3.DatabaseError as error:
            self._state.start_afresh(error)
            self._resume()
        except PartGone:
            self._watch.forget()
        return self._draw(order)

    def close(self) -> None:
        self._state.close()

    def _resume(self) -> None:
        seed, saved = self._settings.seed, self._state.plan
        new = Plan(seed_or_secret(seed), seed_is_secret=seed is None)
        plan, self._cursors = saved or new, self._state.cursors
        if seed != (None if plan.seed_is_secret else plan.seed):
            lots = (recut(lot, self._cursors.get(lot.number, 0), 1, 0) for lot in plan.lots)
            plan, self._cursors = (
                replace(new, epoch=plan.epoch, lots_made=plan.lots_made, lots=tuple(lots)),
                {},
            )
        self._plan = self._reconciled(plan)
        kept = any(lot.number < plan.lots_made for lot in self._plan.lots)
        self.is_another_corpus = not kept and not plan.paths & self._plan.paths  # than the last run's
        if self.is_another_corpus:
            self._plan = replace(self._plan, epoch=1)
        elif plan.epoch > 1 and not self._reuse:  # an earlier run went round again, and this one may not
            lots = (replace(lot, unsent=0) if lot.number == 0 else lot for lot in self._plan.lots)
            self._plan = replace(self._plan, lots=tuple(lots))

    def _reconciled(self, plan: Plan) -> Plan:
        parts = self._watch.corpus.parts
        return reconcile(plan, {ascii(str(source.path.absolute())): part for source, part in parts.items()})

    def _draw(self, order: Order) -> Batch:
        if self._watch.look():
            before, self._plan = self._plan, self._reconciled(self._plan)
            if self._plan.lots_made > before.lots_made:
                logger.info("The corpus has changed; documents now: {:,}", len(self._watch.corpus))
        corpus, plan, last = self._watch.corpus, self._plan, self._settings.max_epochs
        if len(corpus) == corpus.short_documents:
            raise OutOfText("No usable text is left under --dataset.path. Waiting for new files.")
        if last and plan.epoch > last:
            raise Finished
        # A search that failed would fail again, and a long one should not be repeated at every retry.
        if (order, plan) != self._unfilled and (batch := self._attempt(order, plan, self._cursors)):
            return batch
        self._unfilled = (order, plan)
        used = not self._state.ledger.is_empty()
        if used and plan.epoch == last:
            raise Finished
        if not self._reuse:
            raise OutOfText(f"{RUN_OUT if used else TOO_SMALL} {WAITING}")
        if used:
            plan = self._reconciled(replace(plan, epoch=plan.epoch + 1, lots_made=0, lots=()))
        return self._go_round(order, plan)

    def _go_round(self, order: Order, plan: Plan) -> Batch:
        if batch := self._attempt(order, plan, {}, forget=True):
            logger.warning(
                "The text has run out, so epoch {} reuses it. A peer may have kept it.", plan.epoch
            )
            return batch
        if not self._warned_small:
            logger.warning("{} Every step reuses all of it.", TOO_SMALL)
            self._warned_small = True
        batch = self._attempt(order, plan, {}, forget=True, repeat=True)
        assert batch
        return batch

    def _attempt(
        self, order: Order, plan: Plan, cursors: dict[int, int], *, forget: bool = False, repeat: bool = False
    ) -> Batch | None:
        """Fill the order and save the new place, or change nothing."""
        plan, cursors = _cut_for(order, plan, cursors)
        parts = {part.summary.digest: part for part in self._watch.corpus.parts.values()}
        ledger, dice = self._state.ledger, Dice(plan.seed, "rows", plan.epoch, sum(cursors.values()))
        try:
            if forget:
                ledger.clear()
            passages = walk(plan, cursors, parts, ledger)
            if batch := (fill_by_repeating if repeat else fill)(order, passages, ledger, dice):
                self._state.save(plan, cursors)
                self._plan, self._cursors, self._unfilled = plan, cursors, None
            return batch
        finally:
            self._state.abandon()


def _cut_for(order: Order, plan: Plan, cursors: dict[int, int]) -> tuple[Plan, dict[int, int]]:
    """The plan in passages that suit the order, with a copy of the cursors that still hold."""
    lots, kept = [], {}
    for lot in plan.lots:
        cursor, sizes = cursors.get(lot.number, 0), (lot.row_bytes, lot.span_bytes)
        if order.span_rows:
            wanted = (order.passage_bytes, order.span_bytes)
        else:  # a step with no spans is no reason to cut again
            wanted = sizes if lot.span_bytes else (order.passage_bytes, 0)
        lots.append(lot if wanted == sizes else recut(lot, cursor, *wanted))
        kept[lot.number] = cursor if wanted == sizes else 0
    return replace(plan, lots=tuple(lots)), kept
