"""The validator's metrics. Labels come from fixed lists, and from the leading peers of the last step."""

from prometheus_client import CollectorRegistry, Gauge

from neurons.report.report import Report
from neurons.scoring.outcome import Outcome
from neurons.scoring.topk_losses import LOSSES
from utils.log import printable
from utils.metrics import QueryMetrics

MAX_PEER_SERIES = 256


class ValidatorMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(f"logitnet_validator_{name}", description, labels, registry=registry)

        self._queries = QueryMetrics(
            registry, "validator", "Queries sent.", "Time that a peer took to answer."
        )
        self.in_flight = gauge("queue", "Peers of this step that have not finished.")
        self._step = gauge("step", "Steps taken, across restarts.")
        self._text = gauge("unsent_text_bytes", "Text left in this epoch.")
        self._peer = gauge("peer_info", "Who a UID is; the model is its own claim.", "uid", "hotkey", "model")
        self._weight = gauge("weight", "A peer's weight.", "uid")
        self._bpb = gauge("code_length", "A peer's running bits per byte.", "uid")
        self._loss = gauge("loss", "A peer's running loss in nats.", "uid", "loss")

    def count(self, outcome: Outcome, forward_synapses: list[str]) -> None:
        for synapse, score, failure in [
            *((name, outcome.forward, outcome.forward_failure) for name in forward_synapses),
            ("TextCausalLMStream", outcome.stream, outcome.stream_failure),
        ]:
            if failure and not failure.unasked:
                self._queries.observe(synapse, failure.kind)
            elif score:
                self._queries.observe(synapse, "ok", score.seconds)

    def show(self, report: Report) -> None:
        self._step.set(report.step)
        self._text.set(report.corpus.bytes_left)
        for gauge in (self._peer, self._weight, self._bpb, self._loss):
            gauge.clear()
        for peer in report.peers[:MAX_PEER_SERIES]:
            self._peer.labels(peer.uid, peer.hotkey, printable(peer.model)).set(1)
            self._weight.labels(peer.uid).set(peer.weight)
            if peer.bpb is not None:
                self._bpb.labels(peer.uid).set(peer.bpb)
            for name in LOSSES:
                if peer.figure(name) is not None:
                    self._loss.labels(peer.uid, name).set(peer.figure(name))
