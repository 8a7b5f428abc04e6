"""Writing a kernel as LLVM's IR, compiling it for this CPU, and running it on torch's own threads."""

import ctypes
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

Value = Any  # of the IR; where one is taken, a Python int stands for a constant INDEX

INDEX, INT32, INT16, FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(16), ir.FloatType()
LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # floats in a vector
ROUNDER = 1.5 * 2**23  # added to a float32, it leaves the nearest integer in the sum's low bits
MOST_EXPONENT = 80.0  # of two; far past it, products would be infinite, or slow subnormal numbers

_POINTER, _VOID = ir.PointerType(), ir.VoidType()
_SLOTS = 16  # in a call's frame: for its arguments, and for each thread's count of work in each parallel loop
_LLVM = threading.Lock()  # layers are packed side by side
_TORCH = ctypes.CDLL(torch._C.__file__)  # and what it links to: on ARM and macOS, its OpenMP is not global


class Code(ir.IRBuilder):  # type: ignore[misc]
    """The body of a kernel, which every thread of the team runs. Its arguments are addresses and sizes."""

    def __init__(self) -> None:
        if not can_compile():
            raise RuntimeError("no kernel can be compiled in this process")
        function = ir.Function(ir.Module(), ir.FunctionType(_VOID, [_POINTER]), "kernel")
        super().__init__(function.append_basic_block())
        self._parallel_loops = itertools.count()

    def arguments(self, count: int) -> list[Value]:
        return [self.read(self.function.args[0], INDEX, at) for at in range(count)]

    def index(self, *terms: Value | tuple[Value, ...]) -> Value:
        """The sum of the terms, of which a tuple is a product."""
        total = INDEX(0)
        for term in terms:
            product = INDEX(1)
            for factor in term if isinstance(term, tuple) else [term]:
                product = self.mul(product, INDEX(factor) if isinstance(factor, int) else factor)
            total = self.add(total, product)
        return total

    def address(self, base: Value, kind: ir.Type, *terms: Value) -> Value:
        """Of an element of the array at `base`. A vector's place is counted in its own elements."""
        element = getattr(kind, "element", kind)
        start = self.inttoptr(base, _POINTER) if base.type == INDEX else base
        return self.gep(start, [self.index(*terms)], source_etype=element)

    def read(self, base: Value, kind: ir.Type, *terms: Value) -> Value:
        return self.load(self.address(base, kind, *terms), typ=kind, align=1)

    def write(self, value: Value, base: Value, *terms: Value) -> None:
        self.store(value, self.address(base, value.type, *terms), align=1)

    def write_first(self, count: Value, vector: Value, base: Value) -> None:
        """As many lanes as there are, or `count` if that is fewer."""
        with self.if_else(self.icmp_signed(">=", count, INDEX(vector.type.count))) as (whole, ragged):
            with whole:
                self.write(vector, base)
            with ragged, self.loop(count) as lane:
                self.write(self.extract_element(vector, lane), base, lane)

    def variable(self, value: Value) -> Value:
        """A place for `load` and `store`, which LLVM makes a register."""
        with self.goto_entry_block():
            self.position_at_start(self.block)
            place = self.alloca(value.type)
        self.store(value, place)
        return place

    def add_product(self, place: Value, scalar: Value, vector: Value) -> None:
        product = self.fmul(self.splat(scalar, vector.type.count), vector, flags=["contract"])
        self.store(self.fadd(self.load(place), product, flags=["contract"]), place)

    def splat(self, value: Value, lanes: int) -> Value:
        return self.pick(
            self.insert_element(ir.VectorType(value.type, 1)(None), value, INT32(0)), [0] * lanes
        )

    def pick(self, vector: Value, lanes: list[int]) -> Value:
        return self.shuffle_vector(vector, vector, ir.VectorType(INT32, len(lanes))(lanes))

    def extern(self, name: str, result: ir.Type | None, *values: Value) -> Value:
        """Call one of LLVM's intrinsics."""
        signature = ir.FunctionType(result or _VOID, [value.type for value in values])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), values)

    def _openmp(self, name: str, result: ir.Type) -> Value:
        address = INDEX(ctypes.cast(_TORCH[name], ctypes.c_void_p).value)
        return self.call(self.inttoptr(address, ir.FunctionType(result, []).as_pointer()), [])

    def exp(self, x: Value) -> Value:
        """Of a vector, as 2ⁿ times a Taylor series, to float32's precision. NaN stays NaN."""
        kind, ints = x.type, ir.VectorType(INT32, x.type.count)
        x = self.fmul(x, kind(math.log2(math.e)))
        for side, limit in ("<", kind(-MOST_EXPONENT)), (">", kind(MOST_EXPONENT)):
            x = self.select(self.fcmp_ordered(side, x, limit), limit, x)
        shifted = self.fadd(x, kind(ROUNDER))
        rest, series = self.fsub(x, self.fsub(shifted, kind(ROUNDER))), kind(0.0)
        for power in range(6, -1, -1):
            term = kind(math.log(2) ** power / math.factorial(power))
            series = self.fadd(self.fmul(series, rest, flags=["contract"]), term, flags=["contract"])
        exponent = self.shl(self.add(self.bitcast(shifted, ints), ints(127)), ints(23))
        return self.fmul(series, self.bitcast(exponent, kind))

    def least(self, first: Value, second: Value) -> Value:
        return self.extern("llvm.smin.i64", INDEX, self.index(first), self.index(second))

    def divmod(self, count: Value, size: Value) -> tuple[Value, Value]:
        return self.udiv(count, self.index(size)), self.urem(count, self.index(size))

    def pieces(self, count: Value, size: Value) -> Value:
        """How many of this size it takes to hold `count`."""
        return self.sdiv(self.index(count, size, -1), self.index(size))

    def prefetch(self, address: Value) -> None:
        self.extern("llvm.prefetch.p0", None, address, INT32(0), INT32(2), INT32(1))

    @contextmanager
    def loop(self, stop: Value, start: Value = 0) -> Iterator[Value]:
        counter = self.variable(self.index(start))
        with self._while_under(self.index(stop), lambda: self.load(counter)) as at:
            yield at
            self.store(self.index(at, 1), counter)

    @contextmanager
    def parallel_loop(self, count: Value) -> Iterator[Value]:
        """Each thread does its own stretch, and then steals from the others, since cores differ in speed."""
        names, slot = ("omp_get_thread_num", "omp_get_num_threads"), next(self._parallel_loops)
        thread, threads = (self.sext(self._openmp(name, INT32), INDEX) for name in names)
        with self.loop(threads) as turn:
            owner = self.urem(self.index(thread, turn), threads)
            start, stop = (self.sdiv(self.index((count, self.index(owner, at))), threads) for at in (0, 1))
            taken = self.address(self.function.args[0], INDEX, _SLOTS, (owner, _SLOTS), slot)
            with self._while_under(
                stop, lambda: self.add(start, self.atomic_rmw("add", taken, INDEX(1), "monotonic"))
            ) as at:
                yield at

    @contextmanager
    def _while_under(self, stop: Value, following: Callable[[], Value]) -> Iterator[Value]:
        test, body, done = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(self.icmp_signed("<", at := following(), stop), body, done)
        self.position_at_end(body)
        yield at
        self.branch(test)
        self.position_at_end(done)

    def barrier(self) -> None:
        self._openmp("GOMP_barrier", _VOID)


