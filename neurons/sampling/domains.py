"""Fresh text from several domains, dealt evenly."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurons.config.dataset import ValidatorDataset
from neurons.corpus.stats import CorpusStats
from neurons.sampling.rows import Row, RowRequest, TextSample
from neurons.sampling.sampler import OutOfText, TextSampler


class Supply(NamedTuple):
    """A domain's bytes: those still unsent, and those that this run has drawn."""

    left: int
    drawn: int = 0


class DomainSampler:
    """A TextSampler for each domain. Without domains there is one, named ""."""

    def __init__(self, settings: ValidatorDataset, state_folder: Path, *, reuse: bool) -> None:
        self.samplers = {
            name: TextSampler(dataset, state_folder, reuse=reuse, domain=name)
            for name, dataset in settings.by_domain().items()
        }
        # Drawn and not yet dealt, so that one domain's running out wastes none of another's text.
        self._rows: dict[str, list[Row]] = {name: [] for name in self.samplers}
        self._tokens: dict[str, list[NDArray[np.int64]]] = {name: [] for name in self.samplers}
        self._turn = 0

    def stats(self) -> CorpusStats:
        each = [sampler.stats() for sampler in self.samplers.values()]
        return CorpusStats(
            documents=sum(stats.documents for stats in each),
            short_documents=sum(stats.short_documents for stats in each),
            epoch=max(stats.epoch for stats in each),
            bytes_left=sum(stats.bytes_left for stats in each),
            public=any(stats.public for stats in each),
        )

    def supplies(self) -> dict[str, Supply]:
        return {
            name: Supply(sampler.stats().bytes_left, sampler.bytes_drawn)
            for name, sampler in self.samplers.items()
        }

    def draw(self, request: RowRequest) -> TextSample:
        """The rows come peer after peer, and each peer's domain after domain."""
        rows, tokens = self._shares(request.span_rows // request.peers), self._shares(request.token_rows)
        for name in self.samplers:
            self._stock(name, replace(request, token_rows=tokens[name], span_rows=rows[name] * request.peers))
        self._turn += 1
        dealt = [
            self._rows[name].pop(0) for _ in range(request.peers) for name in rows for _ in range(rows[name])
        ]
        ids = [self._tokens[name].pop(0) for name in tokens for _ in range(tokens[name])]
        return TextSample(np.array(ids, np.int64).reshape(request.token_rows, request.row_tokens), dealt)

    def close(self) -> None:
        for sampler in self.samplers.values():
            sampler.close()

    def _shares(self, rows: int) -> dict[str, int]:
        """The domains take turns at the odd rows."""
        count = len(self.samplers)
        return {name: (rows + (at + self._turn) % count) // count for at, name in enumerate(self.samplers)}

    def _stock(self, name: str, wanted: RowRequest) -> None:
        token_rows = max(0, wanted.token_rows - len(self._tokens[name]))
        span_rows = max(0, wanted.span_rows - len(self._rows[name]))
        if not token_rows and not span_rows:
            return
        try:
            sample = self.samplers[name].draw(replace(wanted, token_rows=token_rows, span_rows=span_rows))
        except OutOfText as error:
            raise OutOfText(f"Domain {name}: {error}" if name else str(error)) from None
        self._rows[name] += [replace(row, domain=name) for row in sample.rows]
        self._tokens[name] += list(sample.tokens)
