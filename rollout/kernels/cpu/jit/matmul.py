"""Matrix products in fp32 or bf16, on the weights where they lie. All sums are fp32.

At a decode step's sizes, oneDNN and MKL are fast only on a prepacked copy of the weights. This
kernel packs the small side instead. A panel holds part of ``x`` transposed, so that a vector is one
word of several rows. Each weight is then read in its own order, and broadcast. A word is 32 bits:
one fp32 number, or a pair of bf16 ones if the processor can multiply those.

The order of a sum depends on ``k`` and on the processor alone. So an output has the same bits with
any other rows, with any other stacked weights, and on any number of threads.

Shapes: ``x [m, k]`` and ``out [m, n]`` in fp32, and ``weight [n, k]``.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import uint64 as u64

from rollout.kernels.cpu.jit import tiles
from rollout.kernels.cpu.jit.compiler import OPTIONS, Array, kernel
from rollout.kernels.cpu.jit.primitives import (
    address,
    aligned,
    array_at,
    ceil_div,
    narrow,
    round_up,
    widen,
)
from rollout.kernels.cpu.jit.tiles import SQUARE, Tile, float_pointer, i64, transpose_square

# ``out = x @ torch.cat(weights).T``, from x, each weight's address and number of rows, their
# itemsize, out, and the number of threads.
SIGNATURE = "void(f4[:, ::1], i8[:, ::1], i8, f4[:, ::1], i8)"
# A panel is at most 300 kB, so that it stays in the L2 cache.
_PANEL_ROWS, _PANEL_WORDS = 96, 768
_STORED_COLUMNS = 48  # output columns that are stored together, as whole cache lines


def matmul_for(tile: Tile, dtype: torch.dtype) -> Callable[..., None]:
    """The kernel for weights of this dtype."""
    in_pairs = dtype == torch.bfloat16 and tile.lanes == 16 and tiles.multiplies_bf16()
    return _matmul_for(*tile, int(in_pairs))


@intrinsic(prefer_literal=True)
def _tile(  # type: ignore[no-untyped-def]
    context, lanes, rows, max_vectors, in_pairs, vectors, weight, upcoming, panel, depth, sums
):
    """``sums[r, :] = weight[r, :depth] @ panel[:depth, :]``, with so many ``vectors`` per line.

    Args:
        lanes, rows, max_vectors, in_pairs: Constants.
        weight: An address, and the words from one row to the next.
        upcoming: The rows to prefetch: an address, the bytes from one row to the next, and the
            bytes that one word of the panel stands for.
        panel, sums: Addresses.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        vectors, weight, upcoming, panel, depth, sums = values[4:]
        weight, stride = cgutils.unpack_tuple(builder, weight)
        ahead, row_bytes, word_bytes = cgutils.unpack_tuple(builder, upcoming)
        height = rows.literal_value
        multiply_add = tiles.emit_multiply_add
        if in_pairs.literal_value:
            multiply_add = tiles.emit_bf16_multiply_add

        def scalars(i: ir.Value, u: int) -> list[ir.Value]:
            if u < height:  # the next tile's weights arrive from memory while this one computes
                offset = builder.add(builder.mul(row_bytes, i64(u)), builder.mul(word_bytes, i))
                tiles.emit_prefetch(builder, float_pointer(builder, builder.add(ahead, offset)))
            starts = [builder.add(builder.mul(stride, i64(r)), i) for r in range(height)]
            return [float_pointer(builder, weight, start, u) for start in starts]

        for count in range(1, max_vectors.literal_value + 1):
            with builder.if_then(builder.icmp_signed("==", vectors, i64(count))):
                tile = Tile(lanes.literal_value, height, count)
                tiles.emit_tile(
                    builder, tile, scalars, panel, depth, sums, _PANEL_ROWS, multiply_add
                )

    integer = types.int64
    matrices = types.UniTuple(integer, 2), types.UniTuple(integer, 3)
    constants = lanes, rows, max_vectors, in_pairs
    return types.void(*constants, integer, *matrices, integer, integer, integer), generate


