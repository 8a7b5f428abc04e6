"""Prometheus metrics: those that both neurons keep, and serving them."""

from loguru import logger
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    disable_created_metrics,
    start_http_server,
)

from protocol.endpoint import join_address
from protocol.errors import InputError

LATENCY_BUCKETS = (0.01, 0.05, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128)


class QueryMetrics:
    """Queries by synapse and outcome, and the time of those that succeeded."""

    def __init__(self, registry: CollectorRegistry, role: str, count_help: str, seconds_help: str) -> None:
        self._count = Counter(
            f"logitnet_{role}_queries", count_help, ["synapse", "outcome"], registry=registry
        )
        self._seconds = Histogram(
            f"logitnet_{role}_query_seconds",
            seconds_help,
            ["synapse"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )

    def observe(self, synapse: str, outcome: str, seconds: float = 0) -> None:
        self._count.labels(synapse, outcome).inc()
        if outcome == "ok":
            self._seconds.labels(synapse).observe(seconds)


def serve_metrics(ip: str, port: int | None) -> CollectorRegistry:
    """A registry for this process's metrics, served from a daemon thread if there is a port."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    if port is not None:
        try:
            server, _ = start_http_server(port, ip, registry)
        except OSError as error:
            raise InputError(
                f"cannot serve metrics on {join_address(ip, port)}: {error.strerror}. "
                "Choose another with --prometheus.port or --prometheus.ip."
            ) from error
        logger.info(f"Metrics at http://{join_address(ip, server.server_port)}/metrics")
    return registry
