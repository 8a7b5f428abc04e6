"""One comparison from its settings: open the text, admit the entrants, fix the terms, and run the referee."""

import asyncio
import contextlib
import datetime
import secrets
import threading
from collections import Counter
from collections.abc import Coroutine, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from loguru import logger

from neurons.compare.entrants import Contestant, LocalEntrant, RemoteEntrant, enter_server, is_server
from neurons.compare.pace import Pace
from neurons.compare.referee import Keep, Referee
from neurons.compare.result import Result, names_apart
from neurons.config.caller import parse_server
from neurons.config.common import Wallet
from neurons.config.compare import MAX_DOMAINS, MAX_ENTRANTS, CompareSettings
from neurons.corpus.corpus import Corpus
from neurons.corpus.questions import holds_questions, load_questions
from neurons.corpus.sources import list_sources
from neurons.engine.worker import Worker
from neurons.model.loading import load_model
from neurons.model.names import local_path, split_class
from neurons.node.wallet import open_hotkey
from neurons.report.comparison import METHOD, PoolTerms, QuizTerms, Source, Stop, Terms
from neurons.report.details import Detail
from neurons.report.standings import Measure
from neurons.sampling.filling import RowRequest
from neurons.sampling.pools import Pool, Pools, QuestionPool, Spending, distinct
from neurons.sampling.row import Row
from neurons.sampling.sampler import Sampler
from neurons.sampling.state import Record
from neurons.scoring.paired import LEAST_DOMAIN_ROWS, LEAST_ROWS
from neurons.views.comparison.wording import progress
from protocol.errors import InputError, InputErrors
from protocol.identity import Hotkey
from protocol.storage import home
from protocol.synapse import MAX_CHOICES, MAX_CONTEXT_BYTES
from utils.log import many
from utils.shuffle import seed_or_secret

SPENT = " What a server has been sent is never sent again without --dataset.reuse."

T = TypeVar("T")


def run_comparison(
    settings: CompareSettings, keep: Keep | None = None, *, keeps_costs: bool = False
) -> tuple[Result, list[Detail]]:
    """`keep` is given the result after each challenge. From the first on, Ctrl-C gives the result so far."""
    hotkey, (typed, baseline) = open_hotkey(settings.wallet), _with_baseline(settings)
    spends = any(map(is_server, typed))
    with contextlib.ExitStack() as stack:
        record = Record() if spends else None  # what never leaves the machine is not spent
        if record:
            stack.callback(record.database.close)
        spending = Spending(record, reuse=settings.dataset.reuse)
        by_domain, pool_terms = _open_text(settings, stack, spends=spends)
        questions, quiz_terms = _open_questions(settings, spending)
        pools = Pools(by_domain, spending)
        sample = [row for pool in pools.pools.values() for row in pool.sample]
        worker = Worker()
        stack.callback(worker.stop)
        loop = stack.enter_context(_BackgroundLoop())
        entrants = _admit(typed, settings, hotkey, sample, worker, loop)
        terms = Terms(
            referee=hotkey.address,
            began=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            nonce=secrets.token_hex(16),
            entrants=[entrant.party for entrant in entrants],
            domains=list(filter(None, pool_terms)),
            method=METHOD,
            reused_text=settings.dataset.reuse,
            pools=pool_terms,
            quiz=quiz_terms,
            baseline=None if baseline is None else entrants[baseline].party.name,
            prompt_bytes=settings.stream.prompt_bytes,
            **settings.stream.model_dump(include={"context_bytes", "span_bytes"}),
            **settings.compare.model_dump(exclude={"baseline"}),
        )
        row_bytes = fmean(row.size for row in sample) if sample else 1
        _check_limits(terms, entrants, row_bytes)
        loads = [each.load for each in entrants if isinstance(each, RemoteEntrant)]
        pace = Pace(settings.stream.rows, loads, row_bytes)
        referee = Referee(terms, hotkey, entrants, pools, questions, pace, keeps_costs=keeps_costs)
        copy = home() / "comparisons" / f"{terms.id.hex()[:16]}.json" if spends else None
        logger.info(f"Comparing {many(len(entrants), 'entrant')}. Ctrl-C gives the result so far")
        stopped: Stop = "interrupted"
        # Around the closing too, so that a second Ctrl-C does not lose the result.
        with contextlib.suppress(KeyboardInterrupt), stack.pop_all():
            stopped = loop.run(referee.run(partial(_checkpoint, copy, keep)))
    result, details = referee.outcome(stopped)
    if _keep_copy(result, copy):
        logger.info(f"A copy of the result is kept as {copy}")
    return result, details


