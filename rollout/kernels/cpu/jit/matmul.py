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
from typing import Any, NamedTuple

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
    return _matmul_for(*tile, int(tiles.multiplies_pairs(tile, dtype)))


class _Panel(NamedTuple):
    """The part of ``x`` that a worker has packed. Each tile's rows are packed on their own."""

    start: int  # its address
    first_row: int
    rows: int
    tile_rows: int
    first_feature: int
    features: int
    words: int  # in which a row's features lie


@cache
def _matmul_for(lanes: int, rows: int, max_vectors: int, in_pairs: int) -> Callable[..., None]:
    per_word = 2 if in_pairs else 1  # features

    @kernel(SIGNATURE, parallel=True, constants=(lanes, rows, max_vectors, in_pairs))
    def matmul(x: Array, table: Array, itemsize: int, out: Array, workers: int) -> None:
        m, k = x.shape
        # Workers share out the columns, and so each packs all the rows. If there are many rows,
        # the workers form teams that share out those first.
        teams = _count_teams(m, workers)
        team_size, team_rows = workers // teams, round_up(ceil_div(m, teams), lanes)
        panel_rows = _equal_part(team_rows, _PANEL_ROWS, lanes)
        panel_features = per_word * _equal_part(ceil_div(k, per_word), _PANEL_WORDS, SQUARE)
        for worker in numba.prange(workers):
            packed = aligned(panel_rows * panel_features // per_word)
            sums = aligned(_STORED_COLUMNS * _PANEL_ROWS)
            scratch = aligned(SQUARE * max(panel_features, _STORED_COLUMNS))
            team, member = divmod(np.int64(worker), team_size)
            end_row = min((team + 1) * team_rows, m)
            for m0 in range(team * team_rows, end_row, panel_rows):
                for k0 in range(0, k, panel_features):
                    live, features = min(panel_rows, end_row - m0), min(panel_features, k - k0)
                    # The tiles are about equal, because one of a single vector waits on its loads.
                    tile_rows = _equal_part(live, max_vectors * lanes, lanes)
                    words = ceil_div(features, per_word)
                    panel = _Panel(address(packed, 0), m0, live, tile_rows, k0, features, words)
                    for top in range(0, live, tile_rows):
                        _pack(x, panel, top, lanes, in_pairs, scratch)
                    column = 0  # of the output, at which this weight starts
                    for index in range(len(table)):
                        n = table[index, 1]
                        share = round_up(ceil_div(n, team_size), rows)
                        end = min(share * (member + 1), n)
                        for n0 in range(share * member, end, _STORED_COLUMNS):
                            width = min(_STORED_COLUMNS, end - n0)
                            block = table[index, 0] + itemsize * (n0 * k + k0), width, k, itemsize
                            _multiply(
                                lanes, rows, max_vectors, in_pairs, block, panel, scratch, sums
                            )
                            _store(sums, scratch, out, panel, column + n0, width)
                        column += n

    return matmul


@numba.njit(inline="always")
def _count_teams(m: int, workers: int) -> int:
    """As many equal teams as can each fill a panel."""
    teams = max(min(workers, m // _PANEL_ROWS), 1)
    while workers % teams:
        teams -= 1
    return teams


@numba.njit(inline="always")
def _equal_part(size: int, most: int, step: int) -> int:
    """The size of each of the fewest equal parts of at most ``most``, in whole steps."""
    return round_up(ceil_div(size, ceil_div(size, most)), step)


@numba.njit(inline="always")
def _tile_start(panel: _Panel, top: int) -> int:
    """The address of the packed rows that start at this one of the panel's."""
    return panel.start + 4 * top * round_up(panel.words, SQUARE)


@numba.njit(inline="always", **OPTIONS)  # so that its first four arguments stay constants
def _multiply(lanes, rows, max_vectors, in_pairs, block, panel, staged, sums):  # type: ignore[no-untyped-def]
    """``sums = block @ panel``. A block is an address, its number of rows, ``k``, the itemsize."""
    start, height, k, itemsize = block
    per_word, row_bytes = 2 if in_pairs else 1, k * itemsize
    is_in_whole_words = itemsize * per_word == 4 and k % per_word == 0
    for top in range(0, height, rows):
        source = start + top * row_bytes
        if is_in_whole_words and top + rows <= height:
            weight = source, k // per_word
        else:
            count = min(rows, height - top)
            _stage(source, row_bytes, count, panel.features, itemsize, in_pairs, staged)
            weight = address(staged, 0), panel.words
        upcoming = source + rows * row_bytes, row_bytes, itemsize * per_word
        for i in range(0, panel.rows, panel.tile_rows):
            vectors = ceil_div(min(panel.tile_rows, panel.rows - i), lanes)
            part, target = (
                (_tile_start(panel, i), panel.words),
                address(sums, top * _PANEL_ROWS + i),
            )
            _tile(lanes, rows, max_vectors, in_pairs, vectors, weight, upcoming, part, target)


@intrinsic(prefer_literal=True)
def _tile(context, lanes, rows, max_vectors, in_pairs, vectors, weight, upcoming, panel, sums):  # type: ignore[no-untyped-def]
    """``sums[:rows] = weight[:rows] @ panel``, with so many ``vectors`` in each line of the panel.

    Args:
        weight: An address, and the words from one row to the next.
        upcoming: The rows to prefetch: an address, the bytes from one row to the next, and the
            bytes that one word of the panel stands for.
        panel: An address, and a number of lines.
    """
    tile = Tile(lanes.literal_value, rows.literal_value, max_vectors.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        vectors, weight, upcoming, panel, sums = values[4:]
        weight, stride = cgutils.unpack_tuple(builder, weight)
        ahead, row_bytes, word_bytes = cgutils.unpack_tuple(builder, upcoming)
        panel, lines = cgutils.unpack_tuple(builder, panel)

        def scalars(i: ir.Value, u: int) -> list[ir.Value]:
            if u < tile.rows:  # the next tile's weights arrive from memory while this one computes
                offset = builder.add(builder.mul(row_bytes, i64(u)), builder.mul(word_bytes, i))
                tiles.emit_prefetch(builder, float_pointer(builder, builder.add(ahead, offset)))
            starts = [builder.add(builder.mul(stride, i64(r)), i) for r in range(tile.rows)]
            return [float_pointer(builder, weight, start, u) for start in starts]

        def store(row: int, column: int, width: int, vector: ir.Value) -> None:
            builder.store(vector, float_pointer(builder, sums, row * _PANEL_ROWS + column), align=4)

        tiles.emit_tile(
            builder, tile, vectors, scalars, panel, lines, store, in_pairs.literal_value
        )

    integer = types.int64
    pair, triple = types.UniTuple(integer, 2), types.UniTuple(integer, 3)
    constants = lanes, rows, max_vectors, in_pairs
    return types.void(*constants, integer, pair, triple, pair, integer), generate


@numba.njit(**OPTIONS)
def _pack(x: Array, panel: _Panel, start: int, lanes: int, in_pairs: int, scratch: Array) -> None:
    """Transpose one tile's rows of ``x`` into the panel, with zeros up to whole vectors."""
    first, live = panel.first_row + start, min(panel.tile_rows, panel.rows - start)
    width, lines = round_up(live, lanes), round_up(panel.words, SQUARE)
    for top in range(0, width, SQUARE):
        for i in range(SQUARE):
            size = panel.features if top + i < live else 0
            offset = (first + top + i) * x.shape[1] + panel.first_feature
            row = array_at(address(x, offset), size, f32)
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
            target = _tile_start(panel, start) + 4 * (line * width + top)
            transpose_square(address(scratch, line), lines, target, width)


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
def _store(sums: Array, scratch: Array, out: Array, panel: _Panel, column: int, width: int) -> None:
    """Transpose ``sums`` into the panel's rows of ``out``. Later features add to earlier ones."""
    first, live, add = panel.first_row, panel.rows, panel.first_feature > 0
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
