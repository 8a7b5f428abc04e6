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
        domains = self.domains
        for name in domains:
            rows, own_room = list[Row](), room // len(domains)
            while taken := self._take(name, max(1, count // len(domains)) - len(rows), own_room):
                rows += (sent := self._supplies[name].spend(taken))
                own_room -= sum(row.size for row in sent)
                self.rows[name] = self.rows[name] or self._supplies[name].pool(self._request)
            dealt += [replace(row, domain=name) for row in rows]
        return dealt

    def _take(self, name: str, count: int, room: int) -> list[Row]:
        pool, taken = self.rows[name], list[Row]()
        while pool and len(taken) < count and (room := room - pool[-1].size) >= 0:
            taken.append(pool.pop())
        return taken
