"""Real core_server processes, and the validator's own examiner and text, for benchmarks that need both."""

import contextlib
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from neurons.commands.core_validator import CoreValidator
from neurons.corpus.supply import Supply
from neurons.model.loading import load_model
from neurons.validator.challenges import draw_challenges
from neurons.validator.examiner import Examiner
from neurons.validator.reference import Reference
from protocol import Dendrite, Endpoint
from protocol.storage import home
from tests.support import Process


@contextlib.contextmanager
def scratch_home():
    """A LOGITNET_HOME that is thrown away, and starts with the speed-ups already chosen on this machine."""
    with tempfile.TemporaryDirectory() as folder:
        if (home() / "tuning").exists():
            shutil.copytree(home() / "tuning", Path(folder) / "tuning")
        yield Path(folder)


@dataclass(frozen=True)
class Server:
    endpoint: Endpoint
    process: psutil.Process

    @property
    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])


@contextlib.contextmanager
def server(model, threads=None):
    """With one thread, no CPU time goes to threads that spin while they wait."""
    with scratch_home() as folder:
        environment = os.environ | {"LOGITNET_HOME": str(folder)}
        environment |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
        with Process(folder / "log", "core_server", model, "--axon.port=0", env=environment) as process:
            address = re.search(r"address (\S+),", process.wait_for("Server ready", 1_800).output)[1]
            yield Server(Endpoint(address), psutil.Process(process.popen.pid))


@contextlib.asynccontextmanager
async def validator(text, *flags):
    """Yields an examiner, and a function that draws a step's challenges for so many peers."""
    settings = CoreValidator.parse([f"--dataset.path={text}", "--dataset.seed=1", *flags])
    streams = settings.neuron.asks("stream")
    reference = Reference(load_model(settings.stream.reference, settings.neuron)) if streams else None
    examiner = Examiner(Dendrite(timeout=settings.dendrite.timeout), reference, settings.stream.timeout)
    with scratch_home() as folder, contextlib.closing(Supply(settings.dataset, folder, reuse=True)) as supply:
        try:
            yield examiner, lambda peers: draw_challenges(supply, settings, peers)
        finally:
            await examiner.close()
