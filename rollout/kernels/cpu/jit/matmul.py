"""fp32 matrix products for a decode step's rows, on the weights where they lie.

At these sizes, oneDNN and MKL are fast only on a prepacked copy of the weights. This kernel packs
the small side instead. A panel holds part of ``x`` transposed, so that a vector is one feature of
several rows. Each weight is then read once, in its own order, and broadcast.

Shapes: ``x [m, k]``, ``weight [n, k]``.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy import uint64 as u64
from torch import Tensor

from rollout.kernels.cpu.jit.compiler import (
    OPTIONS,
    Array,
    address_table,
    kernel,
    use_torch_threads,
)
from rollout.kernels.cpu.jit.primitives import address, aligned, ceil_div, round_up
from rollout.kernels.cpu.jit.tiles import (
    TILES,
    UNROLL,
    Tile,
    emit_prefetch,
    emit_tile,
    float_pointer,
    i64,
)

# A panel is at most 300 kB, so that it stays in the L2 cache.
_PANEL_ROWS, _PANEL_FLOATS = 144, 75_000
_STORED_COLUMNS = 48  # output columns that are stored together, as whole cache lines


def can_read(weight: Tensor) -> bool:
    n, k = weight.shape
    return (
        weight.dtype == torch.float32
        and weight.is_contiguous()
        and n >= max(tile.rows for tile in TILES.values())
        and k % UNROLL == 0
    )


def matmul_product(weights: Sequence[Tensor], tile: Tile) -> Callable[[Array, Array], None]:
    """``out = x @ torch.cat(weights).T``, with no copy, for weights that it ``can_read``."""
    table, matmul = address_table(weights), _matmul_for(*tile)
    return lambda x, out: matmul(x, table, out, use_torch_threads())


@intrinsic(prefer_literal=True)
def _tile(  # type: ignore[no-untyped-def]
    context, lanes, rows, max_vectors, vectors, weight, stride, panel, depth, sums
):
    """``sums[r, :] = weight[r, :depth] @ panel[:depth, :]``, with so many ``vectors`` per line.

    The first three arguments are constants, and the arrays come as addresses.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        vectors, weight, stride, panel, depth, sums = values[3:]
        height = rows.literal_value

        def scalars(i: ir.Value, u: int) -> list[ir.Value]:
            starts = [builder.add(builder.mul(stride, i64(r)), i) for r in range(height)]
            if u < height:  # the next tile's weights arrive from memory while this one computes
                ahead = builder.mul(stride, i64(height))
                emit_prefetch(builder, float_pointer(builder, weight, starts[u], ahead))
            return [float_pointer(builder, weight, start, u) for start in starts]

        for count in range(1, max_vectors.literal_value + 1):
            with builder.if_then(builder.icmp_signed("==", vectors, i64(count))):
                tile = Tile(lanes.literal_value, height, count)
                emit_tile(builder, tile, scalars, panel, depth, sums, _PANEL_ROWS)

    return types.void(lanes, rows, max_vectors, *[types.int64] * 6), generate


@cache
def _matmul_for(lanes: int, rows: int, max_vectors: int) -> Callable[..., None]:
    tile_width = max_vectors * lanes  # rows of x in a full tile

    @kernel(parallel=True, constants=(lanes, rows, max_vectors))
    def matmul(x: Array, table: Array, out: Array, workers: int) -> None:
        m, k = x.shape
        panel_rows = min(round_up(m, lanes), _PANEL_ROWS)
        # The features are cut into as few equal parts as keep a panel small enough.
        panel_depth = round_up(ceil_div(k, ceil_div(k * panel_rows, _PANEL_FLOATS)), UNROLL)
        for worker in numba.prange(workers):
            panel = aligned(panel_rows * panel_depth)
            sums = aligned((rows + _STORED_COLUMNS) * _PANEL_ROWS)
            for m0, k0 in np.ndindex(ceil_div(m, panel_rows), ceil_div(k, panel_depth)):
                m0, k0 = m0 * panel_rows, k0 * panel_depth
                live, depth = min(panel_rows, m - m0), min(panel_depth, k - k0)
                for i in range(0, live, tile_width):
                    count = min(tile_width, live - i)
                    _pack_panel(x, m0 + i, count, k0, depth, lanes, panel[i * depth :])
                column = 0  # of the output, at which this weight starts
                for index in range(len(table)):
                    weight_address, n = table[index, 0], table[index, 1]
                    per_worker = round_up(ceil_div(n, workers), _STORED_COLUMNS)
                    start = per_worker * np.int64(worker)
                    for n0 in range(start, min(start + per_worker, n), _STORED_COLUMNS):
                        width = min(_STORED_COLUMNS, n - n0)
                        for top in range(n0, n0 + width, rows):
                            top = min(top, n - rows)  # the last tile overlaps the one before it
                            weight = weight_address + 4 * (top * k + k0)
                            for i in range(0, live, tile_width):
                                vectors = ceil_div(min(tile_width, live - i), lanes)
                                source = address(panel, i * depth)
                                target = address(sums, (rows + top - n0) * _PANEL_ROWS + i)
                                _tile(
                                    lanes, rows, max_vectors, vectors, weight, k, source, depth,
                                    target,
                                )  # fmt: skip
                        _store(sums, rows, out, m0, live, column + n0, width, k0 > 0)
                    column += n

    return matmul


@numba.njit(**OPTIONS)
def _pack_panel(
    x: Array, first: int, live: int, k0: int, depth: int, lanes: int, panel: Array
) -> None:
    """``panel[f, i] = x[first + i, k0 + f]``, with zeros up to a whole number of vectors."""
    width = round_up(live, lanes)
    if live < width:
        panel[: depth * width] = 0
    for f0 in range(0, depth, UNROLL):
        for i in range(live):
            for f in range(UNROLL):
                panel[u64((f0 + f) * width + i)] = x[u64(first + i), u64(k0 + f0 + f)]


@numba.njit(**OPTIONS)
def _store(
    sums: Array, skipped: int, out: Array, first: int, live: int, column: int, width: int, add: bool
) -> None:
    """``out[first + i, column + j] = sums[skipped + j, i]``, or with ``add``, ``+=``."""
    for i in range(live):
        for j in range(width):
            total = sums[u64((skipped + j) * _PANEL_ROWS + i)]
            where = u64(first + i), u64(column + j)
            out[where] = out[where] + total if add else total
