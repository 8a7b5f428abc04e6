"""The validator's own examiner and text, for benchmarks that score a server."""

import contextlib

from benchmarks.processes import scratch_home
from neurons.commands.core_validator import CoreValidator
from neurons.sampling.sampler import Sampler
from neurons.scoring.examiner import Examiner, deal_challenges
from neurons.scoring.outcome import Synapses
from neurons.scoring.reference import load_reference
from protocol import Dendrite


@contextlib.asynccontextmanager
async def validator(text, *flags):
    """Yields an examiner, and a function that draws a step's challenges for so many peers."""
    settings = CoreValidator.parse([f"--dataset.path={text}", "--dataset.seed=1", *flags])
    streams = settings.neuron.asks("stream")
    reference = load_reference(settings.stream.reference, settings.neuron) if streams else None
    examiner = Examiner(Dendrite(timeout=settings.dendrite.timeout), reference, settings.stream.timeout)
    with (
        scratch_home() as folder,
        Sampler(settings.dataset, folder, spends=False, reuse=True) as supply,
    ):
        try:
            yield examiner, lambda peers: deal_challenges(supply, settings, [Synapses(True, True)] * peers)
        finally:
            await examiner.close()
