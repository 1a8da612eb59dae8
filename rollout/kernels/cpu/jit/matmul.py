"""fp32 matrix products for a few rows, on the weights where they lie.

oneDNN and MKL are fast at decode sizes only on a packed copy of the weights. This kernel packs the
small side: each vector holds one input feature of several rows, and each weight is read once, in
its own order, and spread over a vector. Shapes: ``x [m, k]``, ``weight [n, k]``.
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
    prefetch_code,
    share_threads,
    specialised,
)
from rollout.kernels.cpu.jit.tiles import (
    TILES,
    UNROLL,
    Tile,
    address,
    aligned,
    at,
    i64,
    round_up,
    tile_code,
)

# The part of x that goes through the weights at once: up to 300 kB, which stays in the L2 cache.
_PANEL_ROWS, _PANEL_FLOATS = 144, 75_000
_GROUP = 48  # output columns that are stored together, as whole cache lines


def can_read(weight: Tensor) -> bool:
    n, k = weight.shape
    tallest = max(rows for _, rows, _ in TILES.values())
    return (
        weight.dtype == torch.float32
        and weight.is_contiguous()
        and n >= tallest
        and k % UNROLL == 0
    )


def in_place_product(weights: Sequence[Tensor], tile: Tile) -> Callable[[Array, Array], None]:
    """``out = x @ torch.cat(weights).T``, with no copy, for weights that it ``can_read``."""
    table, kernel = address_table(weights), _kernel(*tile)
    return lambda x, out: kernel(x, table, out, share_threads())


@intrinsic(prefer_literal=True)
def _tile(  # type: ignore[no-untyped-def]
    context, lanes, rows, most, vectors, weight, stride, panel, count, sums
):
    """``sums[r, :] = weight[r, :count] @ panel[:count, :]``, for 1 to ``most`` vectors a line.

    The arrays come as addresses.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        vectors, weight, stride, panel, count, sums = values[3:]
        height = rows.literal_value

        def scalars(i: ir.Value, u: int) -> list[ir.Value]:
            starts = [builder.add(builder.mul(stride, i64(r)), i) for r in range(height)]
            if u < height:  # the next tile's weights arrive from memory while this one computes
                ahead = builder.mul(stride, i64(height))
                prefetch_code(builder, at(builder, weight, starts[u], ahead))
            return [at(builder, weight, start, u) for start in starts]

        for each in range(1, most.literal_value + 1):
            with builder.if_then(builder.icmp_signed("==", vectors, i64(each))):
                tile = Tile(lanes.literal_value, height, each)
                tile_code(builder, tile, scalars, panel, count, sums, _PANEL_ROWS)

    return types.void(lanes, rows, most, *[types.int64] * 6), generate


@cache
def _kernel(lanes: int, rows: int, most: int) -> Callable[..., None]:
    span = most * lanes  # rows of x in a full tile

    @specialised(lanes, rows, most)
    def kernel(x: Array, table: Array, out: Array, workers: int) -> None:
        m, k = x.shape
        height = min(round_up(m, lanes), _PANEL_ROWS)
        depth = round_up(-(-k // -(-k * height // _PANEL_FLOATS)), UNROLL)  # in equal parts
        for worker in numba.prange(workers):
            panel, sums = aligned(height * depth), aligned((rows + _GROUP) * _PANEL_ROWS)
            for m0, k0 in np.ndindex(-(-m // height), -(-k // depth)):
                m0, k0 = m0 * height, k0 * depth
                live, count = min(height, m - m0), min(depth, k - k0)
                for i in range(0, live, span):
                    _transpose(x, m0 + i, min(span, live - i), k0, count, lanes, panel[i * count :])
                column = 0
                for part in range(len(table)):
                    first, n = table[part, 0], table[part, 1]
                    share = round_up(-(-n // workers), _GROUP)
                    start = share * np.int64(worker)
                    for n0 in range(start, min(start + share, n), _GROUP):
                        width = min(_GROUP, n - n0)
                        for top in range(n0, n0 + width, rows):
                            top = min(top, n - rows)  # the last tile overlaps the one before it
                            weight = first + 4 * (top * k + k0)
                            for i in range(0, live, span):
                                vectors = -(-min(span, live - i) // lanes)
                                source = address(panel, i * count)
                                target = address(sums, (rows + top - n0) * _PANEL_ROWS + i)
                                _tile(lanes, rows, most, vectors, weight, k, source, count, target)
                        _store(sums, rows, out, m0, live, column + n0, width, k0 > 0)
                    column += n

    return kernel


@numba.njit(**OPTIONS)
def _transpose(
    x: Array, first: int, live: int, k0: int, count: int, lanes: int, panel: Array
) -> None:
    """``panel[f, i] = x[first + i, k0 + f]``, with zeros up to a whole number of vectors."""
    width = round_up(live, lanes)
    if live < width:
        panel[: count * width] = 0
    for f0 in range(0, count, UNROLL):
        for i in range(live):
            for f in range(UNROLL):  # unsigned, so that Numba does not test for negative indices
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
