"""`logitnet train`: drive the loop, log it, checkpoint it, and write the model."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from loguru import logger

from neurons.config.train import TrainDataset, TrainNeuron, TrainSettings
from neurons.model.transformers.loading import load_pretrained
from neurons.training import checkpoints
from neurons.training.data import TrainingText
from neurons.training.errors import TrainingError, enough_memory
from neurons.training.federation import Federation
from neurons.training.loop import Progress, Round, Trainer, Update
from neurons.training.output import Output, agree, claim, digest, find_checkpoint, identify
from utils.jobs import finish
from utils.progress import ProgressBar
from utils.shuffle import seed_or_secret
from utils.signals import on_stop


@dataclass(frozen=True)
class RunResult:
    output: str
    finished: bool
    steps: int
    rounds: int
    skipped_steps: int
    skipped_documents: int
    loss: float | None  # of the last step
    validation_before: float | None
    validation_after: float | None


def train(
    neuron: TrainNeuron, dataset: TrainDataset, settings: TrainSettings, folder: Path, group: Federation
) -> RunResult:
    text = TrainingText(dataset, settings, allow_empty=group.size > 1)
    model, tokenizer = load_pretrained(neuron.model_name, neuron)
    with claim(folder) as output, enough_memory():
        data = finish(text.prepare(model, tokenizer))
        half = neuron.autocast or neuron.precision == "bfloat16"
        trainer = Trainer(model, data, dataset, settings, group, half=half)
        run = Run(trainer, settings, output, dataset.seed)
        finished = run.drive()
        if finished:
            group.leave()  # within a group, transformers saves a model on rank 0 only
            output.export(model, tokenizer)
    progress = trainer.progress
    return RunResult(
        str(folder),
        finished,
        progress.step,
        progress.round,
        progress.skipped,
        data.skipped_documents,
        **run.losses,
    )


class Run:
    """A training run. Alone it checkpoints after steps; in a federation after rounds, when all agree."""

    def __init__(self, trainer: Trainer, settings: TrainSettings, output: Output, seed: int | None) -> None:
        self.trainer, self.settings, self.output = trainer, settings, output
        self.alone = trainer.federation.size == 1
        self.who = "" if self.alone else f"Participant {trainer.federation.rank}: "
        self.identity = identify(trainer, digest(trainer.weights))
        plan = trainer.plan
        shared = {
            "MODEL": self.identity["MODEL"],
            "--train.round_iterations": settings.round_iterations,
            "--train.epochs or --train.steps": plan.length,
        }
        agree(trainer.federation, shared)
        self.seed = seed_or_secret(seed)
        self.losses: dict[str, float | None] = dict.fromkeys(
            ["loss", "validation_before", "validation_after"]
        )
        self.log_size = self.saved_clock = 0
        self.yardstick = [trainer.data.validation.digest, len(trainer.data.validation)]
        self._describe()
        path = None
        if found := find_checkpoint(output, trainer, self.identity, seed):
            path, notes = found
            checkpoints.restore(path, trainer.state())
            self.seed, self.losses = notes["seed"], notes["losses"]
            if notes["yardstick"] != self.yardstick:  # losses on other text cannot be compared
                self.losses |= {"validation_before": None, "validation_after": None}
            self.log_size, self.saved_clock = notes["log_size"], notes["clock"]
            progress = trainer.progress = Progress(**notes["progress"])
            # The length may have grown since, and then a short last round is not over after all.
            if self.alone:
                progress.round = (progress.step - 1) // plan.period
            elif self.saved_clock < plan.length:
                progress.round = self.saved_clock // plan.period
            logger.info(f"{self.who}Resuming after step {progress.step:,}, round {progress.round:,}")
        output.keep_only(path)
        output.rewind_log(self.log_size)

    def drive(self) -> bool:
        """False if the user stopped the run before its end."""
        trainer, every = self.trainer, self.settings.validation_every
        with _stop_requests(self.alone) as stop, ProgressBar(trainer.plan.steps) as bar:
            for event in trainer.run(self.seed + trainer.federation.rank, 1 if every is None else every):
                if isinstance(event, Update):
                    self._after_step(event, bar)
                elif isinstance(event, Round):
                    self._after_round(event)
                if stop.is_set():
                    self._save(trainer.progress.step)
                    return False
        return True

    def _describe(self) -> None:
        data, plan = self.trainer.data, self.trainer.plan
        logger.info(
            f"{self.who}Documents: {data.training.documents:,} to train on "
            f"({len(data.training.entries):,} tokens), {data.validation.documents:,} held out, "
            f"{data.skipped_documents:,} with nothing to predict. "
            f"Steps: {plan.steps:,}, at {plan.epoch_steps:,} an epoch. Rounds: {plan.rounds:,}."
        )
        if not plan.steps:
            logger.warning(f"{self.who}No text to train on, so taking the others' average each round.")

    def _after_step(self, step: Update, bar: ProgressBar) -> None:
        plan, every = self.trainer.plan, self.settings.checkpoint_every
        self.log_size = self.output.log({"event": "step", **asdict(step)})
        self.losses |= {"loss": step.loss, "validation_after": None}
        if step.skipped:
            logger.warning(f"{self.who}Step {step.step:,} is skipped: its loss or gradient is not finite")
        elif step.loss is not None:
            place = f"Step {step.step:,}/{plan.steps:,}, epoch {step.epoch:.2f}"
            bar.update(step.step, f"{self.who}{place}: loss {step.loss:.4f}")
        periodic = step.step % plan.epoch_steps == 0 or (every and step.step % every == 0)
        if self.alone and (periodic or step.step == plan.steps):
            self._save(step.step)

    def _after_round(self, event: Round) -> None:
        plan, loss = self.trainer.plan, event.validation_loss
        if loss is not None:
            if not math.isfinite(loss):
                raise TrainingError(
                    f"the validation loss is not finite after {event.step:,} steps. "
                    "Check the model's weights, or lower --train.learning_rate."
                )
            self.losses["validation_after" if event.round else "validation_before"] = loss
            when = f"Round {event.round:,}/{plan.rounds:,}" if event.round else "Before training"
            logger.info(f"{self.who}{when}: validation loss {loss:.4f}")
        size = self.output.log({"event": "round", **asdict(event)})
        if not self.alone and event.round:
            self.log_size = size
            self._save(min(event.round * plan.period, plan.length))

    def _save(self, clock: int) -> None:
        if clock == self.saved_clock:
            return
        progress = self.trainer.progress
        notes = {
            "clock": clock,
            "progress": asdict(progress),
            "identity": self.identity,
            "seed": self.seed,
            "losses": self.losses,
            "yardstick": self.yardstick,
            "log_size": self.log_size,
        }
        path = self.output.save(f"step-{clock}", self.trainer.state(), notes)
        self.trainer.federation.gather([clock])  # the one before is needed until all have this one
        self.output.keep_only(path)
        self.saved_clock = clock


@contextmanager
def _stop_requests(alone: bool) -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM waits for a checkpoint, which only a lone run can write at any time."""
    stop = threading.Event()

    def ask() -> None:
        if not alone:
            raise TrainingError(
                "told to stop, by you or because another participant has stopped. "
                "Start every participant again with the same command to resume from the last round."
            )
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    with on_stop(ask):
        yield stop
