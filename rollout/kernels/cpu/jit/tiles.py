"""The inner loop of every matrix product on a CPU, written as LLVM code.

A tile computes ``sums[r, :] = sum over i of scalar(r, i) * panel[i, :]``. The sums stay in
registers, the panel's lines are whole vectors, and each scalar is broadcast from wherever it lies.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba.core import cgutils, types
from numba.extending import intrinsic

UNROLL = 8  # lines of the panel in one iteration of the loop
SQUARE = 8  # the side of the squares in which matrices are transposed
CACHE_LINE = 64  # bytes
i32, i64 = ir.IntType(32), ir.IntType(64)


class Tile(NamedTuple):
    lanes: int  # floats in a vector
    rows: int
    vectors: int  # in a line of the panel


TILES = {"AVX2": Tile(8, 6, 2), "AVX512": Tile(16, 8, 3)}  # their sums fill the registers
PORTABLE_TILE = Tile(8, 4, 1)  # for any other processor. LLVM splits vectors that are too wide


def native_tile() -> Tile | None:
    return TILES.get(torch.backends.cpu.get_cpu_capability())


def multiplies_pairs(tile: Tile, dtype: torch.dtype) -> bool:
    """Whether this tile takes numbers of this dtype two at a time."""
    return dtype == torch.bfloat16 and tile.lanes == 16 and multiplies_bf16()


@cache
def multiplies_bf16() -> bool:
    """Whether the kernels are compiled for a processor with AVX-512's bf16 instructions."""
    compiles_for_host = numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None
    return compiles_for_host and get_host_cpu_features().get("avx512bf16", False)


def float_pointer(builder: ir.IRBuilder, address: ir.Value, *offsets: Any) -> ir.Value:
    """A pointer to the float that lies ``sum(offsets)`` floats past the integer ``address``."""
    pointer = builder.inttoptr(address, ir.PointerType())
    for offset in offsets:
        index = i64(offset) if isinstance(offset, int) else offset
        pointer = builder.gep(pointer, [index], source_etype=ir.FloatType())
    return pointer


def emit_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """``a * b + c``, for vectors of floats."""
    kind, name = ir.FunctionType(a.type, [a.type] * 3), f"llvm.fmuladd.v{a.type.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [a, b, c])


def emit_bf16_multiply_add(
    builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value
) -> ir.Value:
    """Each lane of ``a`` and ``b`` holds two bf16 numbers. Add their two products to ``c``."""
    pairs = ir.VectorType(_BFLOAT, 2 * c.type.count)
    kind = ir.FunctionType(c.type, [c.type, pairs, pairs])
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * c.type.count}"
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, [c, builder.bitcast(a, pairs), builder.bitcast(b, pairs)])


class _BFloatType(ir.Type):
    """LLVM's ``bfloat``, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloatType()  # llvmlite compares types, so all uses share this one


def emit_shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Any) -> ir.Value:
    """A vector of these lanes of ``a`` and ``b``, counted end to end."""
    return builder.shuffle_vector(a, b, ir.VectorType(i32, len(lanes))(list(lanes)))


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Start loading a cache line into L2. Any address is safe."""
    kind = ir.FunctionType(ir.VoidType(), [ir.PointerType(), i32, i32, i32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, i32(0), i32(2), i32(1)])


@intrinsic
def prefetch(context, address):  # type: ignore[no-untyped-def]
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        emit_prefetch(builder, float_pointer(builder, values[0]))

    return types.void(types.int64), generate


Scalars = Callable[[ir.Value, int], Sequence[ir.Value]]
Store = Callable[[int, int, int, ir.Value], None]


