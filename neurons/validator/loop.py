"""The validator's loop: draw text, ask a sample of peers, update the scoreboard, report, publish."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from loguru import logger

from neurons.config.validator import ValidatorSettings
from neurons.node.membership import Heartbeat, attempt
from neurons.report.folder import REPORT_FILE, state_folder
from neurons.report.report import Report
from neurons.report.summary import encode, summarise
from neurons.sampling.sampler import Sampler
from neurons.sampling.supply import Finished
from neurons.scoring.examiner import Examiner
from neurons.scoring.outcome import Outcome
from neurons.validator import scoreboard
from neurons.validator.dealer import Deal, Dealer, Pacer
from neurons.validator.metrics import ValidatorMetrics
from neurons.validator.reporting import build_report
from neurons.validator.rules import RULES
from neurons.validator.title import Replay
from protocol.network.records import MAX_WEIGHTS
from protocol.storage import write_atomic
from utils.log import many

IDLE_SECONDS = 1  # the least time for a step with nobody to ask
LONG_SECONDS = 600  # in a longer pause, weights are published this often, so that they never go stale


class Validator:
    def __init__(
        self,
        settings: ValidatorSettings,
        heartbeat: Heartbeat,
        board: scoreboard.Scoreboard,
        corpus: Sampler,
        examiner: Examiner,
        metrics: ValidatorMetrics,
        viewers: Sequence[Callable[[Report], None]] = (),
    ) -> None:
        self._settings = settings
        self._heartbeat = heartbeat
        self._board = board
        self._rule = RULES[settings.neuron.rule](board, settings)
        self._corpus = corpus
        self._examiner = examiner
        self._metrics = metrics
        self._viewers = [metrics.show, *viewers]
        self._folder = state_folder(heartbeat.hotkey.address)
        self._dealer = Dealer(self._rule, heartbeat, corpus, self._folder)
        self._report: Report | None = None
        self._published = False

    async def run(self) -> None:
        neuron, hotkey, membership = self._settings.neuron, self._heartbeat.hotkey, self._heartbeat.membership
        async with self._heartbeat.announced(lambda: membership.announce_validator(hotkey)):
            self._dealer.introduce()
            logger.info(
                f"Validator ready: hotkey {hotkey.address}, rule {neuron.rule}, asking {neuron.synapses}"
            )
            steps, pacer = 0, Pacer(self._settings.dataset.days, self._corpus.supplies())
            try:
                while True:
                    began = time.monotonic()
                    report = await self.step()
                    if (steps := steps + 1) == neuron.max_steps:
                        break
                    paced = pacer.step_seconds(self._corpus.supplies(), began)
                    least = max(neuron.step_seconds, paced, 0 if self._board.registered else IDLE_SECONDS)
                    if not self._published or report.step % neuron.epoch_steps == 0 or least > LONG_SECONDS:
                        await self.publish()
                    await self._pause(began + least)
            except Finished:
                logger.info("The text has been sent --dataset.max_epochs times")
            finally:
                await self.publish()
                await self._examiner.close()
                logger.info(f"Validator stopped after {many(steps, 'step')}. {self._corpus.stats()}")

    async def _pause(self, until: float) -> None:
        while until - time.monotonic() > LONG_SECONDS:
            await asyncio.sleep(LONG_SECONDS)
            await self.publish()
        await asyncio.sleep(until - time.monotonic())

    async def step(self) -> Report:
        deal = await self._dealer.deal()
        exams = {hotkey: asyncio.ensure_future(self._examine(deal, hotkey)) for hotkey in deal.challenges}
        _, replay = await asyncio.gather(asyncio.gather(*exams.values()), self._replay(deal, exams))
        outcomes = {hotkey: exam.result() for hotkey, exam in exams.items()} | deal.barred
        # Nothing is awaited from here to the save, so a stop never leaves half a step on the scoreboard.
        self._board.begin_step(deal.servers.values())
        self._rule.update(outcomes, replay)
        for outcome in [*outcomes.values(), *([replay.outcome] if replay else [])]:
            self._metrics.count(outcome, self._settings.forward_synapses)
        report = self._save()
        for show in self._viewers:
            show(report)
        await self._examiner.vocabularies.trim()
        return report

    async def _examine(self, deal: Deal, hotkey: str) -> Outcome:
        with self._metrics.in_flight.track_inprogress():
            return await self._examiner.examine(deal.servers[hotkey].endpoint, deal.challenges[hotkey])

    async def _replay(self, deal: Deal, exams: Mapping[str, Awaitable[Outcome]]) -> Replay | None:
        """Put the champion's rows to the challenger, once both have finished their own."""
        duel = self._rule.title.duel
        if not duel or duel.champion not in exams or duel.challenger not in deal.servers:
            return None
        endpoint, answered = deal.servers[duel.challenger].endpoint, (await exams[duel.champion]).answered
        if not answered or not answered.rows or not self._heartbeat.membership.may_dial(endpoint.address):
            return None
        if duel.challenger in exams:
            await exams[duel.challenger]
        return Replay(answered.bits, await self._examiner.replay(endpoint, answered.rows))

    def _save(self) -> Report:
        scoreboard.save(self._board, self._folder)
        facts = {"validator": self._heartbeat.hotkey.address, "network": self._heartbeat.membership.id}
        self._report = build_report(self._rule, corpus=self._corpus.stats(), **facts)
        for path in filter(None, [self._folder / REPORT_FILE, self._settings.report.path]):
            write_atomic(path, json.dumps(self._report.as_json()).encode())
        return self._report

    async def publish(self) -> None:
        """Where nobody earns, nothing is published, unless earlier weights still pay a server."""
        shares = self._rule.weights()
        earners = sorted((key for key in shares if shares[key]), key=shares.__getitem__, reverse=True)
        if self._report and (earners or await self._pays_a_server()):
            given = {hotkey: shares[hotkey] for hotkey in earners[:MAX_WEIGHTS]}
            membership, hotkey = self._heartbeat.membership, self._heartbeat.hotkey
            summary = encode(summarise(self._report))
            sent = await attempt(
                "publish weights", lambda: membership.publish_weights(hotkey, given, summary)
            )
            self._published = sent and bool(earners)

    async def _pays_a_server(self) -> bool:
        metagraph = await self._heartbeat.refresh()
        record = metagraph.weights.get(self._heartbeat.hotkey.address)
        return bool(record and any(record.weights.get(server.hotkey) for server in metagraph.servers))