def floats(tensor: Tensor, *shape: int) -> Tensor:
    """The tensor, if it is what a kernel expects, which would otherwise read what is not there."""
    if (
        tensor.shape != shape
        or tensor.dtype != torch.float32
        or not (tensor.is_cpu and tensor.is_contiguous())
    ):
        found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise RuntimeError(f"a kernel for contiguous float32 {shape} on the CPU got {found}")
    return tensor


def can_compile() -> bool:
    """Whether this process has OpenMP, and may run code that it has made, which some sandboxes forbid."""
    try:
        binding.check_jit_execution()
    except OSError:
        return False
    return hasattr(_TORCH, "GOMP_parallel")


def converts_halves() -> bool:
    """An x86 CPU without F16C would need a library's routines, and LLVM aborts where it lacks one."""
    return bool(binding.get_host_cpu_features().get("f16c", True))


class Compiled:
    """A kernel to call with contiguous tensors and ints."""

    def __init__(self, code: Code) -> None:
        code.ret_void()
        with _LLVM:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            machine = binding.Target.from_default_triple().create_target_machine(
                binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), jit=True
            )
            module = binding.parse_assembly(str(code.module))
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
            passes.getModulePassManager().run(module, passes)
            self._engine = binding.create_mcjit_compiler(module, machine)  # which owns the machine code
            self._engine.finalize_object()
            self._kernel = ctypes.c_void_p(self._engine.get_function_address("kernel"))

    def __call__(self, *arguments: Tensor | int) -> None:
        values = [each if isinstance(each, int) else each.data_ptr() for each in arguments]
        threads = torch.get_num_threads()
        _TORCH.GOMP_parallel(self._kernel, (ctypes.c_int64 * (_SLOTS * (1 + threads)))(*values), threads, 0)
