"""The device that a model runs on: which are usable, and how much memory they have left."""

import torch
from loguru import logger

from protocol.errors import InputError


def pick_device(asked: str) -> torch.device:
    """The device that --neuron.device names. `auto` takes the first that works."""
    gpus = [f"cuda:{n}" for n in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    present = ["cuda", *gpus] if gpus else []
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if asked == "auto":
        return torch.device(next(name for name in present if name != "cuda:0" and _usable(name)))
    if asked not in present:
        raise InputError(f"--neuron.device {asked}: this machine's torch has only {', '.join(present)}.")
    if fault := _fault(asked):
        raise InputError(f"--neuron.device {asked}: torch {torch.__version__} cannot use it ({fault}).")
    return torch.device(asked)


def free_bytes(device: torch.device) -> int | None:
    """The memory that a GPU can still give this process. None on a CPU, or where torch cannot tell."""
    if device.type == "cuda" and torch.cuda.is_available():
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    if device.type == "mps" and torch.backends.mps.is_available():
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return None


def gpus_named(device: torch.device) -> list[torch.device]:
    """`cuda` with no number names them all."""
    is_all = device == torch.device("cuda")
    return [torch.device("cuda", n) for n in range(torch.cuda.device_count())] if is_all else [device]


def is_device_error(error: BaseException) -> bool:
    """Whether the device is at fault, and not what it was asked to compute."""
    return isinstance(error, torch.AcceleratorError) or is_out_of_memory(error)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an error of its own for it. MPS and the CPU raise a RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "Invalid buffer size")
    said = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _usable(name: str) -> bool:
    if fault := _fault(name):
        logger.warning(f"torch {torch.__version__} cannot use {name} ({fault}), so it is passed over.")
    return not fault


def _fault(name: str) -> str | None:
    """Why a device cannot compute. torch lists a GPU even where it was built with no kernels for it."""
    try:
        torch.ones(1, device=name).add(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return None
