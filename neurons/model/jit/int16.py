"""Linear layers in 16-bit integers, of which an x86 CPU multiplies twice as many at once as floats.

Each row of inputs, and each of weights, is scaled to a fixed length and rounded. The two lengths multiply to
under 2³¹, so by the Cauchy-Schwarz inequality no sum overflows. A row's result depends on no other row.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from llvmlite import ir
from torch import Tensor

from neurons.model.jit.compiler import FLOAT, INT16, INT32, LANES, ROUNDER, Code, Compiled, Value, floats

Panel = tuple[Tensor, Tensor | None]  # some of a layer's weights [outputs, inputs], and their bias

INPUT_LENGTH, WEIGHT_LENGTH = 32_500, 65_000  # with room for the rounding of 250,000 numbers
LARGEST = 32_767
LEAST_SCALE = 1e-18  # for a row of zeros, or one whose squares would vanish
TILE_ROWS, TILE_VECTORS = 4, 2  # of outputs, whose sums stay in registers


class Int16Linear:
    """Weights in strips of one tile's outputs: [strips, pairs of inputs, outputs, a pair]."""

    def __init__(self, shape: Sequence[int], panels: Iterable[Panel], lanes: int = LANES) -> None:
        """Each panel but the last has a multiple of 32 outputs, so that it ends with a strip."""
        (self._outputs, self._inputs), width = shape, TILE_VECTORS * lanes
        count, depth, start = -(-self._outputs // width), -(-self._inputs // 2), 0
        strips = torch.empty(count, depth, width, dtype=torch.int32)
        scales, biases = torch.zeros(2, count * width, dtype=torch.float32)
        for weight, bias in panels:
            own = slice(start, start := start + len(weight))
            pairs = strips.new_zeros(-(-len(weight) // width), width, depth)
            _packing_kernel()(weight.float().contiguous(), *weight.shape, pairs, scales[own])
            strips[own.start // width :][: len(pairs)] = pairs.mT
            biases[own] = 0 if bias is None else bias.detach()
        self._kernel, self._packed = _product_kernel(lanes), (strips, scales, biases, self._outputs)

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> Self:
        return cls(weight.shape, [(weight, bias)])

    def __call__(self, x: Tensor) -> Tensor:
        *lead, _ = x.shape
        x, rows, inputs = floats(x.float().contiguous(), *lead, self._inputs), math.prod(lead), self._inputs
        y = x.new_empty(*lead, self._outputs)
        if rows:
            scratch = x.new_empty(rows * (inputs // 2 + 2))  # for the scales of x, and then its pairs
            self._kernel(x, rows, inputs, scratch, *self._packed, y)
        return y


@functools.cache
def _packing_kernel() -> Compiled:
    code = Code()
    _quantise(code, WEIGHT_LENGTH, *code.arguments(5))
    return Compiled(code)


@functools.cache
def _product_kernel(lanes: int) -> Compiled:
    code, width, vector = Code(), TILE_VECTORS * lanes, ir.VectorType(FLOAT, lanes)
    x, rows, inputs, x_scales, strips, scales, biases, outputs, y = code.arguments(9)
    x_pairs = code.address(x_scales, FLOAT, rows)
    _quantise(code, INPUT_LENGTH, x, rows, inputs, x_pairs, x_scales)
    code.barrier()
    depth, tiles = code.pieces(inputs, 2), code.pieces(rows, TILE_ROWS)
    share = code.pieces(width, tiles)  # of the next strip, that each tile fetches from memory
    with code.parallel_loop(code.pieces(outputs, width)) as strip, code.loop(tiles) as tile:
        # A tile that lacks rows repeats its last.
        own = [code.least(code.index((tile, TILE_ROWS), at), code.index(rows, -1)) for at in range(TILE_ROWS)]
        weights = code.address(strips, INT32, (strip, depth, width))
        ahead = code.address(weights, INT32, (depth, width), (tile, depth, share))
        lines = [code.address(x_pairs, INT32, (row, depth)) for row in own]
        for row, sums in zip(own, _tile(code, lanes, lines, weights, depth, ahead, share), strict=True):
            row_scale = code.splat(code.read(x_scales, FLOAT, row), lanes)
            for part, total in enumerate(sums):
                column = code.index((strip, width), part * lanes)
                scale = code.fmul(code.read(scales, vector, column), row_scale)
                result = code.fadd(
                    code.fmul(code.sitofp(total, vector), scale), code.read(biases, vector, column)
                )
                code.write_first(
                    code.sub(outputs, column), result, code.address(y, FLOAT, (row, outputs), column)
                )
    return Compiled(code)


def _quantise(code: Code, length: int, *arguments: Value) -> None:
    """Write x [rows, inputs] as pairs of integers, and each row's scale, which is NaN if any of it is."""
    x, rows, inputs, pairs, scales = arguments
    with code.parallel_loop(rows) as row:
        squares, top = code.variable(FLOAT(0)), code.variable(INT32(0))
        with code.loop(inputs) as at:
            value = code.read(x, FLOAT, (row, inputs), at)
            code.store(code.fadd(code.load(squares), code.fmul(value, value), flags=["reassoc"]), squares)
            size = code.and_(code.bitcast(value, INT32), INT32(0x7FFFFFFF))  # which sorts as the float does
            code.store(code.extern("llvm.smax.i32", INT32, code.load(top), size), top)
        by_length = code.fdiv(code.extern("llvm.sqrt.f32", FLOAT, code.load(squares)), FLOAT(length))
        by_top = code.fdiv(code.bitcast(code.load(top), FLOAT), FLOAT(LARGEST))
        scale = code.fadd(code.extern("llvm.maximum.f32", FLOAT, by_length, by_top), FLOAT(LEAST_SCALE))
        code.write(scale, scales, row)
        inverse, start = code.fdiv(FLOAT(1), scale), code.index((row, code.pieces(inputs, 2), 2))
        with code.loop(inputs) as at:
            shifted = code.fadd(code.fmul(code.read(x, FLOAT, (row, inputs), at), inverse), FLOAT(ROUNDER))
            code.write(code.trunc(code.bitcast(shifted, INT32), INT16), pairs, start, at)


def _tile(
    code: Code, lanes: int, lines: list[Value], weights: Value, depth: Value, ahead: Value, share: Value
) -> list[list[Value]]:
    """The sums [rows, vectors] of some rows of pairs with a strip. Meanwhile it prefetches from `ahead`."""
    ints, shorts = ir.VectorType(INT32, lanes), ir.VectorType(INT16, 2 * lanes)
    sums = [[code.variable(ints(None)) for _ in range(TILE_VECTORS)] for _ in lines]
    with code.loop(depth) as at:
        code.prefetch(code.address(ahead, INT32, (at, share)))
        parts = [code.read(weights, ints, (at, TILE_VECTORS * lanes), n * lanes) for n in range(TILE_VECTORS)]
        for line, totals in zip(lines, sums, strict=True):
            pair = code.splat(code.read(line, INT32, at), lanes)
            for total, part in zip(totals, parts, strict=True):
                products = _pair_products(code, code.bitcast(pair, shorts), code.bitcast(part, shorts))
                code.store(code.add(code.load(total), products), total)
    return [[code.load(total) for total in totals] for totals in sums]


def _pair_products(code: Code, first: Value, second: Value) -> Value:
    """The sums of neighbouring products, which LLVM knows for one instruction: x86's pmaddwd."""
    count = first.type.count
    wide = ir.VectorType(INT32, count)
    products = code.mul(code.sext(first, wide), code.sext(second, wide))
    return code.add(*(code.pick(products, list(range(start, count, 2))) for start in (0, 1)))
