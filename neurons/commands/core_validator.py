"""core_validator, and logitnet localnet, which runs one beside its servers."""

import contextlib
import math
from typing import Any, ClassVar

from loguru import logger
from pydantic import Field

from neurons.config.common import DEFAULT_HOTKEY, Compute
from neurons.config.validator import ValidatorSettings
from neurons.localnet import cores, run_localnet
from neurons.node.membership import Heartbeat, join
from neurons.node.wallet import claim_hotkey
from protocol.storage import require_writable
from utils.lifecycle import run_until_stopped
from utils.settings import to_flags

CORES_FOR_A_TIMEOUT = 2  # the default timeouts suit a server that has this many to itself


class CoreValidator(ValidatorSettings):
    """Score the servers, show the ranked table, and publish weights."""

    def run(self) -> None:
        from neurons.report.folder import state_folder
        from neurons.report.history import History
        from neurons.sampling.sampler import Sampler
        from neurons.scoring.examiner import Examiner
        from neurons.scoring.reference import load_reference
        from neurons.validator import scoreboard
        from neurons.validator.loop import Validator
        from neurons.validator.metrics import ValidatorMetrics
        from neurons.views import table
        from protocol.rpc.dendrite import Dendrite
        from utils.metrics import serve_metrics

        self.check()
        with contextlib.ExitStack() as stack:
            hotkey = stack.enter_context(claim_hotkey(self.wallet, DEFAULT_HOTKEY))
            membership = stack.enter_context(join(self.registry, self.network))
            metrics = ValidatorMetrics(serve_metrics(self.prometheus.ip, self.prometheus.port))
            folder = state_folder(hotkey.address)
            history = History(folder)
            history.check()
            if self.dashboard.port is not None:
                from neurons.views.dashboard.server import serve_dashboard

                stack.enter_context(serve_dashboard(self.dashboard, lambda: folder))
            reuse = self.dataset.reuse or not membership.chartered
            corpus = stack.enter_context(Sampler(self.dataset, folder, reuse=reuse))
            reference = (
                load_reference(self.stream.reference, self.neuron) if self.neuron.asks("stream") else None
            )
            board = scoreboard.load(folder, restart=self.neuron.restart)
            if reference and board.stream.use_reference(self.stream.reference):
                logger.warning("The reference model has changed, so every peer's bits per byte start again")
            dendrite = Dendrite(hotkey, network=membership.id, timeout=self.dendrite.timeout)
            examiner = Examiner(dendrite, reference, self.stream.timeout)
            viewers = [history.record, stack.enter_context(table.display(self.table.columns == "all"))]
            heartbeat = Heartbeat(membership, hotkey)
            run_until_stopped(Validator(self, heartbeat, board, corpus, examiner, metrics, viewers).run())

    def check(self) -> None:
        """Refuse now what would spoil the first step."""
        self.require_acceptable()
        require_writable("--report.path", self.report.path)
        if self.network.charter and not self.dataset.reuse:
            self.dataset.require_private("the weights that this network is given")


class Localnet(CoreValidator):
    """Run one server for each model, and a validator, on loopback.

    It takes every flag of core_validator.
    """

    positionals: ClassVar = {"MODEL": "models"}

    models: list[str] = Field(default=["HuggingFaceTB/SmolLM2-135M", "gpt2", "distilgpt2"], min_length=1)
    """Each is whatever core_server takes as its MODEL."""

    def run(self) -> int:  # type: ignore[override]
        from neurons.corpus.corpus import open_corpus

        # Mistakes in these would otherwise show only once every model has loaded.
        self.check()
        for domain in self.dataset.by_domain().values():
            open_corpus(domain)
        given = self.model_dump(exclude_unset=True, by_alias=True, exclude={"models"})
        crowding = math.ceil(max(1, CORES_FOR_A_TIMEOUT * len(self.models) / cores()))
        given["neuron"].setdefault("step_seconds", 0)
        given["dendrite"].setdefault("timeout", self.dendrite.timeout * crowding)
        given["stream"].setdefault("timeout", self.stream.timeout * crowding)
        shared: dict[str, Any] = {
            "neuron": {key: value for key, value in given["neuron"].items() if key in Compute.model_fields},
            "wallet": {key: value for key, value in given["wallet"].items() if key != "hotkey"},
            "registry": {key: value for key, value in given["registry"].items() if key != "port"},
            "network": given["network"],
            "logging": given["logging"],
        }
        return run_localnet(self.models, to_flags(shared), to_flags(given), verbose=self.logging.debug)
