"""A checkpoint is one safetensors file: weights, optimiser state, and JSON in its metadata."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from protocol.errors import InputError

FORMAT = 1


def save(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    """Leave `path` either as it was or whole. Its folder must belong to this process."""
    plain = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    with drafts(path.parent) as folder:
        save_file(plain, folder / path.name, {"logitnet": json.dumps({"format": FORMAT, **notes})})
        publish(folder / path.name, path)


def read_notes(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            notes: dict[str, Any] = json.loads(file.metadata()["logitnet"])
        newer = notes["format"] > FORMAT
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"the checkpoint {path} is damaged. Move it away to start without it.") from error
    if newer:
        raise InputError(f"the checkpoint {path} comes from a newer logitnet. Upgrade to use it.")
    return notes


def restore(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill `tensors` in place, one at a time."""
    with safe_open(path, "pt") as file, torch.no_grad():
        for name, tensor in tensors.items():
            tensor.copy_(file.get_tensor(name))


@contextmanager
def drafts(parent: Path) -> Iterator[Path]:
    """An empty folder for unfinished files. Its name is fixed, so what a kill left is removed next time."""
    folder = parent / ".draft"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    except SafetensorError as error:
        raise OSError(f"cannot write weights to {parent}: {error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(draft: Path, path: Path) -> None:
    """Rename a finished file, once it would survive a power cut."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(exist_ok=True)
    draft.replace(path)
