"""Faster modules, and swapping them into whatever model was loaded."""

import re
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from neurons.model.kernels import PLAIN, Kernel, Multiply
from neurons.model.memory import give_back
from neurons.model.network import HEAD, Focus, Network

_TANH_GELUS = (activations.NewGELUActivation, activations.GELUTanh, activations.FastGELUActivation)


@dataclass(frozen=True)
class Layer:
    """A linear layer as it was loaded."""

    name: str
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    prepared: dict[Kernel, Multiply] = field(default_factory=dict)  # so that nothing is packed twice

    @property
    def role(self) -> str:
        """What it has in common with its like in the other blocks, such as "mlp.c_fc"."""
        return re.sub(r"^.*\.\d+\.", "", self.name)

    def prepare(self, kernel: Kernel) -> Multiply:
        if kernel not in self.prepared:
            # Softmax ignores what all logits share, and rounding does not: gpt2's lie near -100.
            centred = self.name == HEAD and kernel.rounds
            weight = self.weight - self.weight.mean(0) if centred else self.weight
            self.prepared[kernel] = kernel.prepare(weight, self.bias)
        return self.prepared[kernel]


class FastLinear(nn.Module):
    def __init__(self, multiply: Multiply, outputs: int, focus: Focus | None, device: torch.device) -> None:
        super().__init__()
        self.multiply = multiply
        self.outputs = outputs
        self.focus = focus
        self.weight = torch.empty(0, device=device)  # some models ask a layer for its weight's dtype

    def forward(self, x: Tensor) -> Tensor:
        focus = self.focus
        if focus is None or x.shape[:-1] != focus.shape or focus.keep >= x.shape[1]:
            return self.multiply(x)
        result = x.new_zeros(*focus.shape, self.outputs)
        result[:, -focus.keep :] = self.multiply(x[:, -focus.keep :].contiguous())
        return result


class SigmoidGelu(nn.Module):
    """GELU's tanh form, as x·sigmoid(2u): the same function in under half the time of torch's tanh."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu":
            return nn.functional.gelu(x, approximate="tanh")
        scale = 2 * (2 / torch.pi) ** 0.5
        return torch.addcmul(x.new_full((), scale), x, x, value=scale * 0.044715).mul_(x).sigmoid_().mul_(x)


def linear_layers(network: Network) -> list[Layer]:
    """Those that the model calls. One whose weights it reads for itself must stay as it is."""
    modules = dict(network.model.named_modules()) | {HEAD: network.head}
    found = [(name, modules[name]) for name in [*network.called, HEAD]]
    return [
        Layer(name, module.weight.T if type(module) is Conv1D else module.weight, module.bias)
        for name, module in found
        if type(module) in (nn.Linear, Conv1D) and module.weight.dtype == torch.float32
    ]


def swap_linears(
    network: Network,
    layers: list[Layer],
    kernels: Mapping[str, Kernel],
    *,
    trim: bool = False,
    free: bool = False,
) -> None:
    """Give each layer the kernel of its role.

    With `trim`, the last layers skip the columns that nobody reads. With `free`, the loaded weights are
    released as they are replaced, so `layers` must not be used again.
    """
    loaded = [*network.model.named_parameters(remove_duplicate=False), *network.head.named_parameters()]
    users = Counter(weight.data_ptr() for _, weight in loaded)

    def swap(layer: Layer) -> None:
        kernel = kernels.get(layer.role, PLAIN)
        focus = network.focus if trim and layer.name in network.after_attention else None
        module = FastLinear(layer.prepare(kernel), len(layer.weight), focus, layer.weight.device)
        if layer.name == HEAD:
            network.head = module
        else:
            network.model.set_submodule(layer.name, module)
        if free and kernel is not PLAIN and users[layer.weight.data_ptr()] == 1:
            give_back(layer.weight)

    # Packing is single-threaded. The output layer, the largest, is last in the list: it goes late enough
    # to reuse memory that others have freed, and early enough not to be left running alone.
    order = [*layers[: len(layers) // 2], *reversed(layers[len(layers) // 2 :])]
    with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
        list(pool.map(swap, order))


def swap_activations(network: Network) -> None:
    for name, module in list(network.model.named_modules()):
        if type(module) in _TANH_GELUS:
            network.model.set_submodule(name, SigmoidGelu())
