"""One domain's supply of unsent text, epoch after epoch, as its files come and go."""

import contextlib
import sqlite3
from dataclasses import replace
from pathlib import Path

from loguru import logger

from neurons.config.dataset import Dataset
from neurons.corpus.copies import as_given
from neurons.corpus.corpus import Corpus
from neurons.corpus.part import PartGone
from neurons.corpus.stats import CorpusStats
from neurons.corpus.watcher import CorpusWatcher
from neurons.sampling.filling import RowRequest, TextSample, fill, fill_by_repeating
from neurons.sampling.passages import walk
from neurons.sampling.plan import EpochPlan, reconcile, recut
from neurons.sampling.row import Row
from neurons.sampling.sent import SentText
from neurons.sampling.state import Place, Record
from utils.shuffle import SeededRandom, seed_or_secret

RUN_OUT = "The text has run out, and a peer that logged it would win if it were sent again."
TOO_SMALL = "The corpus is smaller than one step needs."
WAITING = "Waiting for new files under {}; --dataset.reuse goes round again instead."


class OutOfText(Exception):
    """Too little unsent text for a request. None was used, and the message is ready to be logged."""


class Finished(Exception):
    """The last of --dataset.max_epochs is over."""


class TextSupply:
    """Unsent rows, which it saves as sent first. It blocks, and is for one thread at a time."""

    def __init__(
        self, settings: Dataset, folder: Path, record: Record | None, *, reuse: bool, domain: str = ""
    ) -> None:
        """`folder` keeps its place. With no `record` nothing is spent, and the built-in text never is."""
        self._settings, self._reuse = settings, reuse
        self._watch = CorpusWatcher(settings)
        self._record = None if self.corpus.is_builtin else record
        self._state = Place(folder, domain)
        self._unfilled: tuple[RowRequest, EpochPlan] | None = None
        self._warned_small = self._replaced = False
        self.bytes_drawn = 0  # in this run; text that is deleted does not count
        self._flag = "--dataset.domains" if domain else "--dataset.path"
        self._resume()
        if record and self.corpus.is_builtin:
            logger.warning("The built-in text is public, so a peer can memorise it. Give --dataset.path.")
        elif record and (public := [origin.name for origin in self.corpus.origins if origin.public]):
            logger.warning("{} is public, so a peer may have learnt it, or can look it up.", public[0])

    @property
    def corpus(self) -> Corpus:
        return self._watch.corpus

    def stats(self) -> CorpusStats:
        corpus, plan = self._watch.corpus, self._plan
        left = _bytes_left(plan, self._cursors)
        return CorpusStats(len(corpus), corpus.short_documents, plan.epoch, left, corpus.public)

    def was_replaced(self) -> bool:
        """Whether, since this was last asked, it has drawn from a corpus with none of the files before."""
        replaced, self._replaced = self._replaced, False
        return replaced

    def pool(self, request: RowRequest) -> list[Row]:
        """Up to this many more rows, of which none is spent yet."""
        batch = self._attempt(replace(request, or_fewer=True), self._plan, self._cursors, spends=False)
        return batch.rows if batch else []

    def draw(self, request: RowRequest) -> TextSample:
        try:
            return self._draw(request)
        except sqlite3.DatabaseError as error:
            self._state.start_afresh(error)
            self._resume()
        except PartGone:
            self._watch.forget()
        return self._draw(request)

    def close(self) -> None:
        self._state.database.close()

    def _resume(self) -> None:
        seed, saved = self._settings.seed, self._state.plan
        new = EpochPlan(seed_or_secret(seed), seed_is_secret=seed is None)
        plan, self._cursors = saved or new, self._state.cursors
        if seed != (None if plan.seed_is_secret else plan.seed):
            lots = (recut(group, self._cursors.get(group.number, 0), 1, 0) for group in plan.lots)
            plan, self._cursors = (
                replace(new, epoch=plan.epoch, lots_made=plan.lots_made, lots=tuple(lots)),
                {},
            )
        self._plan = self._reconciled(plan)
        if not self._plan.continues(plan) and not plan.paths & self._plan.paths:
            self._plan = replace(self._plan, epoch=1)
        elif plan.epoch > 1 and not self._reuse:  # an earlier run went round again, and this one may not
            lots = (replace(group, unsent=0) if group.number == 0 else group for group in self._plan.lots)
            self._plan = replace(self._plan, lots=tuple(lots))

    def _reconciled(self, plan: EpochPlan) -> EpochPlan:
        parts = self._watch.corpus.parts
        return reconcile(plan, {ascii(str(source.path.absolute())): part for source, part in parts.items()})

    def _draw(self, request: RowRequest) -> TextSample:
        if self._watch.look():
            before, self._plan = self._plan, self._reconciled(self._plan)
            if self._plan.lots_made > before.lots_made:
                logger.info("The corpus has changed; documents now: {:,}", len(self._watch.corpus))
        corpus, plan, last = self._watch.corpus, self._plan, self._settings.max_epochs
        if len(corpus) == corpus.short_documents:
            raise OutOfText(f"No usable text is left under {self._flag}. Waiting for new files.")
        self._replaced |= bool(self._state.plan and not plan.continues(self._state.plan))
        if last and plan.epoch > last:
            raise Finished
        # A search that failed would fail again, and a long one should not be repeated at every retry.
        if (request, plan) != self._unfilled and (batch := self._attempt(request, plan, self._cursors)):
            return batch
        self._unfilled = (request, plan)
        used = any(self._cursors.values()) or corpus.bytes > 2 * request.size
        if used and plan.epoch == last:
            raise Finished
        if not self._reuse:
            raise OutOfText(f"{RUN_OUT if used else TOO_SMALL} {WAITING.format(self._flag)}")
        if used:
            plan = self._reconciled(replace(plan, epoch=plan.epoch + 1, lots_made=0, lots=()))
        return self._go_round(request, plan)

    def _go_round(self, request: RowRequest, plan: EpochPlan) -> TextSample:
        if batch := self._attempt(request, plan, {}, forget=True):
            logger.warning(
                "The text has run out, so epoch {} reuses it. A peer may have kept it.", plan.epoch
            )
            return batch
        if not self._warned_small:
            logger.warning("{} Every step reuses all of it.", TOO_SMALL)
            self._warned_small = True
        batch = self._attempt(request, plan, {}, forget=True, repeat=True)
        assert batch
        return batch

    def _attempt(
        self,
        request: RowRequest,
        plan: EpochPlan,
        cursors: dict[int, int],
        *,
        forget: bool = False,
        repeat: bool = False,
        spends: bool = True,
    ) -> TextSample | None:
        """Fill the request and save the new place, or change nothing."""
        plan, cursors = _cut_for(request, plan, cursors)
        before = _bytes_left(plan, cursors)
        parts = {
            part.summary.digest: (as_given(source.path), part)
            for source, part in self._watch.corpus.parts.items()
        }
        random = SeededRandom(plan.seed, "rows", plan.epoch, sum(cursors.values()))
        record, own = self._record, self._state.database
        again = self._reuse and (plan.epoch > 1 or not spends or repeat)
        homes = [record.database] if record else []
        owns = [own] if again or not (record and spends) else []
        sent = SentText(owns if again else owns + homes, owns + homes * spends)
        with contextlib.ExitStack() as stack:
            stack.callback(own.rollback)
            if forget:
                own.execute("DELETE FROM sent")
            with record.held() if record else contextlib.nullcontext():
                if record:
                    record.mark_spent_files(part for _, part in parts.values())
                passages = walk(plan, cursors, parts, sent, as_text=self._settings.as_text)
                if not (batch := (fill_by_repeating if repeat else fill)(request, passages, sent, random)):
                    return None
                for database in homes:
                    database.commit()
            self._state.save(plan, cursors)
        self._plan, self._cursors, self._unfilled = plan, cursors, None
        self.bytes_drawn += before - _bytes_left(plan, cursors)
        return batch


def _bytes_left(plan: EpochPlan, cursors: dict[int, int]) -> int:
    return round(sum(group.bytes_left(cursors.get(group.number, 0)) for group in plan.lots))


def _cut_for(
    request: RowRequest, plan: EpochPlan, cursors: dict[int, int]
) -> tuple[EpochPlan, dict[int, int]]:
    """The plan in passages that suit the request, with a copy of the cursors that still hold."""
    lots, kept = [], {}
    for group in plan.lots:
        cursor, sizes = cursors.get(group.number, 0), (group.row_bytes, group.span_bytes)
        if request.span_rows:
            wanted = (request.passage_bytes, request.span_bytes)
        else:  # a step with no spans is no reason to cut again
            wanted = sizes if group.span_bytes else (request.passage_bytes, 0)
        lots.append(group if wanted == sizes else recut(group, cursor, *wanted))
        kept[group.number] = cursor if wanted == sizes else 0
    return replace(plan, lots=tuple(lots)), kept
