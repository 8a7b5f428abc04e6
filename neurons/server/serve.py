"""A server's life: listen, announce, answer until stopped, withdraw."""

import asyncio
from typing import TYPE_CHECKING

from loguru import logger
from prometheus_client import CollectorRegistry

from neurons.config import server as config
from neurons.node.heartbeat import Heartbeat
from neurons.server import listening
from neurons.server.metrics import ServerMetrics
from protocol.endpoint import Endpoint, join_address
from protocol.rpc.admission import Admission, Policy
from protocol.rpc.axon import Axon
from protocol.rpc.tls import Credentials
from utils.log import many

if TYPE_CHECKING:
    from neurons.server.service import ModelService

GRACE_SECONDS = 3


async def serve(
    service: "ModelService",
    precision: str,
    heartbeat: Heartbeat,
    neuron: config.ServerNeuron,
    settings: config.AxonSettings,
    registry: CollectorRegistry,
) -> None:
    hotkey, membership, private = heartbeat.hotkey, heartbeat.membership, listening.is_private(settings)
    policy = Policy(
        open=private or neuron.open,
        allow=frozenset(neuron.allow),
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
    credentials = Credentials.generate() if settings.tls or not private else None
    axon = Axon(service, hotkey, membership.id, admission, credentials, metrics.queries.observe, generator)
    port = listening.bind_port(axon.bind, settings)
    await axon.start()
    try:
        address = join_address(listening.announced_ip(settings), settings.external_port or port)
        async with heartbeat.announced(
            lambda: membership.announce_server(hotkey, service.model, address, axon.certificate)
        ):
            terms = (", TLS" if credentials else "") + _answered(policy)
            logger.info(
                f"Server ready: model {service.model}, hotkey {hotkey.address}, "
                f"address {address}, precision {precision}{terms}"
            )
            await listening.check_reachable(Endpoint(address, hotkey.address, axon.certificate))
            await asyncio.Event().wait()
    finally:
        await axon.stop(GRACE_SECONDS)
        logger.info("Server stopped")


def _answered(policy: Policy) -> str:
    if policy.allow:
        return f", {many(len(policy.allow), 'listed caller')} only"
    return "" if policy.open else ", staked validators only"
