"""LoRA's two products, in fp32. Their sums have a fixed order.

They are too thin to repay the packing of ``x``, so the adapters are packed once instead. A panel
is a few vectors' columns of one of their matrices, and each number of ``x`` is broadcast.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy import float32 as f32

from rollout.kernels.cpu.jit.calls import caller_of, code_address
from rollout.kernels.cpu.jit.compiler import Array, empty, kernel
from rollout.kernels.cpu.jit.primitives import address, ceil_div
from rollout.kernels.cpu.jit.tiles import Tile, emit_tile, float_pointer, i64
from rollout.kernels.forwards import Projection

_ROWS_AT_ONCE = 48
# ``out += x @ panels``, from x, the panels' table, their numbers, and out. A line of the table has
# a panel's first column of ``out`` and its width, its first column of ``x`` and its depth, and
# where its numbers start.
_SIGNATURE = "void(f4[:, ::1], i8[:, ::1], f4[::1], f4[:, ::1])"
_add_product = caller_of(_SIGNATURE)


class Packed(NamedTuple):
    """The adapters of layers with one input, as ``add_low_rank`` reads them."""

    down: Array  # these two are tables of panels
    up: Array
    numbers: Array
    ranks: int  # of them all, rounded up to whole vectors
    product: int  # the address of the kernel for these panels


_NO_ADAPTERS = Packed(np.empty((0, 5), "i8"), np.empty((0, 5), "i8"), np.empty(0, "f4"), 0, 0)


def pack(projections: Sequence[Projection], tile: Tile) -> Packed:
    """A copy of the adapters of layers whose outputs lie side by side."""
    downs = [each.adapter.down.float() for each in projections if each.adapter]
    if not downs:
        return _NO_ADAPTERS
    parts: list[Array] = []

    def padded(matrix: Array) -> Array:
        lacking = -matrix.shape[1] % tile.lanes
        return np.pad(matrix, ((0, 0), (0, lacking))) if lacking else matrix

    def panels(matrix: Array, first_feature: int, first_column: int) -> list[Any]:
        lines, start = [], sum(map(len, parts))
        for column in range(0, matrix.shape[1], tile.lanes * tile.vectors):
            panel = matrix[:, column : column + tile.lanes * tile.vectors]
            lines.append((first_column + column, panel.shape[1], first_feature, len(panel), start))
            parts.append(padded(panel).ravel())
            start += len(parts[-1])
        return lines

    # Only copies become arrays. ``numpy()`` of a weight itself would keep FSDP2 from freeing it.
    stacked = padded(torch.cat(downs).numpy(force=True).T)
    down, up, rank, column = panels(stacked, 0, 0), [], 0, 0
    for base, adapter in projections:
        if adapter:
            up += panels((adapter.up.float() * adapter.scale).numpy(force=True).T, rank, column)
            rank += len(adapter.down)
        column += len(base.weight)
    size = sum(map(len, parts))
    numbers = np.concatenate(parts, out=empty(size)[1])
    product = code_address(_product_for(*tile))
    return Packed(np.array(down, "i8"), np.array(up, "i8"), numbers, stacked.shape[1], product)


@kernel("void(f4[:, ::1], i8[:, ::1], i8[:, ::1], f4[::1], i8, i8, f4[:, ::1], i8)", parallel=True)
def add_low_rank(  # type: ignore[no-untyped-def]
    x, down, up, numbers, ranks, product, out, workers
):
    """Add the adapters' outputs to ``out [m, n]``. The arguments after ``x`` are a ``Packed``."""
    # The workers share out the rows. With too few of those, each takes all, and some of the panels.
    by_rows = len(x) >= workers
    share = ceil_div(len(x) if by_rows else len(up), workers)
    for worker in numba.prange(workers):
        start = share * np.int64(worker)
        first_row, end_row = (start, min(start + share, len(x))) if by_rows else (0, len(x))
        own_up = up if by_rows else up[start : start + share]
        for top in range(first_row, end_row if len(own_up) else 0, _ROWS_AT_ONCE):
            bottom = min(top + _ROWS_AT_ONCE, end_row)
            low = np.zeros((bottom - top, ranks), f32)
            _add_product(product, (x[top:bottom], down, numbers, low))
            _add_product(product, (low, own_up, numbers, out[top:bottom]))


@cache
def _product_for(lanes: int, rows: int, max_vectors: int) -> Any:
    @kernel(_SIGNATURE, constants=(lanes, rows, max_vectors))
    def add_product(x: Array, panels: Array, numbers: Array, out: Array) -> None:
        (m, k), n, edge = x.shape, out.shape[1], np.empty(lanes * max_vectors, f32)
        for index in range(len(panels)):
            column, width, feature, depth, start = panels[index]
            vectors, panel = ceil_div(width, lanes), (address(numbers, start), depth)
            in_tiles = m - m % rows if width % lanes == 0 else 0
            for i in range(0, in_tiles, rows):
                source, target = address(x, i * k + feature), address(out, i * n + column)
                _add_tile(lanes, rows, max_vectors, vectors, (source, k), panel, (target, n))
            for i in range(in_tiles, m):
                source = address(x, i * k + feature)
                # Whole vectors would reach into the next columns, which may be another worker's.
                target = address(edge, 0) if width % lanes else address(out, i * n + column)
                if width % lanes:
                    edge[:] = 0
                _add_tile(lanes, 1, max_vectors, vectors, (source, k), panel, (target, n))
                for j in range(width if width % lanes else 0):
                    out[i, column + j] += edge[j]

    return add_product


@intrinsic(prefer_literal=True)
def _add_tile(context, lanes, rows, max_vectors, vectors, x, panel, out):  # type: ignore[no-untyped-def]
    """``out[:rows] += x[:rows] @ panel``. Each is an address, and its stride or its depth."""
    tile = Tile(lanes.literal_value, rows.literal_value, max_vectors.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        (x, k), (panel, depth), (out, n) = (cgutils.unpack_tuple(builder, v) for v in values[4:])

        def scalars(i: ir.Value, u: int) -> list[ir.Value]:
            starts = [builder.mul(k, i64(r)) for r in range(tile.rows)]
            return [float_pointer(builder, x, start, i, u) for start in starts]

        def store(row: int, column: int, width: int, sums: ir.Value) -> None:
            target = float_pointer(builder, out, builder.mul(n, i64(row)), column)
            earlier = builder.load(target, typ=sums.type, align=4)
            builder.store(builder.fadd(earlier, sums), target, align=4)

        emit_tile(builder, tile, values[3], scalars, panel, depth, store)

    pair = types.UniTuple(types.int64, 2)
    return types.void(lanes, rows, max_vectors, types.int64, pair, pair, pair), generate
