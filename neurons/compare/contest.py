"""One comparison from its settings: open the text, admit the entrants, fix the terms, and run the referee."""

import asyncio
import contextlib
import datetime
import secrets
import tempfile
import threading
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from loguru import logger

from neurons.compare.dealer import Dealer
from neurons.compare.referee import Contestant, Referee
from neurons.compare.remote import enter_server, parse_endpoint
from neurons.compare.result import Result, Stop, Terms, names_apart
from neurons.compare.wording import progress
from neurons.config.common import Compute, Wallet
from neurons.config.compare import CompareSettings
from neurons.engine.worker import Worker
from neurons.model.loading import load_model
from neurons.node.wallet import open_hotkey
from protocol.endpoint import Endpoint, is_loopback, split_address
from protocol.errors import InputError
from protocol.identity import Hotkey
from protocol.storage import home
from utils.log import many

T = TypeVar("T")


def run_comparison(settings: CompareSettings) -> Result:
    """Once the challenges have begun, Ctrl-C gives the result of those that are done."""
    endpoints = [parse_endpoint(entrant) for entrant in settings.entrants]
    hotkey, kept = open_hotkey(settings.wallet), home() / "comparisons"
    with contextlib.ExitStack() as stack:
        if any(endpoints):
            folder = kept
            stack.callback(_wait_for_turn(kept).release)
        else:  # text that never leaves the machine is not spent
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        dealer = stack.enter_context(Dealer(settings, folder))
        worker = Worker()
        stack.callback(worker.stop)
        loop = stack.enter_context(_BackgroundLoop())
        # Servers come first, so that a refusal is heard before any model has been loaded.
        servers = iter(loop.run(_enter_servers(list(filter(None, endpoints)), hotkey, settings, loop.stack)))
        entrants = [
            next(servers) if endpoint else _enter_model(name, settings.neuron, worker)
            for name, endpoint in zip(settings.entrants, endpoints, strict=True)
        ]
        for entrant, name in zip(entrants, names_apart([each.party for each in entrants]), strict=True):
            entrant.party = entrant.party.model_copy(update={"name": name})
        referee = Referee(_terms(settings, hotkey, entrants), entrants, dealer)
        logger.info(f"Comparing {many(len(entrants), 'entrant')}. Ctrl-C gives the result so far")
        stopped: Stop = "interrupted"
        # Around the closing too, so that a second Ctrl-C does not lose the result.
        with contextlib.suppress(KeyboardInterrupt), stack.pop_all():
            stopped = loop.run(referee.run(_show))
    result = referee.signed_result(stopped, hotkey)
    if any(endpoints) and result.rows:
        _keep_copy(result, kept / f"{result.id[:16]}.json")
    return result


def _wait_for_turn(folder: Path) -> FileLock:
    """Two comparisons that drew at once could each send the same row."""
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info(f"Waiting for another comparison, which is using the record of sent text in {folder}")
        lock.acquire()
    return lock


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
        signing = "" if party.signs else "; it is too old to sign the result"
        logger.info(f"{party.address} is {party.model}, hotkey {party.hotkey}{signing}")
        if not endpoint.hotkey and not is_loopback(split_address(endpoint.address)[0]):
            logger.warning(
                f"Whoever answers at {party.address} is sent your text. "
                "To be sure of who that is, write it as HOTKEY@HOST:PORT."
            )
    return list(servers.values())


def _enter_model(name: str, compute: Compute, worker: Worker) -> Contestant:
    model = load_model(name, compute)
    from neurons.compare.local import LocalEntrant  # servers alone need no torch

    return LocalEntrant(name, model, worker)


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
