"""core_validator."""

import contextlib
import os

import numpy as np
from loguru import logger

from neurons.config.common import DEFAULT_HOTKEY
from neurons.config.validator import ValidatorSettings
from neurons.node.heartbeat import Heartbeat
from neurons.node.membership import join
from neurons.node.wallet import claim_hotkey
from protocol.errors import InputError, QueryError
from protocol.synapse import MAX_ROWS, Query
from utils.lifecycle import run_until_stopped


class CoreValidator(ValidatorSettings):
    """Score the servers, show the ranked table, and publish weights."""

    def run(self) -> None:
        from neurons.report.folder import state_folder
        from neurons.report.history import History
        from neurons.sampling.domains import DomainSampler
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
            corpus = DomainSampler(self.dataset, folder, reuse=self.dataset.reuse or not membership.chartered)
            stack.callback(corpus.close)
            reference = load_reference(self) if self.neuron.asks("stream") else None
            board = scoreboard.load(folder, restart=self.neuron.restart)
            if reference and board.stream.use_reference(self.stream.reference):
                logger.warning("The reference model has changed, so every peer's bits per byte start again")
            dendrite = Dendrite(hotkey, network=membership.id, timeout=self.dendrite.timeout)
            examiner = Examiner(dendrite, reference, self.stream.timeout)
            viewers = [history.record, stack.enter_context(table.display(self.table.columns == "all"))]
            heartbeat = Heartbeat(membership, hotkey)
            run_until_stopped(Validator(self, heartbeat, board, corpus, examiner, metrics, viewers).run())

    def check(self) -> None:
        """Refuse now what would fail at the end of the first step, or look like every peer's fault."""
        if self.stream_rows > MAX_ROWS:
            raise InputError(f"--dataset.domains takes at most {MAX_ROWS // 2} domains.")
        rows, positions = self.dataset.batch_size, self.dataset.block_size
        try:
            # The stream has the same limit on rows, so this serves when it alone is asked.
            Query(np.broadcast_to(0, (rows, positions)), max(1, self.topk[0]), self.topk[1]).check()
        except QueryError as error:
            raise InputError(
                f"no server would accept this batch ({error.detail}). "
                "Lower --dataset.batch_size, --dataset.block_size or --nucleus.lm_topk."
            ) from None
        if path := self.report.path:
            folder = next(parent for parent in path.absolute().parents if parent.exists())
            if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
                raise InputError(f"--report.path {path} is not a file that can be written.")
