"""A run's folder: its log, its checkpoints, resuming from them, and in the end an ordinary model."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor
from transformers import PreTrainedModel

from neurons.config.train import CHECKPOINTS, LOG
from neurons.model.transformers.tokenizer import HubTokenizer
from neurons.training import checkpoints
from neurons.training.federation import Federation
from neurons.training.loop import Trainer
from protocol.errors import InputError
from protocol.formats import Format
from protocol.storage import replacing

LOG_FORMAT = Format()


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._log = folder / LOG
        self._checkpoints = folder / CHECKPOINTS

    def saved(self) -> dict[Path, dict[str, Any]]:
        """The checkpoints and their notes."""
        return {path: checkpoints.read_notes(path) for path in self._checkpoints.glob("step-*.safetensors")}

    def save(self, name: str, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> Path:
        with self._log.open("ab") as file:
            os.fsync(file.fileno())
        path = self._checkpoints / f"{name}.safetensors"
        checkpoints.save(path, tensors, notes)
        return path

    def keep_only(self, kept: Path | None) -> None:
        for path in self._checkpoints.glob("step-*.safetensors"):
            if path != kept:
                path.unlink()

    def log(self, entry: Mapping[str, Any]) -> int:
        """Add a line, and return the log's size."""
        with self._log.open("ab") as file:
            file.write(LOG_FORMAT.encode(dict(entry), allow_nan=False) + b"\n")
            return file.tell()

    def rewind_log(self, size: int) -> None:
        """Forget the steps after a checkpoint, which are about to be made again."""
        with self._log.open("ab") as file:
            file.truncate(min(size, file.tell()))

    def export(self, model: PreTrainedModel, tokenizer: HubTokenizer) -> None:
        checkpoints.require_finite(dict(model.named_parameters()))
        with checkpoints.drafts(self._checkpoints) as draft:
            model.save_pretrained(draft)
            tokenizer.hf.save_pretrained(draft)
            # Without config.json a folder is no model, so a kill leaves none that looks whole.
            for path in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda p: p.name == "config.json"):
                with replacing(self.folder / path.relative_to(draft), path):
                    shutil.copymode(draft / "config.json", path)  # safetensors ignores the umask


@contextmanager
def claim(folder: Path) -> Iterator[Output]:
    """A folder that is new, empty or an earlier run's, and that no other process is training in."""
    output = Output(folder)
    if folder.exists() and not output.saved():
        ours = {LOG, CHECKPOINTS} if (folder / CHECKPOINTS).is_dir() else set()
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else [""]
        if any(name not in ours and not name.startswith((".", "participant-")) for name in names):
            raise InputError(
                f"{folder} holds other files and no checkpoint. Give --output a new or empty folder."
            )
    try:
        (folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / CHECKPOINTS / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another process is training in {folder}. Give each its own --output; "
            "under torchrun, {rank} in it stands for the participant's number."
        ) from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another --output.") from error
    with lock:
        yield output


# The rest of the settings change what a step does, and so must stay as they were.
FREE_SETTINGS = {
    *("epochs", "steps", "accumulation", "checkpoint_every", "round_timeout"),
    *("validation_every", "validation_rows", "validation_path"),
}


def digest(weights: Mapping[str, Tensor]) -> str:
    total = hashlib.sha256()
    for weight in weights.values():
        total.update(weight.detach().cpu().contiguous().numpy().data)
    return total.hexdigest()


def identify(trainer: Trainer, base: str) -> dict[str, Any]:
    """`base` is the digest of the weights before any training. The keys are fit to show to a user."""
    settings = trainer.settings.model_dump(mode="json", exclude=FREE_SETTINGS)
    return {
        "MODEL": base,
        "number of participants": trainer.federation.size,
        **{f"--train.{name}": value for name, value in settings.items()},
        # Only the product changes an update, so a run that lacks memory can resume with smaller batches.
        "--dataset.batch_size times --train.accumulation": trainer.step_rows,
        "--dataset.block_size": trainer.dataset.block_size,
        "training text": trainer.data.training.digest,
        "length of a round": trainer.plan.period,
    }


def agree(federation: Federation, facts: Mapping[str, Any]) -> None:
    """Refuse to go on unless every participant has the same `facts`."""
    hashes = [int.from_bytes(hashlib.sha256(json.dumps(v).encode()).digest()[:7]) for v in facts.values()]
    table = federation.gather(hashes)
    for name, column in zip(facts, zip(*table, strict=True), strict=True):
        if len(set(column)) > 1:
            raise InputError(f"the participants differ in {name}. Give them all the same.")


def find_checkpoint(
    output: Output, trainer: Trainer, identity: Mapping[str, Any], seed: int | None
) -> tuple[Path, dict[str, Any]] | None:
    """The latest that every participant has. A note's `clock` counts the steps of the one with most data."""
    saved = {notes["clock"]: (path, notes) for path, notes in output.saved().items()}
    for _, notes in saved.values():
        changed = [name for name, value in identity.items() if notes["identity"].get(name) != value]
        changed += ["--dataset.seed"] if seed not in (None, notes["seed"]) else []
        if changed:
            raise InputError(
                f"{output.folder} holds a run with another {changed[0]}. "
                "Repeat its command to resume it, or choose another --output."
            )
    # A checkpoint is deleted only once all have the next, so a kill leaves them at most one apart.
    clocks = [clock for (clock,) in trainer.federation.gather([max(saved, default=0)])]
    clock = min(clocks)
    lost = clock not in saved if clock else max(clocks) > trainer.plan.period
    if any(flag for (flag,) in trainer.federation.gather([lost])):
        raise InputError(
            f"participant {clocks.index(clock)} lacks the last round's checkpoint. "
            "Restore its folder, or give everyone a new --output."
        )
    if clock > trainer.plan.length:
        raise InputError(
            f"{output.folder} holds a run of {clock:,} steps, more than you now ask for. "
            "Ask for at least that, or choose another --output."
        )
    return saved.get(clock)
