"""The one sampler: unsent rows of each domain, dealt evenly, for validators, comparisons and checks."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurons.config.dataset import DomainDataset
from neurons.corpus.stats import CorpusStats
from neurons.sampling.filling import RowRequest, TextSample
from neurons.sampling.row import Row
from neurons.sampling.state import Record
from neurons.sampling.supply import OutOfText, TextSupply
from protocol.errors import InputError


class Stock(NamedTuple):
    """A domain's bytes: those still unsent, and those that this run has drawn."""

    left: int
    drawn: int = 0


class Sampler(contextlib.ExitStack):
    """A supply for each domain. Without domains there is one, named "".

    `folder` keeps its place from run to run. Unless it `spends`, its text is for this machine alone.
    """

    def __init__(
        self, settings: DomainDataset, folder: Path | None = None, *, spends: bool = True, reuse: bool
    ) -> None:
        super().__init__()
        record = self.record = Record() if spends else None
        if record:
            self.callback(record.database.close)
        folder = folder or Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.domains: dict[str, TextSupply] = {}
        for name, dataset in settings.by_domain().items():
            try:
                self.domains[name] = TextSupply(dataset, folder, record, reuse=reuse, domain=name)
            except InputError as error:
                raise InputError(f"the domain {name}: {error}" if name else str(error)) from error
            self.callback(self.domains[name].close)
        # Drawn and not yet dealt, so that one domain's running out wastes none of another's text.
        self._rows: dict[str, list[Row]] = {name: [] for name in self.domains}
        self._tokens: dict[str, list[NDArray[np.int64]]] = {name: [] for name in self.domains}
        self._turn = 0

    def stats(self) -> CorpusStats:
        each = [sampler.stats() for sampler in self.domains.values()]
        return CorpusStats(
            documents=sum(stats.documents for stats in each),
            short_documents=sum(stats.short_documents for stats in each),
            epoch=max(stats.epoch for stats in each),
            bytes_left=sum(stats.bytes_left for stats in each),
            public=any(stats.public for stats in each),
        )

    def supplies(self) -> dict[str, Stock]:
        return {
            name: Stock(sampler.stats().bytes_left, sampler.bytes_drawn)
            for name, sampler in self.domains.items()
        }

    def draw(self, request: RowRequest) -> TextSample:
        """The rows come peer after peer, and each peer's domain after domain."""
        rows, tokens = self._shares(request.span_rows // request.peers), self._shares(request.token_rows)
        for name in self.domains:
            self._stock(name, replace(request, token_rows=tokens[name], span_rows=rows[name] * request.peers))
        self._turn += 1
        dealt = [
            self._rows[name].pop(0) for _ in range(request.peers) for name in rows for _ in range(rows[name])
        ]
        ids = [self._tokens[name].pop(0) for name in tokens for _ in range(tokens[name])]
        return TextSample(np.array(ids, np.int64).reshape(request.token_rows, request.row_tokens), dealt)

    def _shares(self, rows: int) -> dict[str, int]:
        """The domains take turns at the odd rows."""
        count = len(self.domains)
        return {name: (rows + (at + self._turn) % count) // count for at, name in enumerate(self.domains)}

    def _stock(self, name: str, wanted: RowRequest) -> None:
        token_rows = max(0, wanted.token_rows - len(self._tokens[name]))
        span_rows = max(0, wanted.span_rows - len(self._rows[name]))
        if not token_rows and not span_rows:
            return
        try:
            sample = self.domains[name].draw(replace(wanted, token_rows=token_rows, span_rows=span_rows))
        except OutOfText as error:
            raise OutOfText(f"Domain {name}: {error}" if name else str(error)) from None
        self._rows[name] += [replace(row, domain=name) for row in sample.rows]
        self._tokens[name] += list(sample.tokens)
