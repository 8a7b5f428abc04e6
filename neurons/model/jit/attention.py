"""Attention for one new token a row, over a paged cache. Each key and value is read once for its heads."""

import functools
import math
from dataclasses import dataclass

import torch
from llvmlite import ir

from neurons.model.jit.compiler import FLOAT, INDEX, INT32, Code, Compiled, Value, converts_halves

PAGE = 32  # tokens
SCORES = ir.VectorType(FLOAT, PAGE)


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def group(self) -> int:
        """The heads that share keys and values."""
        return self.heads // self.kv_heads

    @property
    def all_heads(self) -> int:
        """Of queries, keys and values together."""
        return self.heads + 2 * self.kv_heads


@functools.cache
def attention_kernel(shape: Shape, dtype: torch.dtype) -> Compiled:
    """It stores each row's keys and values at its position, and then attends to all up to there.

    Its arguments: scaled queries, keys and values [rows, all their heads, head size]; the rows; a layer's
    cache, laid out as in `PagedCache`; positions [rows]; pages [rows, most]; most; and zeros [rows, width],
    for the result.
    """
    if dtype == torch.float16 and not converts_halves():
        raise RuntimeError("this CPU has no float16")
    writer = _Writer(shape, ir.HalfType() if dtype == torch.float16 else FLOAT)
    writer.store_new()
    writer.code.barrier()  # a row may be a later token of another
    writer.attend()
    return Compiled(writer.code)


class _Writer:
    def __init__(self, shape: Shape, kind: ir.Type) -> None:
        self.code, self.shape, self.kind = Code(), shape, kind
        arguments = self.code.arguments(7)
        self.joined, self.rows, self.cache, self.positions, self.pages, self.most, self.result = arguments

    def store_new(self) -> None:
        code, shape, size = self.code, self.shape, self.shape.head_size
        with code.parallel_loop(self.rows) as row, code.loop(shape.kv_heads) as head:
            page, slot = code.divmod(code.read(self.positions, INDEX, row), PAGE)
            keys, values = self._blocks(row, page, head)
            with code.loop(size) as at:
                key, value = (
                    code.fptrunc(self._input(row, code.index(shape.heads, skipped, head), at), self.kind)
                    for skipped in (0, shape.kv_heads)
                )
                code.write(key, self.cache, keys, (at, PAGE), slot)
                code.write(value, self.cache, values, (slot, size), at)

    def attend(self) -> None:
        """Softmax is taken a page at a time, with the sums so far rescaled to the best score so far."""
        code, shape, size = self.code, self.shape, self.shape.head_size
        with code.parallel_loop(code.index((self.rows, shape.kv_heads))) as item:
            kv_head, row = code.divmod(item, self.rows)
            heads = [code.index((kv_head, shape.group), at) for at in range(shape.group)]
            outs = [code.address(self.result, FLOAT, (row, shape.heads, size), (at, size)) for at in heads]
            tops = [code.variable(FLOAT(-math.inf)) for _ in heads]
            totals = [code.variable(FLOAT(0)) for _ in heads]
            length = code.index(code.read(self.positions, INDEX, row), 1)
            with code.loop(code.pieces(length, PAGE)) as page:
                keys, values = self._blocks(row, page, kv_head)
                tokens = code.least(code.index(length, (page, -PAGE)), PAGE)
                following = code.least(code.index(page, 1), code.index(code.pieces(length, PAGE), -1))
                scores = self._scores(row, heads, keys, self._blocks(row, following, kv_head)[0], tokens)
                self._add_values(outs, list(map(self._weigh, scores, tops, totals)), values, tokens)
            with code.loop(size) as at:
                for out, total in zip(outs, totals, strict=True):
                    code.write(code.fdiv(code.read(out, FLOAT, at), code.load(total)), out, at)

    def _add_values(
        self, outs: list[Value], weighed: list[tuple[Value, Value]], values: Value, tokens: Value
    ) -> None:
        """Rescale each head's sum, and add a page's values to it by that head's weights."""
        code, size = self.code, self.shape.head_size
        part = ir.VectorType(FLOAT, lanes := math.gcd(size, PAGE))
        with code.loop(size // lanes) as at:
            sums = [
                code.variable(code.fmul(code.read(out, part, (at, lanes)), code.splat(decay, lanes)))
                for out, (_, decay) in zip(outs, weighed, strict=True)
            ]
            with code.loop(tokens) as token:
                value = self._cached(part, values, (token, size), (at, lanes))
                for total, (weights, _) in zip(sums, weighed, strict=True):
                    code.add_product(total, code.read(weights, FLOAT, token), value)
            for out, total in zip(outs, sums, strict=True):
                code.write(code.load(total), out, (at, lanes))

    def _scores(
        self, row: Value, heads: list[Value], keys: Value, next_keys: Value, tokens: Value
    ) -> list[Value]:
        """Of each head on one page, and -inf past its tokens."""
        code = self.code
        sums = [code.variable(SCORES(None)) for _ in heads]
        with code.loop(self.shape.head_size) as at:
            for soon in (code.index(keys, self._values_offset), next_keys):
                code.prefetch(code.address(self.cache, self.kind, soon, (at, PAGE)))
            key = self._cached(SCORES, keys, (at, PAGE))
            for total, head in zip(sums, heads, strict=True):
                code.add_product(total, self._input(row, head, at), key)
        lanes = ir.VectorType(INT32, PAGE)(list(range(PAGE)))
        held = code.icmp_signed("<", lanes, code.splat(code.trunc(tokens, INT32), PAGE))
        return [code.select(held, code.load(total), SCORES(-math.inf)) for total in sums]

    def _weigh(self, scores: Value, top: Value, total: Value) -> tuple[Value, Value]:
        """Update a head's best score and total. Gives the weights' place, and the factor for old sums."""
        code, before = self.code, self.code.load(top)
        best = code.extern(f"llvm.vector.reduce.fmax.v{PAGE}f32", FLOAT, scores)
        code.store(best := code.extern("llvm.maxnum.f32", FLOAT, best, before), top)
        weights = code.exp(code.fsub(scores, code.splat(best, PAGE)))
        decay = code.extract_element(code.exp(code.splat(code.fsub(before, best), 1)), INT32(0))
        added = code.extern(
            f"llvm.vector.reduce.fadd.v{PAGE}f32", FLOAT, code.fmul(code.load(total), decay), weights
        )
        added.fastmath.add("reassoc")
        code.store(added, total)
        return code.variable(weights), decay

    @property
    def _values_offset(self) -> int:
        return self.shape.kv_heads * self.shape.head_size * PAGE

    def _blocks(self, row: Value, page: Value, kv_head: Value) -> tuple[Value, Value]:
        """Where a kv head's keys and values begin, on one of a row's pages."""
        code, held = self.code, self.code.read(self.pages, INDEX, (row, self.most), page)
        keys = code.index((held, 2 * self._values_offset), (kv_head, self.shape.head_size * PAGE))
        return keys, code.index(keys, self._values_offset)

    def _input(self, row: Value, head: Value, at: Value) -> Value:
        size, heads = self.shape.head_size, self.shape.all_heads
        return self.code.read(self.joined, FLOAT, (row, heads * size), (head, size), at)

    def _cached(self, floats: ir.VectorType, *terms: Value) -> Value:
        return self.code.fpext(
            self.code.read(self.cache, ir.VectorType(self.kind, floats.count), *terms), floats
        )
