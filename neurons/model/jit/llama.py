"""The small operators of a Llama's block, each in one call. A step of few rows pays by the call."""

import functools
import math

from llvmlite import ir
from torch import Tensor

from neurons.model.jit.attention import Shape
from neurons.model.jit.compiler import FLOAT, Code, Compiled, floats


def add_and_normalise(x: Tensor, change: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Add `change` to x [rows, width] in place, and give its RMSNorm."""
    (rows, width), result = x.shape, x.new_empty(x.shape)
    inputs = floats(x, rows, width), floats(change, rows, width), floats(weight, width)
    _norm_kernel(width, epsilon)(*inputs, rows, result)
    return result


def rotate(joined: Tensor, cos: Tensor, sin: Tensor, shape: Shape, scaling: float) -> None:
    """RoPE on the queries and keys of [rows, all heads, head size], in place. It scales the queries too."""
    rows, size = joined.shape[0], shape.head_size
    turns = floats(cos, rows, 1, size), floats(sin, rows, 1, size)
    _rope_kernel(shape, scaling)(floats(joined, rows, shape.all_heads, size), *turns, rows)


def swiglu(joined: Tensor) -> Tensor:
    """silu(gate) × up, from the two side by side."""
    rows, both = joined.shape
    result = joined.new_empty(rows, both // 2)
    _swiglu_kernel(both // 2)(floats(joined, rows, both), rows, result)
    return result


@functools.cache
def _norm_kernel(width: int, epsilon: float) -> Compiled:
    code = Code()
    x, change, weight, rows, result = code.arguments(5)
    with code.parallel_loop(rows) as row:
        squares = code.variable(FLOAT(0))
        with code.loop(width) as at:
            value = code.fadd(*(code.read(each, FLOAT, (row, width), at) for each in (x, change)))
            code.write(value, x, (row, width), at)
            code.store(code.fadd(code.load(squares), code.fmul(value, value), flags=["reassoc"]), squares)
        mean = code.fadd(code.fdiv(code.load(squares), FLOAT(width)), FLOAT(epsilon))
        scale = code.fdiv(FLOAT(1), code.extern("llvm.sqrt.f32", FLOAT, mean))
        with code.loop(width) as at:
            value = code.fmul(code.read(x, FLOAT, (row, width), at), scale)
            code.write(code.fmul(value, code.read(weight, FLOAT, at)), result, (row, width), at)
    return Compiled(code)


@functools.cache
def _rope_kernel(shape: Shape, scaling: float) -> Compiled:
    code, size, half = Code(), shape.head_size, ir.VectorType(FLOAT, shape.head_size // 2)
    joined, cosines, sines, rows = code.arguments(4)
    with code.parallel_loop(rows) as row:
        for start, count, scale in (0, shape.heads, scaling), (shape.heads, shape.kv_heads, 1.0):
            cos, sin = (
                code.fmul(code.read(each, half, (row, size)), half(scale)) for each in (cosines, sines)
            )
            with code.loop(start + count, start) as head:
                own = code.address(joined, FLOAT, (row, shape.all_heads * size), (head, size))
                first, second = code.read(own, half), code.read(own, half, half.count)
                code.write(code.fsub(code.fmul(first, cos), code.fmul(second, sin)), own)
                code.write(code.fadd(code.fmul(second, cos), code.fmul(first, sin)), own, half.count)
    return Compiled(code)


@functools.cache
def _swiglu_kernel(width: int) -> Compiled:
    code, part = Code(), ir.VectorType(FLOAT, math.gcd(width, 32))
    joined, rows, result = code.arguments(3)
    with code.parallel_loop(rows) as row, code.loop(width // part.count) as at:
        gate, up = (code.read(joined, part, (row, 2 * width), (at, part.count), skip) for skip in (0, width))
        silu = code.fdiv(gate, code.fadd(part(1.0), code.exp(code.fneg(gate))))
        code.write(code.fmul(silu, up), result, (row, width), (at, part.count))
    return Compiled(code)
