"""Dealing unsent rows evenly among the domains, within the limit on what an entrant is shown."""

import contextlib
from pathlib import Path

from loguru import logger

from neurons.compare.rows import DealtRow
from neurons.compare.tally import LEAST_DOMAIN_ROWS
from neurons.config.compare import MAX_DOMAINS, CompareSettings
from neurons.config.dataset import DomainDataset, ValidatorDataset
from neurons.corpus.corpus import open_corpus
from neurons.sampling.cuts import NEAR_BYTES
from neurons.sampling.rows import RowRequest
from neurons.sampling.sampler import Finished, OutOfText, TextSampler
from neurons.scoring.paired import LEAST_ROWS
from protocol.errors import InputError
from protocol.synapse import MAX_CONTEXT_BYTES

SPAN_PLAY = 1.25  # the longest span, as a multiple of the usual one
SPENT = "What was sent to a server before is never sent again."


def longest_row(context_bytes: int, span_bytes: int) -> int:
    return context_bytes + round(SPAN_PLAY * span_bytes) + 2 * NEAR_BYTES


class Dealer(contextlib.ExitStack):
    """`folder` holds the record of sent text."""

    def __init__(self, settings: CompareSettings, folder: Path) -> None:
        super().__init__()
        stream = settings.stream
        self._rows, self._span_bytes = stream.challenge_rows, stream.span_bytes
        self._context_bytes = min(stream.context_bytes, MAX_CONTEXT_BYTES - NEAR_BYTES)
        self._longest_row = longest_row(stream.context_bytes, stream.span_bytes)
        self._room = settings.compare.max_bytes
        self._begun = False
        self._samplers: dict[str, TextSampler] = {}
        domains = settings.dataset.by_domain()
        if len(domains) > MAX_DOMAINS:
            raise InputError(f"--dataset.domains names {len(domains):,} domains; the limit is {MAX_DOMAINS}.")
        if self._room < (least := 2 * len(domains) * self._longest_row):
            raise InputError(
                f"--compare.max_bytes {self._room} is too little for any figure, which needs {least}."
            )
        with contextlib.ExitStack() as opened:
            supply = {name: self._open(name, dataset, folder, opened) for name, dataset in domains.items()}
            self._require_enough(supply)
            self.push(opened.pop_all())

    @property
    def domains(self) -> set[str]:
        """Those that have not run out."""
        return set(self._samplers)

    def deal(self) -> list[DealtRow]:
        """The next challenge; empty at the limit, or if every domain has run out."""
        count = len(self._samplers)
        each = min(max(1, self._rows // count), self._room // (count * self._longest_row))
        rows = [row for domain in list(self._samplers) if each for row in self._draw(domain, each)]
        self._room -= sum(row.size for row in rows)
        self._begun = True
        return rows

    def _draw(self, domain: str, count: int) -> list[DealtRow]:
        while count:
            try:
                drawn = self._samplers[domain].draw(
                    RowRequest(0, 0, count, self._context_bytes, self._span_bytes)
                )
            except (OutOfText, Finished):
                count //= 2
            else:
                return [DealtRow(domain, row.context, row.span) for row in drawn.rows]
        if not self._begun:
            where = f" in the domain {domain}" if domain else ""
            raise InputError(f"too little text{where}: no row is left. {SPENT}")
        del self._samplers[domain]
        if domain:
            logger.info(f"The domain {domain} has run out of text, and keeps its figures")
        return []

    def _open(
        self, domain: str, dataset: DomainDataset, folder: Path, opened: contextlib.ExitStack
    ) -> tuple[int, bool]:
        """About how many rows the domain has left, and whether some of its text is spent."""
        try:
            corpus = open_corpus(dataset)
            sampler = TextSampler(
                ValidatorDataset.model_construct(**dict(dataset)), folder, reuse=False, domain=domain
            )
        except InputError as error:
            raise InputError(f"the domain {domain}: {error}" if domain else str(error)) from error
        self._samplers[domain] = opened.enter_context(contextlib.closing(sampler))
        unsent = min(1, sampler.stats().bytes_left / corpus.bytes)
        rows = max(
            corpus.bytes / (self._context_bytes + self._span_bytes), len(corpus) - corpus.short_documents
        )
        return round(rows * unsent), unsent < 0.99

    def _require_enough(self, supply: dict[str, tuple[int, bool]]) -> None:
        total = sum(rows for rows, _ in supply.values())
        needs = [
            (f" in the domain {name}", *left, LEAST_DOMAIN_ROWS) for name, left in supply.items() if name
        ]
        for where, rows, spent, least in [
            *needs,
            ("", total, any(s for _, s in supply.values()), LEAST_ROWS),
        ]:
            if rows < least:
                why = f" {SPENT}" if spent else ""
                raise InputError(
                    f"too little text{where}: about {rows} rows, and a verdict needs {least}.{why} "
                    "Give more text, or a smaller --stream.span_bytes."
                )
