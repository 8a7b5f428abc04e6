"""The validator's loop: draw text, ask a sample of peers, update the scoreboard, report, publish."""

import asyncio
import dataclasses
import json
import time
from collections.abc import Callable, Mapping, Sequence

from loguru import logger

from neurons.config.validator import ValidatorSettings
from neurons.corpus.supply import Finished, Supply
from neurons.presence import Presence, attempt
from neurons.validator import scoreboard
from neurons.validator.challenges import draw_challenges
from neurons.validator.examiner import Challenge, Examiner
from neurons.validator.metrics import ValidatorMetrics
from neurons.validator.outcome import Failure, Outcome
from neurons.validator.report import Report, build_report, weights
from neurons.validator.sampler import CONTENDER_SHARE, Sampler
from neurons.validator.saved import REPORT_FILE, state_folder
from neurons.validator.summary import encode, summarise
from neurons.validator.table import corpus_line
from protocol.endpoint import Endpoint
from protocol.errors import FailureKind
from protocol.registry.records import MAX_WEIGHTS
from protocol.storage import write_atomic
from utils.log import many

IDLE_SECONDS = 1  # the least time for a step with nobody to ask


class Validator:
    def __init__(
        self,
        settings: ValidatorSettings,
        presence: Presence,
        board: scoreboard.Scoreboard,
        supply: Supply,
        examiner: Examiner,
        metrics: ValidatorMetrics,
        viewers: Sequence[Callable[[Report], None]] = (),
    ) -> None:
        self._settings = settings
        self._presence = presence
        self._board = board
        self._supply = supply
        self._examiner = examiner
        self._metrics = metrics
        self._viewers = [metrics.show, *viewers]
        self._sampler = Sampler(settings.dataset.seed)
        self._folder = state_folder(presence.hotkey.address)
        self._first_step = board.step + 1
        self._report: Report | None = None
        self._published = False

    async def run(self) -> None:
        neuron, hotkey, membership = self._settings.neuron, self._presence.hotkey, self._presence.membership
        async with self._presence.announced(lambda: membership.announce_validator(hotkey)):
            logger.info(
                f"Validator ready: hotkey {hotkey.address}, rule {neuron.rule}, asking {neuron.synapses}"
            )
            steps = 0
            try:
                while True:
                    began = time.monotonic()
                    report = await self.step()
                    if (steps := steps + 1) == neuron.max_steps:
                        break
                    if not self._published or report["step"] % neuron.epoch_steps == 0:
                        await self.publish()
                    least = max(neuron.step_seconds, 0 if self._board.registered else IDLE_SECONDS)
                    await asyncio.sleep(began + least - time.monotonic())
            except Finished:
                logger.info("The text has been sent --dataset.max_epochs times")
            finally:
                await self.publish()
                await self._examiner.close()
                text = corpus_line(dataclasses.asdict(self._supply.stats()))
                logger.info(f"Validator stopped after {many(steps, 'step')}. {text}")

    async def step(self) -> Report:
        servers = {server.hotkey: server for server in (await self._presence.refresh()).servers}
        asked = self._sample(set(servers))
        challenges = await draw_challenges(self._supply, self._settings, len(asked)) if asked else []
        endpoints = [servers[hotkey].endpoint for hotkey in asked]
        outcomes = await asyncio.gather(*map(self._examine, endpoints, challenges))
        # Nothing is awaited from here to the save, so a stop never leaves half a step on the scoreboard.
        self._board.begin_step(servers.values())
        self._score(dict(zip(asked, outcomes, strict=True)))
        if challenges:
            self._metrics.count(outcomes, challenges[0].query.synapses if challenges[0].query else [])
        report = self._save()
        for show in self._viewers:
            show(report)
        await self._examiner.declarations.trim()
        return report

    def _sample(self, hotkeys: set[str]) -> list[str]:
        count = self._settings.nucleus.topk
        seats = count // CONTENDER_SHARE if self._settings.neuron.rule == "stream" else 0
        return self._sampler.draw(hotkeys, count, self._board.stream.contenders(hotkeys, seats))

    async def _examine(self, endpoint: Endpoint, challenge: Challenge) -> Outcome:
        if not self._presence.membership.may_dial(endpoint.address):
            detail = f"{endpoint.address} is not an address that this network allows"
            return challenge.missed(Failure(FailureKind.UNREACHABLE.value, detail))
        with self._metrics.in_flight.track_inprogress():
            return await self._examiner.examine(endpoint, challenge)

    def _score(self, outcomes: Mapping[str, Outcome]) -> None:
        board, settings = self._board, self._settings
        if settings.losses:
            board.next.update(outcomes, settings.losses)
        if settings.neuron.asks("stream"):
            board.stream.update(outcomes, board.registered, settings.stream.suspect_ratio)
        ruling = board.stream.peers if settings.neuron.rule == "stream" else board.next.peers
        board.count({hotkey: ruling[hotkey].failure for hotkey in outcomes})

    def _save(self) -> Report:
        settings = self._settings
        scoreboard.save(self._board, self._folder)
        self._report = build_report(
            self._board,
            settings.neuron,
            self._first_step,
            validator=self._presence.hotkey.address,
            network=self._presence.membership.id,
            timeout=settings.stream.timeout
            if settings.neuron.rule == "stream"
            else settings.dendrite.timeout,
            corpus=dataclasses.asdict(self._supply.stats()),
        )
        data = json.dumps(self._report, allow_nan=False).encode()
        for path in filter(None, [self._folder / REPORT_FILE, settings.report.path]):
            write_atomic(path, data)
        return self._report

    async def publish(self) -> None:
        shares = weights(self._board, self._settings.neuron)
        earners = sorted((key for key in shares if shares[key]), key=shares.__getitem__, reverse=True)
        if self._report and earners:
            given = {hotkey: shares[hotkey] for hotkey in earners[:MAX_WEIGHTS]}
            membership, hotkey = self._presence.membership, self._presence.hotkey
            summary = encode(summarise(self._report))
            self._published = await attempt(
                "publish weights", lambda: membership.publish_weights(hotkey, given, summary)
            )
