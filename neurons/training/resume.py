"""What makes two runs the same run, and the checkpoint from which all participants go on."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from neurons.training.federation import Federation
from neurons.training.loop import Trainer
from neurons.training.output import Output
from protocol.errors import InputError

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
