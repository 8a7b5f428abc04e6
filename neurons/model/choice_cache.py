"""Tuning choices on disk: one small file for each model, precision and machine."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import torch
import transformers
from loguru import logger

from neurons.model.kernels import KERNELS
from neurons.model.network import Network
from neurons.model.tuning import Choices
from protocol.storage import home, write_atomic

FORMAT = 1


def choice_file(network: Network, precision: str) -> Path:
    """Named by a hash of the model, a sample of its weights, the hardware, the libraries and the format.

    So retrained weights are measured again, and no version ever reads another's file.
    """
    device = network.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu()
    facts = [FORMAT, precision, device.type, hardware, torch.__version__, transformers.__version__]
    digest = hashlib.sha256(repr(facts).encode())
    for name, weight in [*network.model.named_parameters(), *network.head.named_parameters()]:
        digest.update(repr((name, weight.shape, weight.flatten()[:64].tolist())).encode())
    return home() / "tuning" / f"{digest.hexdigest()[:32]}.json"


def read_choices(path: Path) -> Choices | None:
    """None where the file is missing or damaged, and the model must be measured again."""
    try:
        saved = json.loads(path.read_bytes())
        choices = Choices(dict(saved["kernels"]), bool(saved["trim"]), float(saved["loss"]))
        return (
            choices if saved["format"] == FORMAT and set(choices.kernels.values()) <= set(KERNELS) else None
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_choices(path: Path, choices: Choices) -> None:
    """Processes that measure at once each write a whole, valid file, so it is no matter which stays."""
    try:
        write_atomic(path, json.dumps({"format": FORMAT, **asdict(choices)}, indent=1).encode())
    except OSError as error:
        logger.warning(f"Cannot keep the tuning in {path} ({error.strerror}); the next start measures again.")


def _cpu() -> list[tuple[str, object]]:
    return sorted((key, value) for key, value in torch.cpu.get_capabilities().items() if "num_" not in key)
