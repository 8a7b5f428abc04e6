"""A whole network in this process: real axons on loopback, the real registry and the real validator."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace

from prometheus_client import CollectorRegistry

from neurons.commands.core_validator import CoreValidator
from neurons.config import network as config
from neurons.node.membership import Heartbeat, join
from neurons.report.folder import state_folder
from neurons.sampling.sampler import Sampler
from neurons.scoring.examiner import Examiner
from neurons.scoring.reference import Reference
from neurons.validator import scoreboard
from neurons.validator.loop import Validator
from neurons.validator.metrics import ValidatorMetrics
from protocol import Dendrite, Endpoint, Hotkey
from protocol.rpc.axon import Axon
from tests.peers import UNSEEN_TEXT, Honest

SMALL = [
    "--dataset.batch_size=8",
    "--dataset.block_size=16",
    "--stream.span_bytes=48",
    "--stream.context_bytes=48",
]


@dataclass
class Server:
    hotkey: Hotkey
    axon: Axon
    endpoint: Endpoint
    service: object

    @property
    def key(self):
        return self.hotkey.address


@contextlib.asynccontextmanager
async def serving(service, hotkey=None, port=0, **options):
    """One axon on loopback; `options` go to Axon."""
    hotkey = hotkey or Hotkey.generate()
    axon = Axon(service, hotkey, **options)
    port = axon.bind("127.0.0.1", port)
    await axon.start()
    try:
        yield Server(hotkey, axon, Endpoint(f"127.0.0.1:{port}", hotkey.address, axon.certificate), service)
    finally:
        await axon.stop()


@contextlib.contextmanager
def model_service(model):
    """The real server's service around a loaded model."""
    from neurons.engine.worker import Worker
    from neurons.server.service import ModelService

    worker = Worker()
    try:
        yield ModelService("model", model, worker)
    finally:
        worker.stop()


class Network(contextlib.AsyncExitStack):
    """Use with `async with`, or through the `network` fixture. State goes under LOGITNET_HOME."""

    def __init__(self, folder):
        super().__init__()
        self.membership = self.enter_context(
            join(config.RegistrySettings(lifetime=600), config.NetworkSettings())
        )
        self.text = folder / "text.txt"
        self.text.write_text(UNSEEN_TEXT)
        self.hotkey = Hotkey.generate()

    async def serve(self, service, hotkey=None, **options):
        server = await self.enter_async_context(serving(service, hotkey, **options))
        self.membership.announce_server(server.hotkey, service.model, server.endpoint.address, b"")
        return server

    def validator(self, *flags, hotkey=None, viewers=(), reuse=True):
        """A validator with small rows and a count-based reference. Made again, it resumes.

        Gives `.step()`, `.steps(n)` (the last report's peers by hotkey), `.publish()`, `.run()`, `.board`.
        """
        hotkey = hotkey or self.hotkey
        has_text = any(flag.startswith(("--dataset.path", "--dataset.domains")) for flag in flags)
        text = [] if has_text else [f"--dataset.path={self.text}"]
        settings = CoreValidator.parse([*text, "--dataset.seed=1", "--neuron.step_seconds=0", *SMALL, *flags])
        folder = state_folder(hotkey.address)
        corpus = Sampler(settings.dataset, folder, reuse=reuse)
        self.callback(corpus.close)
        dendrite = Dendrite(hotkey, timeout=settings.dendrite.timeout)
        examiner = Examiner(dendrite, Reference(Honest(skill=0.8).costs), settings.stream.timeout)
        self.push_async_callback(examiner.close)
        board, registry = scoreboard.load(folder, restart=settings.neuron.restart), CollectorRegistry()
        heartbeat, metrics = Heartbeat(self.membership, hotkey), ValidatorMetrics(registry)
        validator = Validator(settings, heartbeat, board, corpus, examiner, metrics, viewers)

        async def step():
            return (await validator.step()).as_json()

        async def steps(count):
            for _ in range(count):
                report = await step()
            return {peer["hotkey"]: peer for peer in report["peers"]}

        methods = {name: getattr(validator, name) for name in ("publish", "run")}
        return SimpleNamespace(
            **methods, step=step, steps=steps, board=board, folder=folder, registry=registry
        )
