"""Training inside a server: a copy learns while no query is waiting, and is served only once it is better."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from loguru import logger

from neurons.config.common import Compute
from neurons.config.train import LocalTrain, TrainDataset
from neurons.model.backend import Backend
from neurons.model.transformers.backend import TransformersBackend
from neurons.model.transformers.loading import load_pretrained
from neurons.training import checkpoints
from neurons.training.data import TrainingText
from neurons.training.errors import TrainingError, enough_memory
from neurons.training.federation import Federation
from neurons.training.loop import Progress, Round, Trainer
from neurons.training.output import digest, identify
from protocol.errors import InputError
from utils.jobs import Job
from utils.shuffle import seed_or_secret

T = TypeVar("T")

DEFAULT_SPLIT = 0.1
WAIT_SECONDS = 0.02


class LocalTrainer:
    def __init__(
        self, name: str, compute: Compute, dataset: TrainDataset, train: LocalTrain, state_folder: Path
    ) -> None:
        if not train.validation_path and not train.validation_split:
            train = train.model_copy(update={"validation_split": DEFAULT_SPLIT})
        self._dataset, self._settings = dataset, train
        self._text = TrainingText(dataset, train)
        # Loaded now, since the server is not yet answering and no query has to wait for it.
        self._model, self._tokenizer = load_pretrained(name, compute)
        self._base = digest(dict(self._model.named_parameters()))
        # Named for the weights that it began from, so that another model never takes or replaces it.
        self._path = state_folder / f"trained-{self._base[:16]}.safetensors"
        self._kept = checkpoints.read_notes(self._path) if self._path.exists() else None

    def job(self, serving: Backend, swap: Callable[[Backend], None]) -> Job[None]:
        """Yields between pieces of work. Call it once."""
        assert isinstance(serving, TransformersBackend)  # the same files have just loaded as such a model
        model = self._model
        del self._model  # so that the copy's memory is free when the job ends
        try:
            with enough_memory():
                data = yield from self._text.prepare(model, self._tokenizer)
                trainer = Trainer(model, data, self._dataset, self._settings, Federation(), rows_at_once=1)
                logger.info(
                    f"Local training: {trainer.plan.steps:,} steps on {data.training.documents:,} documents, "
                    f"with {data.validation.documents:,} held out, whenever no query is waiting"
                )
                for better in self._improve(trainer):
                    if better:
                        serving = yield from _aside(serving.with_weights, model)
                        swap(serving)
                        logger.info(f"Local training: now serving weights with held-out loss {better}")
                    yield
        except (TrainingError, InputError, OSError) as error:
            logger.error(f"Local training has stopped, and serving goes on: {error}")

    def _improve(self, trainer: Trainer) -> Iterator[str | None]:
        """Pauses, and the change in held-out loss whenever the copy has become better than what is served."""
        best = yield from trainer.validate()
        if best is None:
            raise InputError("the held-out text has nothing to predict.")
        seed = seed_or_secret(self._dataset.seed)
        run = identify(trainer, self._base)
        if self._kept:
            base = {name: weight.detach().clone() for name, weight in trainer.weights.items()}
            yield None
            yield from _aside(checkpoints.restore, self._path, trainer.weights)
            loss = yield from trainer.validate()
            if loss is not None and loss < best:
                yield f"{loss:.4f}, down from {best:.4f}, kept from an earlier run"
                best = loss
                if self._kept["identity"] == run and self._dataset.seed in (None, self._kept["seed"]):
                    seed, trainer.progress = self._kept["seed"], Progress(**self._kept["progress"])
                    trainer.progress.round = trainer.progress.step // trainer.plan.period
            else:
                logger.info("Local training: the kept weights are no better on this text, so starting afresh")
                for name, weight in base.items():
                    trainer.weights[name].detach().copy_(weight)
            del base
        for event in trainer.run(seed, validation_every=0):
            if isinstance(event, Round) and event.round:
                loss = yield from trainer.validate()
                if loss is not None and loss < best:
                    notes = {"identity": run, "seed": seed, "progress": asdict(trainer.progress)}
                    yield from _aside(checkpoints.save, self._path, trainer.weights, notes)
                    yield f"{loss:.4f}, down from {best:.4f}, at step {event.step:,}/{trainer.plan.steps:,}"
                    best = loss
                else:
                    logger.info(f"Local training: held-out loss {loss:.4f} is no better than {best:.4f}")
            yield None
        logger.info(f"Local training has finished, with held-out loss {best:.4f}")


def _aside(call: Callable[..., T], *args: Any) -> Job[T]:
    """Work that cannot pause, such as a write to a slow disk, on a thread for which no query waits."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call, *args)
        while not wait([future], WAIT_SECONDS).done:
            yield
    return future.result()
