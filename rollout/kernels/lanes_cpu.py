"""Attention for a block of queries that see the same keys: a prompt's, or rows' with one prefix.

Each lane of a vector is one query: a token, and a head of its group. So the keys are read once for
all of them, and the softmax runs down the keys with no work across lanes. ``ragged_cpu`` compiles
this in, so delete ``__pycache__`` after changing it.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import uint64 as u64

from rollout.kernels.jit import OPTIONS, exp, widen
from rollout.kernels.tiles import Tile, address, at, i64, tile_code

CHUNK = 96  # keys whose scores and values stay in the L1 cache. Every tile's rows divide it
HIDDEN = f32(-1e30)


@intrinsic(prefer_literal=True)
def _tile(  # type: ignore[no-untyped-def]
    context, lanes, rows, vectors, down_keys, pool, offsets, panel, count, sums
):
    """With ``down_keys``, the lines are keys and the rows features. Else it is the other way.

    A key's features start ``offsets[key]`` floats past ``pool``. The arrays come as addresses.
    """
    tile = Tile(lanes.literal_value, rows.literal_value, vectors.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        pool, offsets, panel, count, sums = values[4:]

        def offset(key: ir.Value) -> ir.Value:
            first = builder.inttoptr(offsets, ir.PointerType())
            return builder.load(builder.gep(first, [key], source_etype=i64), typ=i64)

        def scalars(i: ir.Value, u: int) -> list[ir.Value]:
            if down_keys.literal_value:
                start = offset(builder.add(i, i64(u)))
                return [at(builder, pool, start, r) for r in range(tile.rows)]
            return [at(builder, pool, offset(i64(r)), i, u) for r in range(tile.rows)]

        tile_code(builder, tile, scalars, panel, count, sums, tile.lanes * tile.vectors)

    return types.void(lanes, rows, vectors, down_keys, *[types.int64] * 5), generate


@numba.njit(inline="always", **OPTIONS)
def attend_together(  # type: ignore[no-untyped-def]
    lanes,
    rows,
    vectors,
    d,
    k,
    v,
    slots,
    positions,
    softcap,
    window,
    queries,
    room,
    top,
    sums,
    total,
):
    """``queries [d, span]`` at ``positions [span]``, over ``slots`` of ``k, v [slots, d]``.

    It leaves each lane's ``top`` score, the ``sums`` of its weights, and its ``total [d, span]``.
    """
    span = lanes * vectors
    scores, part, higher, fade, wide, offsets = room
    top[:span], sums[:span], total[: d * span] = HIDDEN, 0, 0
    first, last = positions.min(), positions.max()
    for j0 in range(max(first - window + 1, 0), len(slots), CHUNK):
        own = slots[j0 : j0 + CHUNK]
        pool = _locate(k, own, d, wide, offsets)
        for j in range(0, len(own), rows):
            where, target = address(offsets, j), address(scores, j * span)
            _tile(lanes, rows, vectors, 0, pool, where, address(queries, 0), d, target)
        if softcap:
            for j in range(len(own) * span):
                scores[j] = np.tanh(scores[j] / softcap) * softcap
        for j in range(len(own)):
            if j0 + j > first or j0 + j <= last - window:
                for i in range(span):
                    if not 0 <= positions[i] - j0 - j < window:
                        scores[u64(j * span + i)] = HIDDEN
        _weigh(scores, len(own), span, top, higher, fade, sums)
        pool, where = _locate(v, own, d, wide, offsets), address(offsets, 0)
        for f in range(0, d, rows):
            f = min(f, d - rows)  # the last tile overlaps the one before it
            weights, target = address(scores, 0), address(part, f * span)
            _tile(lanes, rows, vectors, 1, pool + 4 * f, where, weights, len(own), target)
        for f in range(d):
            for i in range(span):
                place = u64(f * span + i)
                total[place] = total[place] * fade[i] + part[place]


@numba.njit(**OPTIONS)
def _locate(pool, slots, d, wide, offsets):  # type: ignore[no-untyped-def]
    """The address that ``offsets`` then count from: the pool's, or that of its bf16, widened."""
    is_narrow = pool.itemsize == 2
    for j in range(CHUNK):  # the last tile's spare rows repeat the last key
        key = min(j, len(slots) - 1)
        offsets[j] = (key if is_narrow else slots[key]) * d
    for j in range(len(slots) * is_narrow):
        line = pool[slots[j]]
        for f in range(d):
            wide[u64(j * d + f)] = widen(line[u64(f)])
    return address(wide, 0) if is_narrow else address(pool, 0)


@numba.njit(inline="always", **OPTIONS)
def _weigh(scores, count, span, top, higher, fade, sums):  # type: ignore[no-untyped-def]
    """One step of a running softmax: scores become weights, and earlier ones ``fade``."""
    for i in range(span):
        higher[i] = top[i]
    for j in range(count):
        for i in range(span):
            score = scores[u64(j * span + i)]
            higher[i] = score if score > higher[i] else higher[i]
    for i in range(span):
        fade[i], top[i] = exp(top[i] - higher[i]), higher[i]
        sums[i] *= fade[i]
    for j in range(count):
        for i in range(span):
            weight = exp(scores[u64(j * span + i)] - top[i])
            scores[u64(j * span + i)] = weight
            sums[i] += weight
