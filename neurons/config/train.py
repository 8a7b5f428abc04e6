"""The sections of `logitnet train` and `eval`, and the part of them that a server's idle training takes."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from neurons.config.common import Answering, Compute, UserPath
from neurons.config.dataset import CorpusPaths, Dataset
from utils.settings import Section

LOG, CHECKPOINTS = "loss.jsonl", "checkpoints"  # in a run's --output
Share = Annotated[float, Field(gt=0, lt=1)]


class EvalNeuron(Answering):
    model_name: str
    """A hub name or NAME@REVISION, a folder, an adapter, FILE.gguf, or FILE.py:Class."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "float32"
    """float32 is exact; auto measures the model as a server would run it."""


class TrainNeuron(Compute):
    model_name: str
    """The model to start from: a hub name or NAME@REVISION, a folder, or an adapter."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The arithmetic of training; auto is float32. The weights are float32 either way."""


class TrainDataset(Dataset):
    path: CorpusPaths = Field(default_factory=list)
    """The text to train on: files, folders and globs of any kind of corpus, or of questions."""
    batch_size: PositiveInt = 4
    """Rows in a batch."""
    block_size: Annotated[int, Field(ge=2)] = 128
    """The model's tokens in a row of plain text, up to its window."""


class Learning(Section):
    """What the training loop needs, wherever it runs."""

    epochs: PositiveInt | None = None
    """Passes over the text. With neither this nor --train.steps, one."""
    steps: PositiveInt | None = None
    """Updates to make, in place of --train.epochs."""
    learning_rate: Annotated[float, Field(gt=0, le=10)] = 1e-4
    """AdamW's peak learning rate."""
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The share of the steps over which the rate rises. It then falls to a tenth of its peak."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    """AdamW's weight decay, for matrices only."""
    clip: PositiveFloat = 1.0
    """The greatest norm of the gradient."""
    accumulation: PositiveInt = 1
    """Batches whose gradients make one update."""
    goldfish: bool = False
    """Leave some targets out of the loss, so that the model does not learn the text by heart."""
    goldfish_k: Annotated[int, Field(ge=2, lt=2**32)] = 4
    """Goldfish loss drops one target in this many."""
    goldfish_h: PositiveInt = 13
    """The tokens before a target that decide whether Goldfish loss drops it."""
    validation_split: Share | None = None
    """Hold out this share of the documents."""
    validation_path: UserPath | None = None
    """Held-out text, in any form that --dataset.path takes."""
    validation_rows: PositiveInt | None = None
    """Validate on at most this many rows, spread evenly over the held-out text."""
    round_iterations: PositiveInt | None = None
    """Steps in a round, after which participants average their weights. Left out, an epoch."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for one, other in (("epochs", "steps"), ("validation_split", "validation_path")):
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"give --train.{one} or --train.{other}, not both")
        if self.learning_rate * self.weight_decay > 1:
            raise ValueError(
                "--train.weight_decay times --train.learning_rate is over 1, "
                "so one step would take away more than the whole of each weight"
            )
        if not self.goldfish and (self.goldfish_k, self.goldfish_h) != (4, 13):
            raise ValueError("--train.goldfish_k and --train.goldfish_h do nothing without --train.goldfish")
        return self


class TrainSettings(Learning):
    validation_every: NonNegativeInt | None = None
    """Rounds between validations; 0 is never. Left out, every round if there is held-out text."""
    checkpoint_every: NonNegativeInt = 200
    """Steps between checkpoints, besides the one at each epoch's end; 0 is only those."""
    round_timeout: Annotated[float, Field(gt=0, le=1e7)] = 3600
    """Seconds that a participant waits for the others."""

    @model_validator(mode="after")
    def _something_to_validate_on(self) -> Self:
        for name in ("validation_every", "validation_rows"):
            if getattr(self, name) and not (self.validation_split or self.validation_path):
                raise ValueError(f"--train.{name} needs --train.validation_split or --train.validation_path")
        return self


class LocalTrain(Learning):
    """The `train` section of `core_server --neuron.local_train`."""

    validation_split: Share | None = None
    """Hold out this share of the documents. With neither this nor --train.validation_path, 0.1."""
    validation_rows: PositiveInt | None = 32
    """Validate on at most this many rows, spread evenly over the held-out text."""
    round_iterations: PositiveInt | None = 10
    """Steps between checks of the held-out loss. The copy is served after a check that it wins."""
