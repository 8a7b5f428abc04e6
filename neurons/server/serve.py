"""A server's life: listen, announce an address that reaches it, answer until stopped, and withdraw."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from ipaddress import ip_address
from typing import TYPE_CHECKING, TypeVar

import psutil
from loguru import logger
from prometheus_client import CollectorRegistry, Gauge

from neurons.config import server as config
from neurons.node.membership import Heartbeat
from protocol.endpoint import Endpoint, join_address, split_address
from protocol.errors import InputError, QueryError
from protocol.rpc.account import Account
from protocol.rpc.admission import Admission, Policy
from protocol.rpc.axon import Axon
from protocol.rpc.dendrite import Dendrite
from protocol.rpc.transport import SERVER_NAME, Credentials
from protocol.synapse import Offer
from utils.log import many, printable
from utils.metrics import QueryMetrics
from utils.ports import bind_free

if TYPE_CHECKING:
    from neurons.server.service import ModelService

GRACE_SECONDS = 3


async def serve(
    service: "ModelService",
    precision: str,
    heartbeat: Heartbeat,
    account: Account,
    neuron: config.ServerNeuron,
    settings: config.AxonSettings,
    registry: CollectorRegistry,
) -> None:
    hotkey, membership = heartbeat.hotkey, heartbeat.membership
    policy = Policy(
        open=settings.private or neuron.open,
        allow=frozenset(neuron.allow),
        offers=_offers(service, neuron, membership.chartered),
        least_stake=neuron.blacklist.stake,
        least_seconds=neuron.blacklist.time,
        max_queue=settings.max_queue,
        max_streams=settings.max_streams,
        max_generations=settings.max_generations,
        stream_idle_seconds=settings.stream_idle_seconds,
    )
    await heartbeat.refresh()
    admission = Admission(policy, lambda caller: heartbeat.metagraph.stake(caller))
    admission.workload.guess = await service.stream_seconds()
    metrics = ServerMetrics(registry, admission, hotkey.address, service.model)
    metrics.incentive.set_function(
        lambda: sum(peer.incentive for peer in heartbeat.metagraph.servers if peer.hotkey == hotkey.address)
    )
    metrics.generation_cache.set_function(lambda: service.generator.cached_bytes)
    generator = service.generator if settings.max_generations else None
    name = hotkey.address if settings.relay else SERVER_NAME
    credentials = Credentials.generate(name) if settings.tls or not settings.private else None
    observe = metrics.queries.observe
    axon = Axon(service, hotkey, membership.id, admission, credentials, observe, generator, account)
    port = bind_port(axon.bind, settings)
    await axon.start()
    line, tunnel, host = contextlib.AsyncExitStack(), None, own_ip(settings)
    try:
        if settings.relay:
            from protocol.rpc.tunnel import Tunnel

            tunnel = Tunnel(settings.relay, hotkey, join_address(settings.ip, port))
            await line.enter_async_context(tunnel.kept_open())
            host, port = split_address(settings.relay)
        host, port = settings.external_ip or host, settings.external_port or port
        address = join_address(host, port)

        def announce() -> None:
            ip = tunnel.ip if tunnel and not settings.external_ip else host  # a record holds no name
            membership.announce_server(hotkey, service.model, join_address(ip, port), axon.certificate)

        async with heartbeat.announced(announce):
            terms = ", through a relay" * bool(tunnel) + ", TLS" * bool(credentials) + _answered(policy)
            terms += f", offers {' '.join(axon.offers)}"
            terms += "" if account.quota is None else f", quota {account.quota:,} bytes"
            logger.info(
                f"Server ready: model {service.model}, hotkey {hotkey.address}, "
                f"address {address}, precision {precision}{terms}"
            )
            await check_reachable(Endpoint(address, hotkey.address, axon.certificate))
            await asyncio.Event().wait()
    finally:
        await axon.stop(GRACE_SECONDS)
        await line.aclose()
        logger.info("Server stopped")


def _offers(service: "ModelService", neuron: config.ServerNeuron, chartered: bool) -> frozenset[Offer]:
    """Only top-k queries need the standard vocabulary, so a server that cannot fetch it is still scored."""
    offers = neuron.offers(chartered=chartered)
    try:
        if "topk" in offers:
            service.responder.prepare()
    except InputError as error:
        if neuron.offer:
            raise
        logger.warning(f"This server does not offer topk, since it {error}")
        return offers - {"topk"}
    return offers


def _answered(policy: Policy) -> str:
    if policy.allow:
        return f", {many(len(policy.allow), 'listed caller')} only"
    return "" if policy.open else ", staked validators only"


T = TypeVar("T")

SELF_CHECK_SECONDS = 5


def bind_port(bind: Callable[[str, int], T], settings: config.AxonSettings) -> T:
    return bind_free(bind, settings.ip, settings.port, config.FIRST_PORT, "axon")


def own_ip(settings: config.AxonSettings) -> str:
    """With a wildcard address, this machine's own: a public one if it has one."""
    listening = ip_address(settings.ip)
    if not listening.is_unspecified:
        return settings.ip
    families = (socket.AF_INET,) if listening.version == 4 else (socket.AF_INET, socket.AF_INET6)
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    own = [
        ip_address(entry.address.partition("%")[0])
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family in families
    ]
    usable = [ip for ip in own if not ip.is_link_local] or [ip_address("127.0.0.1")]
    return str(max(usable, key=lambda ip: (ip.is_global, not ip.is_loopback)))


async def check_reachable(endpoint: Endpoint) -> None:
    try:
        async with Dendrite(timeout=SELF_CHECK_SECONDS).connect(endpoint):
            pass
    except QueryError as error:
        logger.warning(
            f"The announced address {endpoint.address} does not reach this server from here ({error}). "
            "Check --axon.external_ip, --axon.external_port and the firewall. Some routers cannot loop "
            "back; to be sure, run on another machine: "
            f"logitnet check --address {endpoint.hotkey}@{endpoint.address}"
        )


class ServerMetrics:
    def __init__(self, registry: CollectorRegistry, admission: Admission, hotkey: str, model: str) -> None:
        info = Gauge("logitnet_server_info", "Who this server is.", ["hotkey", "model"], registry=registry)
        info.labels(hotkey, printable(model)).set(1)
        self.queries = QueryMetrics(
            registry, "server", "Queries received.", "Time to answer a query, queueing included."
        )
        queue = Gauge("logitnet_server_queue", "Requests waiting or running.", registry=registry)
        queue.set_function(lambda: len(admission.queue))
        streams = Gauge("logitnet_server_streams", "Open streams.", registry=registry)
        streams.set_function(lambda: len(admission.streams))
        generations = Gauge("logitnet_server_generations", "Open calls to generate text.", registry=registry)
        generations.set_function(lambda: len(admission.generations))
        self.generation_cache = Gauge(
            "logitnet_server_generation_cache_bytes", "The cache set aside for them.", registry=registry
        )
        self.incentive = Gauge(
            "logitnet_server_incentive",
            "This server's share by the validators' consensus.",
            registry=registry,
        )


def loss_observer(registry: CollectorRegistry) -> Callable[[str, float], None]:
    gauge = Gauge(
        "logitnet_server_loss", "Nats a token in the last TextCausalLM.", ["kind"], registry=registry
    )
    return lambda kind, loss: gauge.labels(kind).set(loss)
