"""The small operations that kernels are built from. They can be called only inside a kernel."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, overload
from numpy import float32 as f32

from rollout.kernels.cpu.jit.compiler import Array


def widen(x: Any) -> Any:
    """An fp32 number as it is, or a bf16 one from its bits."""


@overload(widen, inline="always")
def _widen(x):  # type: ignore[no-untyped-def]
    if x == types.uint16:
        return lambda x: np.uint32(np.uint32(x) << np.uint32(16)).view(f32)
    return lambda x: x


@numba.njit(inline="always")
def narrow(x: Any) -> Any:
    """The bits of the bf16 number nearest to ``x``, with a tie going to the even one."""
    bits = f32(x).view(np.uint32)
    is_odd = np.uint32(bits >> np.uint32(16)) & np.uint32(1)
    rounded = np.uint32(bits + np.uint32(0x7FFF) + is_odd)
    return np.uint16(0x7FC0) if x != x else np.uint16(rounded >> np.uint32(16))


@intrinsic
def accumulate(context: Any, total: Any, x: Any) -> Any:
    """``total + x`` in fp32. It is the one sum that may be reordered, so its loop vectorises.

    Use it only in loops of varying length. LLVM unrolls one of constant length differently for
    Numba's cache than for the first run, so such a sum is written out as LLVM code.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.fadd(*values, flags=("reassoc", "contract", "nsz"))

    return types.float32(types.float32, types.float32), generate


@intrinsic
def maximum(context: Any, a: Any, b: Any) -> Any:
    """The larger of two fp32 numbers, in a form whose loop vectorises. It may drop a NaN."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32")
        return builder.call(function, values, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


def emit_exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """``exp(x)`` for ``x <= 0``, of a float or a vector of them. libm's would not vectorise.

    It is ``2**n * exp(r)``, with a Taylor series for the small remainder ``r``.
    """
    integers = ir.IntType(32)
    if isinstance(x.type, ir.VectorType):
        integers = ir.VectorType(integers, x.type.count)

    def multiply_add(a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    lowest = x.type(-87.0)  # below that, fp32 underflows
    x = builder.select(builder.fcmp_ordered("<", x, lowest), lowest, x)
    # A sum with this number is rounded to an integer, and its last bits are the exponent of 2**n.
    shifter = x.type(1.5 * 2**23 + 127)
    shifted = multiply_add(x, x.type(1 / math.log(2)), shifter)
    r = multiply_add(builder.fsub(shifted, shifter), x.type(-math.log(2)), x)
    series = x.type(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = multiply_add(series, r, x.type(1 / math.factorial(power)))
    exponent = builder.shl(builder.bitcast(shifted, integers), integers(23))
    return builder.fmul(series, builder.bitcast(exponent, x.type))


@intrinsic
def exp(context: Any, x: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return emit_exp(builder, values[0])

    return types.float32(types.float32), generate


@numba.njit(inline="always")
def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@numba.njit(inline="always")
def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


@numba.njit(inline="always")
def address(array: Array, index: int) -> np.int64:
    """The address of the element that lies ``index`` elements past the array's start."""
    return np.int64(array.ctypes.data) + array.itemsize * index


@intrinsic
def _pointer(context: Any, address: Any, dtype: Any) -> Any:
    kind = types.CPointer(dtype.dtype)  # type: ignore[attr-defined]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate


@numba.njit(inline="always")
def array_at(address: int, size: int, dtype: Any) -> Array:
    """The memory at ``address``, as an array."""
    return numba.carray(_pointer(address, dtype), size)


@numba.njit(inline="always")
def row_of(matrix: Array, index: int) -> Array:
    """A row of fp32 neighbours, as an array that Numba knows to be contiguous."""
    start = np.int64(matrix.ctypes.data) + np.int64(index) * matrix.strides[0]
    return array_at(start, matrix.shape[1], f32)


@numba.njit
def read_floats(source: int, itemsize: int, target: Array) -> None:
    """Fill the fp32 vector ``target`` from the fp32 or bf16 numbers at an address."""
    if itemsize == 4:
        floats = array_at(source, len(target), f32)
        for i in range(len(target)):
            target[i] = floats[i]
    else:
        bits = array_at(source, len(target), np.uint16)
        for i in range(len(target)):
            target[i] = widen(bits[i])


@numba.njit
def write_floats(source: Array, target: int, itemsize: int) -> None:
    """Write the fp32 vector ``source`` to an address, which may be its own, in fp32 or bf16."""
    if itemsize == 2:
        bits = array_at(target, len(source), np.uint16)
        for i in range(len(source)):
            bits[i] = narrow(source[i])
    elif target != address(source, 0):
        floats = array_at(target, len(source), f32)
        for i in range(len(source)):
            floats[i] = source[i]


@numba.njit
def aligned(size: int) -> Array:
    """An fp32 array of at least ``size`` that starts on a cache line."""
    array = np.empty(size + 16, np.float32)
    return array[-address(array, 0) % 64 // 4 :]
