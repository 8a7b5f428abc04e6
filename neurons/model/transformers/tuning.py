"""Choosing speed-ups by measurement, keeping the choice for each model and machine, and applying it."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from loguru import logger

from neurons.model.backend import LOSS_BUDGET
from neurons.model.jit.compiler import can_compile
from neurons.model.transformers.fused.decoder import CACHE_DTYPES, FusedRunner
from neurons.model.transformers.kernels import HALF_WEIGHTS, KERNELS, PLAIN, Kernel, candidates
from neurons.model.transformers.layers import (
    Layer,
    pack_kernels,
    runner_weights,
    swap_activations,
    try_kernels,
)
from neurons.model.transformers.probe import MISFITS, Probe, time_kernels
from neurons.model.transformers.runner import ModelRunner
from protocol.formats import Damaged, Format, NewerFormat
from protocol.storage import home, write_atomic

LEAST_GAIN = 1.05  # a smaller gain could be noise
EXACT_BUDGET = 1e-4  # nats a token, for the figures that settle close contests
LEAST_WIDTH = 128  # below this, calling a kernel takes longer than running it
PROBE_SHORT_ROW = 96  # tokens, so that the probe's longest row is read as a long one is


@dataclass(frozen=True)
class Tuning:
    kernels: dict[str, str] = field(default_factory=dict)  # by role; a role left out is plain float32
    trim: bool = False
    loss: float = 0.0  # nats a token on the probe text
    cache: str | None = None  # the dtype of the fused step's cache; None keeps the model's own step

    @property
    def precision(self) -> str:
        """In a few words, the arithmetic of most of the model."""
        counts = Counter(name.removeprefix("packed ") for name in self.kernels.values())
        name, roles = counts.most_common(1)[0] if counts else (PLAIN.name, 0)
        if name == HALF_WEIGHTS.name:
            return f"float32 with {name}"
        return name if roles == len(self.kernels) else f"mostly {name}"

    def __str__(self) -> str:
        roles: dict[str, list[str]] = {}
        for role, name in self.kernels.items():
            roles.setdefault(name, []).append(role)
        where = [
            f"{name} in {', '.join(found) if len(roles) > 1 else 'the linear layers'}"
            for name, found in roles.items()
        ]
        where += [f"a fused step with a {self.cache} cache"] if self.cache else []
        return f"{'; '.join(where) or PLAIN.name}, which loses {self.loss:.5f} nats a token on the probe text"


def worth_measuring(layers: list[Layer], precision: str) -> bool:
    widths = [min(layer.weight.shape) for layer in layers]
    return bool(widths) and (max(widths) >= LEAST_WIDTH or precision not in ("auto", "float32"))


def choose(runner: ModelRunner, layers: list[Layer], precision: str, probe_ids: Sequence[int]) -> Tuning:
    """Try each speed-up on `runner`, which is left as it was. `precision` is as in `kernels.candidates`."""
    probe = Probe(runner, probe_ids)
    with _restoring(runner):
        swap_activations(runner)
        try_kernels(runner, layers, {}, trim=True)
        if not probe.runs():
            return Tuning()
        trim = probe.trimming_loss() < EXACT_BUDGET
        # Only a model small enough to be read in float32 has room for wide weights.
        small = all(layer.weight.dtype == torch.float32 for layer in layers)
        offered = candidates(runner.device, precision)
        if precision == "auto":  # bfloat16's noise alone moves a short text's loss by 0.001 nats a token
            offered = [kernel for kernel in offered if kernel.arithmetic != torch.bfloat16]
            offered = [kernel for kernel in offered if small or kernel.rounds] or offered
        ranked = _fastest_first(layers, offered)
        if precision in ("bfloat16", "float16"):
            kernels = {layer.role: ranked[0] for layer in layers}
            try_kernels(runner, layers, kernels)
            loss = probe.loss()
        else:
            budget = LOSS_BUDGET if precision == "half" else EXACT_BUDGET
            kernels, loss = _fit_budget(runner, layers, ranked, probe, budget)
        cache, loss = _narrowest_cache(runner, probe, precision, loss)
    return Tuning({role: kernel.name for role, kernel in kernels.items()}, trim, loss, cache)


def apply(runner: ModelRunner, tuning: Tuning) -> None:
    """For good: the loaded weights are released."""
    if tuning.kernels:
        swap_activations(runner)
        pack_kernels(runner, {role: KERNELS[name] for role, name in tuning.kernels.items()}, trim=tuning.trim)


def _narrowest_cache(
    runner: ModelRunner, probe: Probe, precision: str, loss: float
) -> tuple[str | None, float]:
    """The cache on which the fused step predicts as the model does, if there is one, and the loss with it."""
    for name in ["float32"] if precision == "float32" else CACHE_DTYPES:
        if not (fused := FusedRunner.of(runner, name)):
            break
        fused.short_row = PROBE_SHORT_ROW
        with suppress(*MISFITS):
            if (found := probe.decoding_loss(fused.prefill)) < 2 * loss + EXACT_BUDGET:
                return name, max(loss, found)
    return None, loss


@contextmanager
def _restoring(runner: ModelRunner) -> Iterator[None]:
    modules, head = dict(runner.model.named_modules()), runner.head
    try:
        yield
    finally:
        runner.head = head
        for name, module in modules.items():
            if runner.model.get_submodule(name) is not module:
                runner.model.set_submodule(name, module)


def _fastest_first(layers: list[Layer], kernels: list[Kernel]) -> list[Kernel]:
    """Where plain float32 is allowed, only the kernels that beat it."""
    if len(kernels) == 1:
        return kernels
    seconds = time_kernels(layers, kernels)
    limit = seconds.get(PLAIN.name, float("inf")) / LEAST_GAIN
    return sorted(
        (kernel for kernel in kernels if seconds[kernel.name] < limit), key=lambda k: seconds[k.name]
    )


def _fit_budget(
    runner: ModelRunner, layers: list[Layer], ranked: list[Kernel], probe: Probe, budget: float
) -> tuple[dict[str, Kernel], float]:
    """Give each role the fastest kernel that keeps the whole model within the budget."""
    weights: Counter[str] = Counter()
    for layer in layers:
        weights[layer.role] += layer.weight.numel()
    chosen = {role: PLAIN for role, _ in weights.most_common()}
    loss = 0.0
    try_kernels(runner, layers, {})

    for kernel in ranked:
        left = [role for role in chosen if chosen[role] is PLAIN]
        for roles in [left, *([role] for role in left if len(left) > 1)]:  # all at once, or else one by one
            changed = [layer for layer in layers if layer.role in roles and chosen[layer.role] is PLAIN]
            try_kernels(runner, changed, dict.fromkeys(roles, kernel))
            if changed and (found := probe.loss()) < budget:
                loss = found
                chosen.update(dict.fromkeys(roles, kernel))
            else:
                try_kernels(runner, changed, {})
    return chosen, loss


FORMAT = Format([lambda saved: saved.update(cache=None), lambda saved: saved.pop("rough", None)])
METHOD = 3  # raise it when there is a new speed-up to measure


def tuning_file(runner: ModelRunner, precision: str) -> Path:
    """Named by a hash of the model, a sample of its weights, the hardware, the libraries and the method."""
    device = runner.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else (_cpu(), can_compile())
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
