"""Ways to multiply by a linear layer's weights. Each takes float32 and gives float32."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import linear

from neurons.model.jit.int16 import Int16Linear, Panel

Multiply = Callable[[Tensor], Tensor]
PANEL = 4 << 20  # weights that fit a CPU's cache
_TYPICAL_ROWS = 16  # a hint for oneDNN's layout; any number of rows works


@dataclass(frozen=True)
class Kernel:
    name: str
    prepare: Callable[[Tensor, Tensor | None], Multiply]  # from weights [outputs, inputs] and a bias
    weights: torch.dtype = torch.float32
    arithmetic: torch.dtype = torch.float32
    panel: int | None = None  # the most weights to give it at once
    packs: bool = False  # into memory of its own; any other uses weights of its dtype where they lie
    # For one that packs a layer's panels into one piece: from the layer's shape, and those.
    join: Callable[[Sequence[int], Iterable[Panel]], Multiply] | None = None

    @property
    def rounds(self) -> bool:
        return self.weights != torch.float32

    def imitate(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """What it would give, with nothing prepared or kept."""
        if not self.arithmetic.is_floating_point:
            return self.prepare(weight, bias)(x)
        return _cast(self.arithmetic)(weight.to(self.weights), bias)(x)


def _cast(dtype: torch.dtype) -> Callable[[Tensor, Tensor | None], Multiply]:
    def prepare(weight: Tensor, bias: Tensor | None) -> Multiply:
        if dtype != torch.float32:
            weight = weight.contiguous()  # MPS aborts on a transposed one
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        return lambda x: linear(x.to(weight), weight, bias).float()

    return prepare


def _onednn(dtype: torch.dtype) -> Callable[[Tensor, Tensor | None], Multiply]:
    def prepare(weight: Tensor, bias: Tensor | None) -> Multiply:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), _TYPICAL_ROWS)
        bias = None if bias is None else bias.to(dtype)
        multiply = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: multiply(x.to(dtype), packed, bias, "none", [], "").float()

    return prepare


def _fbgemm(weight: Tensor, bias: Tensor | None) -> Multiply:
    """A step of a stream reads every weight for a few rows, so half the bytes is nearly twice the speed."""
    weight = weight.float().contiguous()
    if not all(abs(extreme) <= torch.finfo(torch.float16).max for extreme in weight.aminmax()):
        # Packing would make these ordinary numbers, NaN included, and so hide a broken model.
        return PLAIN.prepare(weight.clone(), bias)
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    operator = torch.ops.quantized.linear_dynamic_fp16.op

    def multiply(x: Tensor) -> Tensor:
        # Or torch asks the packed weights for __torch_function__, and each call pays for a C++ exception.
        with torch._C.DisableTorchFunction():
            return cast(Tensor, operator(x, packed))

    return multiply


PLAIN = Kernel("float32", _cast(torch.float32))
PACKED = Kernel("packed float32", _onednn(torch.float32), packs=True)
# FBGEMM reads all its weights again for every six rows, so they must fit the CPU's cache.
HALF_WEIGHTS = Kernel("float16 weights", _fbgemm, torch.float16, panel=PANEL, packs=True)
INT16 = Kernel("int16", Int16Linear.of, torch.int16, torch.int16, PANEL, packs=True, join=Int16Linear)
PACKED_BFLOAT16 = Kernel(
    "packed bfloat16", _onednn(torch.bfloat16), torch.bfloat16, torch.bfloat16, packs=True
)
BFLOAT16 = Kernel("bfloat16", _cast(torch.bfloat16), torch.bfloat16, torch.bfloat16)
FLOAT16 = Kernel("float16", _cast(torch.float16), torch.float16, torch.float16)
KERNELS = {
    kernel.name: kernel for kernel in (PLAIN, PACKED, HALF_WEIGHTS, INT16, PACKED_BFLOAT16, BFLOAT16, FLOAT16)
}


def candidates(device: torch.device, precision: str) -> list[Kernel]:
    """The kernels that work here and meet `precision`, which is a dtype's name, "half" or "auto"."""
    if device.type == "cpu":
        exact = [PLAIN, PACKED] if _works(PACKED, device) else [PLAIN]
        bfloat16 = [PACKED_BFLOAT16] if _works(PACKED_BFLOAT16, device) else []
        float16 = [HALF_WEIGHTS] if _works(HALF_WEIGHTS, device) else []
        is_suited = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        integers = [INT16] if is_suited and _works(INT16, device) else []
    else:
        exact, float16, integers = [PLAIN], [FLOAT16], []
        bfloat16 = [BFLOAT16] if _works(BFLOAT16, device) else []
    # A CPU emulates what it lacks, many times slower; that is only for one who asks for it by name.
    return {
        "float32": exact,
        "bfloat16": bfloat16 or [BFLOAT16],
        "float16": float16 or [FLOAT16],
        "half": float16 + integers + bfloat16 or [FLOAT16],
        "auto": exact + float16 + integers + bfloat16,
    }[precision]


def _works(kernel: Kernel, device: torch.device) -> bool:
    """These operators differ between builds and CPUs, and some are private to torch, so each is tried."""
    weight = torch.eye(32, device=device)
    try:
        return torch.allclose(kernel.prepare(weight, weight[0])(weight), weight + weight[0])
    except (AttributeError, RuntimeError):
        return False


@contextmanager
def one_thread() -> Iterator[int]:
    """Torch's operators use one thread meanwhile. Yields how many they had."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)
