"""One comparison from its settings: open the text, admit the entrants, fix the terms, and run the referee."""

import asyncio
import contextlib
import datetime
import secrets
import threading
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

from loguru import logger

from neurons.compare.entrants import LocalEntrant, enter_server, parse_endpoint
from neurons.compare.referee import Contestant, Referee
from neurons.compare.result import Result, names_apart
from neurons.config.common import Wallet
from neurons.config.compare import MAX_DOMAINS, CompareSettings
from neurons.engine.worker import Worker
from neurons.model.loading import load_model
from neurons.node.wallet import open_hotkey
from neurons.report.comparison import METHOD, Stop, Terms
from neurons.sampling.cuts import NEAR_BYTES
from neurons.sampling.pools import Pools
from neurons.sampling.sampler import Sampler
from neurons.scoring.paired import LEAST_DOMAIN_ROWS, LEAST_ROWS
from neurons.views.comparison.wording import progress
from protocol.endpoint import Endpoint
from protocol.errors import InputError
from protocol.identity import Hotkey
from protocol.storage import home
from protocol.synapse import MAX_CONTEXT_BYTES
from utils.log import many

T = TypeVar("T")


def run_comparison(settings: CompareSettings) -> Result:
    """Once the challenges have begun, Ctrl-C gives the result of those that are done."""
    endpoints = [parse_endpoint(entrant) for entrant in settings.entrants]
    hotkey = open_hotkey(settings.wallet)
    with contextlib.ExitStack() as stack:
        pools = _open_text(settings, stack, spends=any(endpoints))
        worker = Worker()
        stack.callback(worker.stop)
        loop = stack.enter_context(_BackgroundLoop())
        # Servers come first, so that a refusal is heard before any model has been loaded.
        servers = iter(loop.run(_enter_servers(list(filter(None, endpoints)), hotkey, settings, loop.stack)))
        entrants = [
            next(servers) if endpoint else LocalEntrant(name, load_model(name, settings.neuron), worker)
            for name, endpoint in zip(settings.entrants, endpoints, strict=True)
        ]
        for entrant, name in zip(entrants, names_apart([each.party for each in entrants]), strict=True):
            entrant.party = entrant.party.model_copy(update={"name": name})
        referee = Referee(_terms(settings, hotkey, entrants), entrants, pools, settings.stream.challenge_rows)
        logger.info(f"Comparing {many(len(entrants), 'entrant')}. Ctrl-C gives the result so far")
        stopped: Stop = "interrupted"
        # Around the closing too, so that a second Ctrl-C does not lose the result.
        with contextlib.suppress(KeyboardInterrupt), stack.pop_all():
            stopped = loop.run(referee.run(_show))
    result = referee.signed_result(stopped, hotkey)
    if any(endpoints) and result.rows:
        _keep_copy(result, home() / "comparisons" / f"{result.id[:16]}.json")
    return result


def _open_text(settings: CompareSettings, stack: contextlib.ExitStack, *, spends: bool) -> Pools:
    """Text that never leaves the machine is not spent."""
    dataset, stream = settings.dataset, settings.stream
    if not dataset.reuse:
        dataset.require_private("the verdict")
    if len(dataset.domains) > MAX_DOMAINS:
        raise InputError(
            f"--dataset.domains names {len(dataset.domains):,} domains; the limit is {MAX_DOMAINS}."
        )
    sampler = stack.enter_context(Sampler(dataset, spends=spends, reuse=dataset.reuse))
    pools = Pools(sampler, min(stream.context_bytes, MAX_CONTEXT_BYTES - NEAR_BYTES), stream.span_bytes)
    needs = [
        (f" in the domain {name}", len(rows), LEAST_DOMAIN_ROWS) for name, rows in pools.rows.items() if name
    ]
    for where, rows, least in [*needs, ("", sum(map(len, pools.rows.values())), LEAST_ROWS)]:
        if rows < least:
            spent = " What a server has been sent is never sent again without --dataset.reuse." * (
                spends and not dataset.reuse
            )
            raise InputError(
                f"too little text{where}: {many(rows, 'row')}, and a verdict needs {least}.{spent} "
                "Give more text, or a smaller --stream.span_bytes."
            )
    if (limit := settings.compare.max_bytes) < (
        least := sum(row.size for rows in pools.rows.values() for row in rows[-2:])
    ):
        raise InputError(f"--compare.max_bytes {limit} is too little for any figure, which needs {least}.")
    return pools


def _keep_copy(result: Result, path: Path) -> None:
    """Its text is spent, so it cannot be had again."""
    try:
        result.save(path)
    except OSError as error:
        logger.warning(f"No copy of the result is kept: {error}")
    else:
        logger.info(f"A copy of the result is kept as {path}")


def _show(standing: Result) -> None:
    for line in progress(standing):
        logger.info(line)


async def _enter_servers(
    endpoints: list[Endpoint], hotkey: Hotkey, settings: CompareSettings, stack: contextlib.AsyncExitStack
) -> list[Contestant]:
    servers: dict[str | None, Contestant] = {}
    held = _held_hotkeys(settings.wallet)
    for endpoint in endpoints:
        server = await stack.enter_async_context(enter_server(endpoint, hotkey, settings.stream.timeout))
        party = server.party = server.party.model_copy(update={"key_held": server.party.hotkey in held})
        if twin := servers.get(party.hotkey):
            raise InputError(
                f"{twin.party.address} and {party.address} are one server, which may see a row only once."
            )
        servers[party.hotkey] = server
        logger.info(f"{party.address} is {party.model}, hotkey {party.hotkey}")
    return list(servers.values())


def _held_hotkeys(wallet: Wallet) -> set[str]:
    held = set()
    for wallets in {wallet.folder.parent.parent, home() / "wallets"}:
        for path in wallets.glob("*/hotkeys/*"):
            with contextlib.suppress(InputError):
                held.add(Hotkey.load(path).address)
    return held


def _terms(settings: CompareSettings, hotkey: Hotkey, entrants: Sequence[Contestant]) -> Terms:
    return Terms(
        referee=hotkey.address,
        began=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        nonce=secrets.token_hex(16),
        entrants=[entrant.party for entrant in entrants],
        domains=list(filter(None, settings.dataset.by_domain())),
        context_bytes=settings.stream.context_bytes,
        span_bytes=settings.stream.span_bytes,
        method=METHOD,
        reused_text=settings.dataset.reuse,
        public_text=not (settings.dataset.path or settings.dataset.domains),
        **settings.compare.model_dump(),
    )


class _BackgroundLoop:
    """An event loop on its own thread: a notebook's is already running, and Ctrl-C stays with the caller."""

    def __enter__(self) -> "_BackgroundLoop":
        self.stack = contextlib.AsyncExitStack()  # closed on the loop, at the end
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def __exit__(self, *_: object) -> None:
        try:
            self.run(self.stack.aclose())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def _serve(self) -> None:
        with self._runner:
            self._loop.run_forever()
