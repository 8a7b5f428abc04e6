"""The server's metrics. Labels come from fixed lists, never from a caller."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from protocol.admission import Admission
from utils.log import printable
from utils.metrics import LATENCY_BUCKETS


class ServerMetrics:
    def __init__(self, registry: CollectorRegistry, admission: Admission, hotkey: str, model: str) -> None:
        info = Gauge("logitnet_server_info", "Who this server is.", ["hotkey", "model"], registry=registry)
        info.labels(hotkey, printable(model)).set(1)
        self._queries = Counter(
            "logitnet_server_queries", "Queries received.", ["synapse", "outcome"], registry=registry
        )
        self._seconds = Histogram(
            "logitnet_server_query_seconds",
            "Time to answer a query, queueing included.",
            ["synapse"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        queue = Gauge("logitnet_server_queue", "Requests waiting or running.", registry=registry)
        queue.set_function(lambda: len(admission.queue))
        streams = Gauge("logitnet_server_streams", "Open streams.", registry=registry)
        streams.set_function(lambda: len(admission.streams))
        self.incentive = Gauge(
            "logitnet_server_incentive",
            "This server's share by the validators' consensus.",
            registry=registry,
        )

    def observe(self, synapse: str, outcome: str, seconds: float) -> None:
        self._queries.labels(synapse, outcome).inc()
        if outcome == "ok":
            self._seconds.labels(synapse).observe(seconds)


def loss_observer(registry: CollectorRegistry) -> Callable[[str, float], None]:
    gauge = Gauge(
        "logitnet_server_loss", "Nats a token in the last TextCausalLM.", ["kind"], registry=registry
    )
    return lambda kind, loss: gauge.labels(kind).set(loss)