def _with_baseline(settings: CompareSettings) -> tuple[list[str], int | None]:
    """The entrants as typed, and the baseline's place among them. One that is not there is added."""

    def identity(entrant: str) -> object:
        path = local_path(entrant)
        return (
            entrant.rpartition("@")[2]
            if is_server(entrant)
            else (path.resolve(), split_class(entrant)[1])
            if path
            else entrant
        )

    typed, baseline = settings.entrants, settings.compare.baseline
    if baseline is None:
        return typed, None
    if identity(baseline) not in map(identity, typed):
        typed = [baseline, *typed]
    if not 2 <= len(typed) <= MAX_ENTRANTS:
        raise InputError(
            f"--compare.baseline needs 1 to {MAX_ENTRANTS - 1} other entrants to hold against it."
        )
    return typed, list(map(identity, typed)).index(identity(baseline))


def _open_text(
    settings: CompareSettings, stack: contextlib.ExitStack, *, spends: bool
) -> tuple[dict[str, Pool], dict[str, PoolTerms]]:
    dataset, stream = settings.dataset, settings.stream
    if settings.mcq and not (dataset.path or dataset.domains):
        return {}, {}
    if not dataset.reuse:
        dataset.require_private("the verdict")
    if len(dataset.domains) > MAX_DOMAINS:
        raise InputError(
            f"--dataset.domains names {len(dataset.domains):,} domains; the limit is {MAX_DOMAINS}."
        )
    supplies = stack.enter_context(Sampler(dataset, spends=spends, reuse=dataset.reuse)).domains
    for path in (source.path for supply in supplies.values() for source in supply.corpus.parts):
        is_asked = settings.mcq and path.resolve().is_relative_to(settings.mcq.resolve())
        if is_asked and holds_questions(path, dataset.encoding, dataset.quotes):
            raise InputError(
                f"{path} is in the text too, which could give its answers away. Keep them apart."
            )
    request = RowRequest(0, 0, 1, stream.context_bytes, stream.span_bytes, prompt_bytes=stream.prompt_bytes)
    pools = {name: Pool(supply, request) for name, supply in supplies.items()}
    needs = [
        (f" in the domain {name}", sum(pool.rows), LEAST_DOMAIN_ROWS) for name, pool in pools.items() if name
    ]
    for where, rows, least in [*needs, ("", sum(sum(pool.rows) for pool in pools.values()), LEAST_ROWS)]:
        if rows < least:
            chats = any(supply.corpus.conversations for supply in supplies.values()) and not dataset.as_text
            advice = (
                "A conversation gives one row, if it has an answer that no other has."
                if chats
                else "Give more text, or a smaller --stream.span_bytes."
            )
            raise InputError(
                f"too little text{where}: {many(rows, 'row')}, and a verdict needs {least}. "
                f"Repeated text counts once.{SPENT * (spends and not dataset.reuse)} {advice}"
            )
    return pools, {
        name: _pool_terms(pool, supplies[name].corpus, dataset.as_text) for name, pool in pools.items()
    }


def _pool_terms(pool: Pool, corpus: Corpus, as_text: bool) -> PoolTerms:
    """A folder's whole path is nobody else's business."""
    sources = [
        Source(
            name=each.name if each.commit else Path(each.name).name or each.name,
            commit=each.commit,
            public=each.public,
        )
        for each in corpus.origins
    ]
    unanswered = 0 if as_text else corpus.unanswered
    return PoolTerms(
        sources=sources,
        rows=pool.rows,
        shares=pool.shares,
        whole=pool.is_whole,
        near_copies=pool.near_copies,
        unanswered=unanswered,
    )


def _open_questions(
    settings: CompareSettings, spending: Spending
) -> tuple[QuestionPool | None, QuizTerms | None]:
    if not (path := settings.mcq):
        return None, None
    questions, (origin,) = load_questions(path, settings.dataset), list_sources(path).origins
    for number, question in enumerate(questions, 1):
        if question.asked.size > MAX_CONTEXT_BYTES or len(question.choices) > MAX_CHOICES:
            raise InputError(
                f"{origin}: question {number:,} has over {MAX_CONTEXT_BYTES:,} bytes or "
                f"{MAX_CHOICES} choices."
            )
    pool = QuestionPool(questions, spending, seed_or_secret(settings.dataset.seed))
    if not pool.questions:
        raise InputError(f"every question of {origin} is spent.{SPENT}")
    if len(pool.questions) < LEAST_ROWS:
        logger.warning(
            "A verdict on accuracy needs {} questions, and {} has {} to ask",
            LEAST_ROWS,
            origin,
            len(pool.questions),
        )
    subjects = dict(sorted(Counter(question.subject for question in pool.questions).items()))
    return pool, QuizTerms(
        source=str(origin) if origin.commit else path.name,
        subjects=subjects,
        repeats=len(questions) - len(distinct(questions)),
    )


