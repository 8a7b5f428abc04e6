"""A comparison's rows: a pool of unsent ones for each domain, which are spent only as they are dealt."""

from dataclasses import replace

from neurons.sampling.rows import Row, RowRequest
from neurons.sampling.sampler import Sampler

POOL_ROWS, POOL_BYTES = 4_096, 64 << 20


class Pools:
    def __init__(self, sampler: Sampler, context_bytes: int, span_bytes: int) -> None:
        rows = min(POOL_ROWS, POOL_BYTES // (context_bytes + span_bytes))
        self._supplies, self._request = sampler.domains, RowRequest(0, 0, rows, context_bytes, span_bytes)
        self.rows = {name: supply.pool(self._request) for name, supply in self._supplies.items()}

    @property
    def domains(self) -> list[str]:
        """Those that have not run out."""
        return [name for name, rows in self.rows.items() if rows]

    def deal(self, count: int, room: int) -> list[Row]:
        """About `count` rows, as many of each domain, and of at most `room` bytes in all."""
        dealt: list[Row] = []
        while not dealt and (taken := self._take(count, room)):
            for name, rows in taken.items():
                dealt += [replace(row, domain=name) for row in self._supplies[name].spend(rows)]
                self.rows[name] = self.rows[name] or self._supplies[name].pool(self._request)
        return dealt

    def _take(self, count: int, room: int) -> dict[str, list[Row]]:
        taken: dict[str, list[Row]] = {}
        for _ in range(max(1, count // max(1, len(self.domains)))):
            if (room := room - sum(self.rows[name][-1].size for name in self.domains)) < 0:
                break
            for name in self.domains:
                taken.setdefault(name, []).append(self.rows[name].pop())
        return taken
