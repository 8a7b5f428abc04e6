"""Faster modules, and swapping them into whatever model was loaded."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from psutil import virtual_memory
from torch import Tensor, nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from neurons.model.devices import free_bytes
from neurons.model.jit.int16 import Panel
from neurons.model.memory import give_back, trim_heap
from neurons.model.transformers.kernels import PANEL, PLAIN, Kernel, Multiply, one_thread
from neurons.model.transformers.runner import HEAD, Focus, ModelRunner

# Half-precision weights that compute in float32 are widened once if that takes under this share of the free
# memory, and otherwise at each use, which takes twice as long.
WIDE_SHARE = 0.6
LINEAR = (nn.Linear, Conv1D)
_TANH_GELUS = (activations.NewGELUActivation, activations.GELUTanh, activations.FastGELUActivation)


@dataclass(frozen=True)
class Layer:
    """A linear layer as it was loaded."""

    name: str
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None

    @property
    def role(self) -> str:
        """What it has in common with its like in the other blocks, such as "mlp.c_fc"."""
        return re.sub(r"^.*\.\d+\.", "", self.name)

    @classmethod
    def of(cls, name: str, module: Any) -> "Layer":
        return cls(name, module.weight.T if type(module) is Conv1D else module.weight, module.bias)

    def prepare(self, kernel: Kernel) -> Multiply:
        pieces = _trimming(self._panels(kernel, kernel.panel))
        if kernel.join:
            return kernel.join(self.weight.shape, pieces)
        panels = [kernel.prepare(*piece) for piece in pieces]
        return panels[0] if len(panels) == 1 else lambda x: torch.cat([panel(x) for panel in panels], -1)

    def imitate(self, kernel: Kernel) -> Multiply:
        """A slow stand-in for `prepare`, which holds no second copy of the weights."""
        return lambda x: torch.cat([kernel.imitate(x, *panel) for panel in self._panels(kernel, PANEL)], -1)

    def _panels(self, kernel: Kernel, most: int | None) -> Iterator[Panel]:
        outputs, inputs = self.weight.shape
        rows = max(32, most // inputs // 32 * 32) if most else outputs
        centre = None
        if self.name == HEAD and kernel.rounds:
            # Softmax ignores what all logits share, and rounding does not: gpt2's lie near -100.
            centre = self.weight[:: max(1, outputs // 1_024)].float().mean(0)
        for start in range(0, outputs, rows):
            weight = self.weight[start : start + rows]
            bias = None if self.bias is None else self.bias[start : start + rows]
            yield weight if centre is None else weight - centre, bias


def _trimming(panels: Iterator[Panel]) -> Iterator[Panel]:
    """Packing leaves holes in the heap, which in a large layer, of several panels, are worth giving back."""
    for count, panel in enumerate(panels, 1):
        yield panel
        if count % 2 == 0:
            trim_heap()


class FastLinear(nn.Module):
    def __init__(self, layer: Layer, multiply: Multiply, focus: Focus, trim: bool) -> None:
        super().__init__()
        self.multiply, self.outputs = multiply, len(layer.weight)
        self.focus, self.trim = focus, trim
        self.weight = torch.empty(0, device=layer.weight.device)  # some models ask for its dtype

    def forward(self, x: Tensor) -> Tensor:
        focus, multiply = self.focus, self.multiply
        if not self.trim or x.shape[:-1] != focus.shape or focus.keep >= x.shape[1]:
            return multiply(x)
        result = x.new_full((*focus.shape, self.outputs), focus.filler)
        result[:, -focus.keep :] = multiply(x[:, -focus.keep :].contiguous())
        return result


class SigmoidGelu(nn.Module):
    """GELU's tanh form, as x·sigmoid(2u): the same function in under half the time of torch's tanh."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu":
            return nn.functional.gelu(x, approximate="tanh")
        scale = 2 * (2 / torch.pi) ** 0.5
        return torch.addcmul(x.new_full((), scale), x, x, value=scale * 0.044715).mul_(x).sigmoid_().mul_(x)


def linear_layers(runner: ModelRunner) -> list[Layer]:
    """Those that the model calls. One whose weights it reads for itself must stay as it is."""
    modules: dict[str, Any] = dict(runner.model.named_modules()) | {HEAD: runner.head}
    usual = runner.model.dtype == torch.float32
    names = [name for name in [*runner.called, HEAD] if usual and type(modules[name]) in LINEAR]
    return [Layer.of(name, modules[name]) for name in names if modules[name].weight.is_floating_point()]


def runner_weights(runner: ModelRunner) -> dict[str, Tensor]:
    """Every parameter and buffer, under each of its names."""
    whole = nn.ModuleDict({"model": runner.model, "head": runner.head})
    return dict(
        [*whole.named_parameters(remove_duplicate=False), *whole.named_buffers(remove_duplicate=False)]
    )


def try_kernels(
    runner: ModelRunner, layers: list[Layer], kernels: Mapping[str, Kernel], *, trim: bool = False
) -> None:
    """Give each layer an imitation of the kernel of its role."""
    for layer in layers:
        _put(runner, layer, layer.imitate(kernels.get(layer.role, PLAIN)), trim)


def pack_kernels(runner: ModelRunner, kernels: Mapping[str, Kernel], *, trim: bool) -> None:
    """Give each layer the kernel of its role for good, and release its loaded weights.

    With `trim`, the last layers skip the columns that nobody reads.
    """
    users = Counter(weight.data_ptr() for weight in runner_weights(runner).values())
    layers, fast = linear_layers(runner), {role for role in kernels if kernels[role] is not PLAIN}
    # The output layer, the largest, is last in the list: it goes late enough to reuse freed memory, and
    # early enough not to be left running alone.
    waiting = [*layers[len(layers) // 2 :], *reversed(layers[: len(layers) // 2])]
    narrow = [
        layer.weight for layer in layers if layer.weight.dtype != PLAIN.weights and layer.role not in fast
    ]
    free = free_bytes(runner.device)
    widens = 4 * sum(map(torch.numel, narrow)) < WIDE_SHARE * (
        virtual_memory().available if free is None else free
    )
    del layers, narrow

    def pack_next(_: int) -> None:
        layer = waiting.pop()
        kernel = kernels.get(layer.role, PLAIN)
        if kernel is PLAIN and layer.weight.dtype != PLAIN.weights and not widens:
            _put(runner, layer, layer.imitate(PLAIN), trim)
            return
        _put(runner, layer, layer.prepare(kernel), trim)
        copied = kernel.packs or kernel.weights != layer.weight.dtype
        if copied and users[layer.weight.data_ptr()] == 1:
            give_back(layer.weight)

    # Packing is single-threaded, so a CPU packs layers side by side. MPS is not safe across threads.
    most = 4 if runner.device.type == "cpu" else 1
    with one_thread() as threads, ThreadPoolExecutor(min(most, threads)) as pool:
        list(pool.map(pack_next, range(len(waiting))))


def _put(runner: ModelRunner, layer: Layer, multiply: Multiply, trim: bool) -> None:
    trim = trim and layer.name in runner.after_attention
    module = FastLinear(layer, multiply, runner.focus, trim)
    if layer.name == HEAD:
        runner.head = module
    else:
        runner.model.set_submodule(layer.name, module)


def swap_activations(runner: ModelRunner) -> None:
    for name, module in list(runner.model.named_modules()):
        if type(module) in _TANH_GELUS:
            runner.model.set_submodule(name, SigmoidGelu())
