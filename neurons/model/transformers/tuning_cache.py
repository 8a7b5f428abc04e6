"""Tunings on disk: one small file for each model, precision and machine."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from loguru import logger

from neurons.model.transformers.fused.decoder import CACHE_DTYPES
from neurons.model.transformers.kernels import KERNELS
from neurons.model.transformers.layers import runner_weights
from neurons.model.transformers.runner import ModelRunner
from neurons.model.transformers.tuning import Tuning
from protocol.formats import Damaged, Format, NewerFormat
from protocol.storage import home, write_atomic

FORMAT = Format([lambda saved: saved.update(cache=None), lambda saved: saved.pop("rough", None)])
METHOD = 2  # raise it when there is a new speed-up to measure


def tuning_file(runner: ModelRunner, precision: str) -> Path:
    """Named by a hash of the model, a sample of its weights, the hardware, the libraries and the method."""
    device = runner.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu()
    facts = [METHOD, precision, device.type, hardware, torch.__version__, transformers.__version__]
    digest = hashlib.sha256(repr(facts).encode())
    for name, weight in runner_weights(runner).items():
        digest.update(repr((name, weight.shape, weight.flatten()[:64].tolist())).encode())
    return home() / "tuning" / f"{digest.hexdigest()[:32]}.json"


def read_tuning(path: Path) -> Tuning | None:
    """None where the file is missing or damaged, and the model must be measured again."""
    try:
        return FORMAT.read(path, _tuning)
    except (OSError, Damaged, NewerFormat):
        return None


def _tuning(saved: dict[str, Any]) -> Tuning:
    kernels = {role: KERNELS[name].name for role, name in saved["kernels"].items()}
    if saved["cache"] not in (None, *CACHE_DTYPES):
        raise ValueError("no such cache")
    return Tuning(kernels, bool(saved["trim"]), float(saved["loss"]), saved["cache"])


def write_tuning(path: Path, tuning: Tuning) -> None:
    """Processes that measure at once each write a whole, valid file, so it is no matter which stays."""
    try:
        write_atomic(path, FORMAT.encode(asdict(tuning), indent=1))
    except OSError as error:
        logger.warning(f"Cannot keep the tuning in {path} ({error.strerror}); the next start measures again.")


def _cpu() -> list[tuple[str, object]]:
    return sorted((key, value) for key, value in torch.cpu.get_capabilities().items() if "num_" not in key)
