"""The training loop, with its plan of steps, rounds and learning rates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from neurons.config.train import Learning, TrainDataset
from neurons.training.data import TrainingData
from neurons.training.errors import TrainingError
from neurons.training.federation import Federation
from neurons.training.losses import batches, total_loss
from protocol.errors import InputError
from utils.jobs import Job

FINAL_RATE_SHARE = 0.1
MAX_SKIPPED_IN_A_ROW = 10


@dataclass(frozen=True)
class Schedule:
    """The participant with the most data sets the number of rounds, so that all agree on it."""

    epoch_steps: int  # of this participant; 0 if it has no text
    length: int  # the steps of the participant with the most data
    period: int  # and its steps a round
    round_steps: int  # this participant's steps a round

    @classmethod
    def make(
        cls, settings: Learning, epoch_steps: int, longest: int, max_epochs: int | None = None
    ) -> "Schedule":
        """`longest` is the greatest `epoch_steps` of any participant."""
        length = settings.steps or (settings.epochs or max_epochs or 1) * longest
        length = min(length, max_epochs * longest) if max_epochs else length
        round_steps = (settings.round_iterations or epoch_steps) if epoch_steps else 0
        return cls(epoch_steps, length, settings.round_iterations or longest, round_steps)

    @property
    def rounds(self) -> int:
        return math.ceil(self.length / self.period)

    @property
    def steps(self) -> int:
        return self.steps_after(self.rounds)

    def steps_after(self, rounds: int) -> int:
        """This participant's steps once so many rounds are over. The run's last round may be short."""
        whole, rest = divmod(min(rounds * self.period, self.length), self.period)
        return whole * self.round_steps + min(rest, self.round_steps)


def rate_share(step: int, steps: int, warmup: float) -> float:
    """The share of the peak learning rate at `step`, from 1: a linear rise, then a cosine fall."""
    rise = max(1, math.ceil(warmup * steps))
    if step <= rise:
        return step / rise
    fall = (1 + math.cos(math.pi * (step - rise) / (steps - rise))) / 2
    return FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * fall


@dataclass
class Progress:
    step: int = 0
    round: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0


@dataclass(frozen=True)
class Update:
    step: int
    epoch: float
    loss: float | None  # None if it was not finite, or if Goldfish loss left no target
    learning_rate: float
    targets: int
    skipped: bool


@dataclass(frozen=True)
class Round:
    """The end of a round. Round 0 is the model before any training."""

    round: int
    step: int
    validation_loss: float | None


class Trainer:
    def __init__(
        self,
        model: PreTrainedModel,
        data: TrainingData,
        dataset: TrainDataset,
        settings: Learning,
        federation: Federation,
        *,
        rows_at_once: int | None = None,  # fewer than a batch bound the time between pauses
        half: bool = False,
    ) -> None:
        # Evaluation mode only turns dropout off, so that a step depends on its rows and nothing else.
        self.model = model.eval().requires_grad_(True)
        self.data = data
        self.dataset = dataset
        self.settings = settings
        self.positions = (rows_at_once or dataset.batch_size) * dataset.block_size
        self.federation = federation
        self.half = half
        self.progress = Progress()
        self.step_rows = dataset.batch_size * settings.accumulation
        epoch_steps = math.ceil(len(data.training) / self.step_rows)
        longest = max(steps for (steps,) in federation.gather([epoch_steps]))
        if not longest:
            raise InputError("no document has anything to predict. Check --dataset.path.")
        self.plan = Schedule.make(settings, epoch_steps, longest, dataset.max_epochs)
        self.weights: dict[str, Tensor] = dict(model.named_parameters())
        groups: list[dict[str, Any]] = [
            {"params": [w for w in self.weights.values() if w.ndim > 1]},
            {"params": [w for w in self.weights.values() if w.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a resumed run needs: the weights and AdamW's moments."""
        tensors = dict(self.weights)
        for name, weight in self.weights.items():
            moments = self.optimizer.state[weight]
            if not moments:
                moments["step"] = weight.new_zeros(())
                moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
            tensors |= {f"{key}/{name}": value for key, value in moments.items()}
        return tensors

    def run(self, seed: int, validation_every: int) -> Iterator[Update | Round | None]:
        """Train from `progress` to the plan's end. None is a pause between two pieces of work."""
        progress = self.progress
        if progress.step == progress.round == 0:
            yield Round(0, 0, (yield from self.validate()) if validation_every else None)
        while progress.round < self.plan.rounds:
            while progress.step < self.plan.steps_after(progress.round + 1):
                yield (yield from self._step(seed))
                self._check()
            self._check()  # a resumed run may have no step left to make
            self.federation.average(self.weights.values(), trained=self.plan.steps > 0)
            progress.round += 1
            last = progress.round == self.plan.rounds
            due = validation_every and (last or progress.round % validation_every == 0)
            yield Round(progress.round, progress.step, (yield from self.validate()) if due else None)

    def validate(self) -> Job[float | None]:
        """Nats a token on the held-out rows, which Goldfish loss never masks. None if there are none."""
        nats, targets = 0.0, 0
        for batch in batches(self.data.validation, self.positions):
            with torch.no_grad():
                nats += total_loss(self.model, batch).item()
            targets += batch.targets
            yield
        return nats / targets if targets else None

    def _check(self) -> None:
        # A run shorter than the limit must not end well without one good update.
        count = self.progress.skipped_in_a_row
        if count and count >= min(MAX_SKIPPED_IN_A_ROW, self.plan.steps):
            raise TrainingError(
                f"the loss or its gradient was not finite for {count} steps in a row. "
                "Check the model's weights, or lower --train.learning_rate."
            )

    def _step(self, seed: int) -> Job[Update]:
        epoch, at = divmod(self.progress.step, self.plan.epoch_steps)
        rows = self.data.training.shuffled(seed, epoch, at * self.step_rows, self.step_rows)
        parts = list(batches(sorted(rows, key=lambda row: len(row.tokens)), self.positions))
        # Every target weighs the same, however the rows fall into parts.
        targets = sum(part.targets for part in parts)
        loss = 0.0
        for part in parts:
            with torch.enable_grad():
                share = total_loss(self.model, part, half=self.half) / targets
            yield
            share.backward()
            loss += share.item()
            yield
        progress = self.progress
        progress.step += 1
        rate = self.settings.learning_rate * rate_share(progress.step, self.plan.steps, self.settings.warmup)
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self.settings.clip).item()
        finite = math.isfinite(loss) and math.isfinite(norm)
        if not finite:
            progress.skipped += 1
            progress.skipped_in_a_row += 1
        elif targets:
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
            progress.skipped_in_a_row = 0
        self.optimizer.zero_grad()
        epochs = progress.step / self.plan.epoch_steps
        return Update(progress.step, epochs, loss if finite and targets else None, rate, targets, not finite)
