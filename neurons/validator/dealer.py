"""A step's peers and their challenges, and the pace at which they use up the text."""

import asyncio
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from neurons.config.validator import FIRST_STEPS, SELDOM, ValidatorSettings
from neurons.node.membership import Heartbeat
from neurons.sampling.filling import RowRequest
from neurons.sampling.sampler import Sampler, Stock
from neurons.sampling.supply import OutOfText
from neurons.scoring.examiner import Challenge, deal_challenges
from neurons.scoring.outcome import Failure, Outcome
from neurons.validator import scoreboard
from neurons.validator.rules import Rule
from protocol.errors import FailureKind
from protocol.network.metagraph import Metagraph, Neuron
from utils.log import duration, many

WAIT_SECONDS = 2
DAY_SECONDS = 86_400


@dataclass(frozen=True)
class Deal:
    """What a step asks, all by hotkey."""

    servers: dict[str, Neuron]  # every one that this validator may ask
    challenges: dict[str, Challenge]
    barred: dict[str, Outcome]  # those whose turn it was, but whose address may not be dialled


class Dealer:
    def __init__(self, rule: Rule, heartbeat: Heartbeat, corpus: Sampler, folder: Path) -> None:
        self._rule, self._heartbeat, self._corpus, self._folder = rule, heartbeat, corpus, folder
        self._settings = rule.settings
        self._sampler = PeerSampler(rule.settings.dataset.seed)

    def introduce(self) -> None:
        """Say at start-up what may be wrong with the servers and the text."""
        servers = self._allowed(self._heartbeat.metagraph)
        for hotkey in sorted(set(self._settings.neuron.allow) - servers.keys()):
            logger.warning(f"{hotkey} of --neuron.allow is no registered server. It is asked once it is one.")
        expected = len(set(self._settings.neuron.allow) or servers)
        logger.info(text_forecast(self._settings, self._corpus.supplies(), expected))

    async def deal(self) -> Deal:
        """Waits for text if it must, and then asks the servers that there are by then."""
        warned = ""
        while True:
            servers = self._allowed(await self._heartbeat.refresh())
            try:
                return await self._deal(servers)
            except OutOfText as error:
                if str(error) != warned:
                    logger.warning(warned := str(error))
                await asyncio.sleep(WAIT_SECONDS)

    def _allowed(self, metagraph: Metagraph) -> dict[str, Neuron]:
        allows = self._settings.neuron.allows
        return {server.hotkey: server for server in metagraph.servers if allows(server.hotkey)}

    async def _deal(self, servers: Mapping[str, Neuron]) -> Deal:
        rule, asked, barred = self._rule, {}, {}
        for hotkey in self._sampler.draw(servers, self._settings.nucleus.topk, rule.favoured(set(servers))):
            address = servers[hotkey].endpoint.address
            if self._heartbeat.membership.may_dial(address):
                asked[hotkey] = rule.synapses(hotkey)
            else:
                detail = f"{address} is not an address that this network allows"
                barred[hotkey] = rule.synapses(hotkey).missed(Failure(FailureKind.UNREACHABLE.value, detail))
        challenges = await deal_challenges(self._corpus, self._settings, list(asked.values()))
        if challenges:
            self._follow_text()
        return Deal(dict(servers), dict(zip(asked, challenges, strict=True)), barred)

    def _follow_text(self) -> None:
        board, samplers = self._rule.board, self._corpus.domains
        replaced = [sampler.was_replaced() for sampler in samplers.values()]
        if (any(replaced) or board.domains != sorted(samplers)) and board.use_text(sorted(samplers)):
            scoreboard.save(board, self._folder)  # at once, since the record of sent text has moved on
            logger.warning(
                "The scores so far come from other text, so every peer's losses start again. "
                "The title and the peers' records stay."
            )


class PeerSampler:
    """A shuffled deck of peers, so that each is asked once before any is asked twice.

    A newcomer waits for the next deck. Put into this one, a stream of new keys would keep it from ending.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._random = random.Random(seed)
        self._deck: list[str] = []

    def draw(self, hotkeys: Collection[str], count: int, favoured: Sequence[str] = ()) -> list[str]:
        """Up to `count` of `hotkeys`: all of `favoured`, and the rest from the deck."""
        if len(hotkeys) <= count:
            return sorted(hotkeys)
        self._deck = [hotkey for hotkey in self._deck if hotkey in hotkeys]
        drawn = list(favoured)
        while len(drawn) < count:
            if not self._deck:
                others = sorted(set(hotkeys) - set(drawn))
                self._deck = drawn + self._random.sample(others, len(others))
            if (hotkey := self._deck.pop()) not in drawn:
                drawn.append(hotkey)
        return drawn


def text_forecast(settings: ValidatorSettings, supplies: Mapping[str, Stock], servers: int) -> str:
    """In words. The smallest domain ends first, since rows are dealt evenly."""
    peers = min(servers, settings.nucleus.topk) or settings.nucleus.topk
    name = min(supplies, key=supplies.__getitem__)
    steps = _steps(settings, supplies[name].left * len(supplies), peers)
    text = f"The unsent text of domain {name}" if name else "The unsent text"
    lasts = f"{text} lasts about {many(steps, 'step')} of {many(peers, 'peer')}"
    seconds, days = settings.neuron.step_seconds, settings.dataset.days
    if days:
        pace = max(seconds, days * DAY_SECONDS / max(1, steps))
        return f"{lasts}. For --dataset.days {days:g}, that is a step every {duration(pace)}."
    at_pace = f", or {duration(steps * seconds)} at {seconds:g} s a step" if seconds else ""
    return f"{lasts}{at_pace}. --dataset.days N paces the steps so that it lasts N days."


def _steps(settings: ValidatorSettings, size: int, peers: int) -> int:
    request = RowRequest.for_step(settings, peers)
    stream = request.span_rows * request.passage_bytes
    forward, every = request.size - stream, request.size
    if settings.neuron.asks_every_step or size < FIRST_STEPS * every:
        return size // every
    ranking = stream if settings.neuron.ranking_synapse == "stream" else forward
    return FIRST_STEPS + int((size - FIRST_STEPS * every) / (ranking + (every - ranking) / SELDOM))


class Pacer:
    """Spreads the unsent text over some days, which start again whenever it grows."""

    def __init__(self, days: float | None, supplies: Mapping[str, Stock]) -> None:
        self._seconds = (days or 0) * DAY_SECONDS
        self._supplies = supplies
        self._ends: dict[str, float] = {}

    def step_seconds(self, supplies: Mapping[str, Stock], began: float) -> float:
        """The least time for a step that began then: its share of the text, as a share of the time left."""
        least = 0.0
        for name, now in supplies.items():
            before = self._supplies[name]
            if name not in self._ends or now.left >= before.left:  # or stays, while no server is asked
                self._ends[name] = began + self._seconds
            if used := now.drawn - before.drawn:
                least = max(least, (self._ends[name] - began) * used / (used + now.left))
        self._supplies = supplies
        return least