@cache
def _matmul_for(lanes: int, rows: int, max_vectors: int, in_pairs: int) -> Callable[..., None]:
    per_word = 2 if in_pairs else 1  # features

    @kernel(SIGNATURE, parallel=True, constants=(lanes, rows, max_vectors, in_pairs))
    def matmul(x: Array, table: Array, itemsize: int, out: Array, workers: int) -> None:
        m, k = x.shape
        # Workers share out the columns, and so each packs all the rows. If there are many rows,
        # the workers form teams that share out those first.
        teams = max(min(workers, m // _PANEL_ROWS), 1)
        while workers % teams:
            teams -= 1
        team_size, team_rows = workers // teams, round_up(ceil_div(m, teams), lanes)
        # The rows and the features are each cut into as few equal parts as fit in a panel.
        panel_rows = round_up(ceil_div(team_rows, ceil_div(team_rows, _PANEL_ROWS)), lanes)
        words = ceil_div(k, per_word)
        panel_words = round_up(ceil_div(words, ceil_div(words, _PANEL_WORDS)), SQUARE)
        for worker in numba.prange(workers):
            panel = aligned(panel_rows * panel_words)
            sums = aligned(_STORED_COLUMNS * _PANEL_ROWS)
            scratch = aligned(SQUARE * max(panel_words, _STORED_COLUMNS))
            team, member = divmod(np.int64(worker), team_size)
            first_row, end_row = min(team * team_rows, m), min((team + 1) * team_rows, m)
            panels = ceil_div(end_row - first_row, panel_rows), ceil_div(words, panel_words)
            for m0, k0 in np.ndindex(panels):
                m0, k0 = first_row + m0 * panel_rows, k0 * panel_words * per_word
                live, features = min(panel_rows, end_row - m0), min(panel_words * per_word, k - k0)
                lines = round_up(ceil_div(features, per_word), SQUARE)
                step = _rows_per_tile(live, lanes, max_vectors)
                for i in range(0, live, step):
                    count, part = min(step, live - i), address(panel, i * lines)
                    _pack(x, m0 + i, count, k0, features, lanes, in_pairs, scratch, part)
                column = 0  # of the output, at which this weight starts
                for index in range(len(table)):
                    weight, n = table[index, 0], table[index, 1]
                    per_worker = round_up(ceil_div(n, team_size), rows)
                    start = per_worker * member
                    end = min(start + per_worker, n)
                    for n0 in range(start, end, _STORED_COLUMNS):
                        width = min(_STORED_COLUMNS, end - n0)
                        block = weight + itemsize * (n0 * k + k0)
                        _multiply(
                            lanes, rows, max_vectors, in_pairs, block, width, k, itemsize,
                            features, panel, live, scratch, sums,
                        )  # fmt: skip
                        _store(sums, scratch, out, m0, live, column + n0, width, k0 > 0)
                    column += n

    return matmul


@numba.njit(inline="always")
def _rows_per_tile(live: int, lanes: int, max_vectors: int) -> int:
    """Of ``x``. The tiles are about equal, because one of a single vector waits on its loads."""
    return round_up(ceil_div(live, ceil_div(live, max_vectors * lanes)), lanes)


@numba.njit(inline="always", **OPTIONS)  # so that its first four arguments stay constants
def _multiply(  # type: ignore[no-untyped-def]
    lanes, rows, max_vectors, in_pairs, block, columns, k, itemsize, features, panel, live, staged,
    sums,
):  # fmt: skip
    """``sums[:columns, :live] = block[:columns, :features] @ panel``, from an address."""
    step, per_word = _rows_per_tile(live, lanes, max_vectors), 2 if in_pairs else 1
    depth, row_bytes = ceil_div(features, per_word), k * itemsize
    is_in_whole_words = itemsize * per_word == 4 and k % per_word == 0
    for top in range(0, columns, rows):
        source = block + top * row_bytes
        if is_in_whole_words and top + rows <= columns:
            weight = source, k // per_word
        else:
            height = min(rows, columns - top)
            _stage(source, row_bytes, height, features, itemsize, in_pairs, staged)
            weight = address(staged, 0), depth
        upcoming = source + rows * row_bytes, row_bytes, itemsize * per_word
        for i in range(0, live, step):
            vectors = ceil_div(min(step, live - i), lanes)
            part = address(panel, i * round_up(depth, SQUARE))
            target = address(sums, top * _PANEL_ROWS + i)
            _tile(
                lanes, rows, max_vectors, in_pairs, vectors, weight, upcoming, part, depth, target
            )


@numba.njit(**OPTIONS)
def _pack(x, first, live, k0, features, lanes, in_pairs, scratch, panel):  # type: ignore[no-untyped-def]
    """Transpose ``x[first:, k0:]`` to the address ``panel``, with zeros up to whole vectors."""
    width = round_up(live, lanes)
    lines = round_up(ceil_div(features, 2 if in_pairs else 1), SQUARE)
    for top in range(0, width, SQUARE):
        for i in range(SQUARE):
            size = features if top + i < live else 0
            row = array_at(address(x, (first + top + i) * x.shape[1] + k0), size, f32)
            if in_pairs:
                halves = array_at(address(scratch, i * lines), 2 * lines, np.uint16)
                for f in range(size):
                    halves[f] = narrow(row[f])
                halves[size:] = 0
            else:
                floats = array_at(address(scratch, i * lines), lines, f32)
                for f in range(size):
                    floats[f] = row[f]
                floats[size:] = 0
        for line in range(0, lines, SQUARE):
            transpose_square(address(scratch, line), lines, panel + 4 * (line * width + top), width)


@numba.njit(**OPTIONS)
def _stage(source, row_bytes, height, features, itemsize, in_pairs, out):  # type: ignore[no-untyped-def]
    """Copy a tile's weights to whole words, for an edge or to widen bf16."""
    depth = ceil_div(features, 2 if in_pairs else 1)
    for r in range(height):
        bits = array_at(source + r * row_bytes, features * itemsize // 2, np.uint16)
        if itemsize == 2 and not in_pairs:
            floats = array_at(address(out, r * depth), depth, f32)
            for f in range(features):
                floats[f] = widen(bits[f])
        else:
            halves = array_at(address(out, r * depth), 2 * depth, np.uint16)
            halves[-1] = 0  # it stays if ``features`` is odd
            for f in range(len(bits)):
                halves[f] = bits[f]


@numba.njit(**OPTIONS)
def _store(sums, scratch, out, first, live, column, width, add):  # type: ignore[no-untyped-def]
    """``out[first + i, column + j] = sums[j, i]``, or with ``add``, ``+=``."""
    for top in range(0, live, SQUARE):
        is_direct = not add and top + SQUARE <= live and width % SQUARE == 0
        target, stride = address(scratch, 0), _STORED_COLUMNS
        if is_direct:
            target, stride = address(out, (first + top) * out.shape[1] + column), out.shape[1]
        for j in range(0, width, SQUARE):
            source = address(sums, j * _PANEL_ROWS + top)
            transpose_square(source, _PANEL_ROWS, target + 4 * j, stride)
        if is_direct:
            continue
        for i in range(min(SQUARE, live - top)):
            row = array_at(address(out, (first + top + i) * out.shape[1] + column), width, f32)
            for j in range(width):
                total = scratch[u64(i * _STORED_COLUMNS + j)]
                row[j] = row[j] + total if add else total
