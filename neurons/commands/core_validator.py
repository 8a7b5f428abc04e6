"""core_validator."""

import contextlib

from loguru import logger

from neurons.config.common import DEFAULT_HOTKEY
from neurons.config.validator import ValidatorSettings
from neurons.node.heartbeat import Heartbeat
from neurons.node.membership import join
from neurons.node.wallet import claim_hotkey
from protocol.storage import require_writable
from utils.lifecycle import run_until_stopped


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
