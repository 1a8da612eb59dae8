"""The inner loop of every fp32 product on a CPU, written as LLVM code.

A tile is ``sums[r, :] = sum over i of scalar(r, i) * panel[i, :]``. Its sums stay in registers,
the panel's lines are whole vectors, and each scalar is spread over a vector from wherever it lies.
Delete ``__pycache__`` after changing this file, as for ``jit``.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils

from rollout.kernels.cpu.jit.compiler import Array

UNROLL = 8  # lines of the panel in one turn of the loop
i32, i64 = ir.IntType(32), ir.IntType(64)


class Tile(NamedTuple):
    lanes: int  # floats in a vector
    rows: int
    vectors: int  # in a line of the panel


TILES = {"AVX2": Tile(8, 6, 2), "AVX512": Tile(16, 8, 3)}  # their sums fill the registers
PLAIN_TILE = Tile(4, 4, 2)  # for any other processor


def native_tile() -> Tile | None:
    return TILES.get(torch.backends.cpu.get_cpu_capability())


def at(builder: ir.IRBuilder, address: ir.Value, *offsets: Any) -> ir.Value:
    """A pointer to the float that lies ``offsets`` floats past the integer ``address``."""
    result = builder.inttoptr(address, ir.PointerType())
    for offset in offsets:
        index = i64(offset) if isinstance(offset, int) else offset
        result = builder.gep(result, [index], source_etype=ir.FloatType())
    return result


def tile_code(
    builder: ir.IRBuilder,
    tile: Tile,
    scalars: Callable[[ir.Value, int], Sequence[ir.Value]],
    panel: ir.Value,
    count: ir.Value,
    sums: ir.Value,
    sums_stride: int,
) -> None:
    """``scalars(i, u)`` points to each row's scalar for line ``i + u``, of ``count`` lines."""
    lanes, rows, vectors = tile
    vector = ir.VectorType(ir.FloatType(), lanes)
    multiply_add = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32"
    )
    totals = [
        [cgutils.alloca_once_value(builder, vector(None)) for _ in range(vectors)]
        for _ in range(rows)
    ]
    done = builder.append_basic_block("done")
    with cgutils.for_range_slice(builder, i64(0), count, i64(UNROLL)) as (i, _):
        line = builder.mul(i, i64(vectors * lanes))
        for u in range(UNROLL):
            pointers = scalars(i, u)
            places = (at(builder, panel, line, (u * vectors + v) * lanes) for v in range(vectors))
            xs = [builder.load(place, typ=vector, align=4) for place in places]
            for pointer, own in zip(pointers, totals, strict=True):
                w = builder.load(pointer, typ=ir.FloatType())
                w = builder.insert_element(vector(None), w, i32(0))
                w = builder.shuffle_vector(w, w, ir.VectorType(i32, lanes)(None))
                for x, total in zip(xs, own, strict=True):
                    builder.store(builder.call(multiply_add, [w, x, builder.load(total)]), total)
            # This test also parts the turns. LLVM would interleave them and run out of registers.
            more = builder.append_basic_block("more")
            builder.cbranch(
                builder.icmp_signed("==", builder.add(i, i64(u + 1)), count), done, more
            )
            builder.position_at_end(more)
    builder.branch(done)
    builder.position_at_end(done)
    for r in range(rows):
        for v in range(vectors):
            target = at(builder, sums, r * sums_stride + v * lanes)
            builder.store(builder.load(totals[r][v]), target, align=4)


@numba.njit(inline="always")
def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@numba.njit(inline="always")
def address(array: Array, index: int) -> np.int64:
    return np.int64(array.ctypes.data) + array.itemsize * index


@numba.njit
def aligned(size: int) -> Array:
    """fp32 room that starts on a cache line."""
    room = np.empty(size + 16, np.float32)
    return room[-address(room, 0) % 64 // 4 :]