def _admit(
    typed: Sequence[str],
    settings: CompareSettings,
    hotkey: Hotkey,
    sample: Sequence[Row],
    worker: Worker,
    loop: "_BackgroundLoop",
) -> list[Contestant]:
    """All are tried, so that one round of mending is enough. Servers go first, being quickest."""
    found: dict[int, Contestant | InputError] = {}

    async def enter(at: int) -> None:
        try:
            server = enter_server(parse_server(typed[at]), hotkey, settings.stream.timeout, sample)
            found[at] = await loop.stack.enter_async_context(server)
        except InputError as error:
            found[at] = error

    async def enter_all() -> None:
        await asyncio.gather(*(enter(at) for at, entrant in enumerate(typed) if is_server(entrant)))

    loop.run(enter_all())
    held, addresses = _held_hotkeys(settings.wallet), dict[str | None, str | None]()
    for at, server in sorted(found.items()):
        if isinstance(server, RemoteEntrant):
            party = server.party = server.party.model_copy(update={"key_held": server.party.hotkey in held})
            if twin := addresses.get(party.hotkey):
                found[at] = InputError(
                    f"{twin} and {party.address} are one server, which may see a row only once."
                )
            else:
                logger.info(f"{party.address} is {party.model}, hotkey {party.hotkey}")
            addresses.setdefault(party.hotkey, party.address)
    for at in (at for at in range(len(typed)) if at not in found):
        try:
            found[at] = LocalEntrant(
                typed[at], load_model(typed[at], settings.neuron), worker, settings.neuron.choices
            )
        except InputError as error:
            found[at] = error if typed[at] in str(error) else InputError(f"{typed[at]}: {error}")
    entrants = [each for _, each in sorted(found.items()) if not isinstance(each, InputError)]
    if errors := [each for _, each in sorted(found.items()) if isinstance(each, InputError)]:
        raise (
            errors[0]
            if len(errors) == 1
            else InputErrors(f"{len(errors)} entrants cannot enter, and no text was sent:", errors)
        )
    for entrant, name in zip(entrants, names_apart([each.party for each in entrants]), strict=True):
        entrant.party = entrant.party.model_copy(update={"name": name})
    return entrants


def _check_limits(terms: Terms, entrants: Sequence[Contestant], row_bytes: float) -> None:
    tightest = min(entrants, key=lambda each: each.allowance)
    room, limit = terms.max_bytes, f"--compare.max_bytes {terms.max_bytes}"
    if tightest.allowance < room:
        room, limit = (
            int(tightest.allowance),
            f"your quota at {tightest.party.name} (its owner's --neuron.quota_bytes)",
        )
    if room < (least := round(2 * len(terms.pools) * row_bytes) or 1):
        raise InputError(f"{limit} is too little for any figure, which needs {least:,} bytes.")
    if terms.has_text and room < (least := round(Measure(terms).least * row_bytes)):
        logger.warning(f"A verdict needs about {least:,} bytes of this text, and {limit} allows {room:,}")


def _checkpoint(copy: Path | None, keep: Keep | None, result: Result, details: list[Detail]) -> None:
    _keep_copy(result, copy)
    try:
        if keep:
            keep(result, details)
    except OSError as error:
        logger.warning(f"The result so far is not saved: {error}")
    for line in progress(result):
        logger.info(line)


def _keep_copy(result: Result, path: Path | None) -> bool:
    """Its text is spent, so it cannot be had again."""
    if not path or not (result.challenges or result.quizzes):
        return False
    try:
        result.save(path)
    except OSError as error:
        logger.warning(f"No copy of the result is kept: {error}")
    return path.exists()


def _held_hotkeys(wallet: Wallet) -> set[str]:
    held = set()
    for wallets in {wallet.folder.parent.parent, home() / "wallets"}:
        for path in wallets.glob("*/hotkeys/*"):
            with contextlib.suppress(InputError):
                held.add(Hotkey.load(path).address)
    return held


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