def emit_tile(
    builder: ir.IRBuilder,
    tile: Tile,
    vectors: ir.Value,
    scalars: Scalars,
    panel: ir.Value,
    lines: ir.Value,
    store: Store,
    in_pairs: int = 0,
) -> None:
    """Emit one tile's loop over the panel at an address, of so many ``lines``.

    Args:
        vectors: In a line, at most the tile's. Each number has a loop of its own.
        scalars: ``scalars(i, u)`` points to each row's scalar for line ``i + u``.
        store: ``store(row, column, the panel's width, sums)`` takes one vector of the result.
        in_pairs: Whether a word is two bf16 numbers.
    """
    multiply_add = emit_bf16_multiply_add if in_pairs else emit_multiply_add
    for count in range(1, tile.vectors + 1):
        with builder.if_then(builder.icmp_signed("==", vectors, i64(count))):
            narrower = tile._replace(vectors=count)
            totals = _emit_loop(builder, narrower, scalars, panel, lines, multiply_add)
            for r, v in itertools.product(range(tile.rows), range(count)):
                store(r, v * tile.lanes, count * tile.lanes, builder.load(totals[r][v]))


def _emit_loop(
    builder: ir.IRBuilder,
    tile: Tile,
    scalars: Scalars,
    panel: ir.Value,
    lines: ir.Value,
    multiply_add: Callable[..., ir.Value],
) -> list[list[ir.Value]]:
    """Returns where each row's vectors of sums are."""
    lanes, rows, vectors = tile
    vector = ir.VectorType(ir.FloatType(), lanes)
    totals = [
        [cgutils.alloca_once_value(builder, vector(None)) for _ in range(vectors)]
        for _ in range(rows)
    ]
    done = builder.append_basic_block("done")
    with cgutils.for_range_slice(builder, i64(0), lines, i64(UNROLL)) as (i, _):
        first = builder.mul(i, i64(vectors * lanes))
        for u in range(UNROLL):
            pointers, line = scalars(i, u), []
            for v in range(vectors):
                pointer = float_pointer(builder, panel, first, (u * vectors + v) * lanes)
                line.append(builder.load(pointer, typ=vector, align=4))
            for pointer, row_totals in zip(pointers, totals, strict=True):
                scalar = emit_broadcast(builder, pointer, vector)
                for x, total in zip(line, row_totals, strict=True):
                    builder.store(multiply_add(builder, scalar, x, builder.load(total)), total)
            # This branch also keeps LLVM from interleaving the lines and running out of registers.
            is_last = builder.icmp_signed("==", builder.add(i, i64(u + 1)), lines)
            more = builder.append_basic_block("more")
            builder.cbranch(is_last, done, more)
            builder.position_at_end(more)
    builder.branch(done)
    builder.position_at_end(done)
    return totals


@intrinsic
def transpose_square(context, source, source_stride, target, target_stride):  # type: ignore[no-untyped-def]
    """Copy a square of words, transposed. Each side is an address and the words in a row."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        source, source_stride, target, target_stride = values
        vector = ir.VectorType(ir.FloatType(), SQUARE)

        def row(start: ir.Value, stride: ir.Value, index: int) -> ir.Value:
            return float_pointer(builder, start, builder.mul(stride, i64(index)))

        rows = [
            builder.load(row(source, source_stride, i), typ=vector, align=4) for i in range(SQUARE)
        ]
        # Each round swaps the two off-diagonal blocks of every square that is twice this size.
        for size in (4, 2, 1):
            upper = [j + SQUARE - size if j & size else j for j in range(SQUARE)]
            lower = [j + size for j in upper]
            for i in (i for i in range(SQUARE) if not i & size):
                pair = rows[i], rows[i + size]
                rows[i], rows[i + size] = (emit_shuffle(builder, *pair, x) for x in (upper, lower))
        for i in range(SQUARE):
            builder.store(rows[i], row(target, target_stride, i), align=4)

    return types.void(*[types.int64] * 4), generate


def emit_broadcast(builder: ir.IRBuilder, pointer: ir.Value, vector: ir.VectorType) -> ir.Value:
    """A vector with the float at ``pointer`` in every lane."""
    return emit_splat(builder, builder.load(pointer, typ=ir.FloatType()), vector)


def emit_splat(builder: ir.IRBuilder, x: ir.Value, vector: ir.VectorType) -> ir.Value:
    first = builder.insert_element(vector(None), x, i32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(i32, vector.count)(None))
