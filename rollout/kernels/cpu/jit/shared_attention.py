"""Attention for a block of queries that see the same keys: a prompt's, or rows' with one prefix.

Each lane of a vector is one query: a token, and a head of its group. So the keys are read once for
all of them, and the softmax runs down the keys with no work across lanes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import uint64 as u64

from rollout.kernels.cpu.jit.compiler import OPTIONS, exp, specialised, widen
from rollout.kernels.cpu.jit.tiles import Tile, address, aligned, at, i64, tile_code

_CHUNK = 96  # keys whose scores and values stay in the L1 cache. Every tile's rows divide it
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


@cache
def kernel_for(lanes: int, rows: int, vectors: int) -> Callable[..., None]:
    """Each of ``blocks`` has a first token, its tokens, and the slots that they read together.

    The kernel sets those tokens' ``out [t, h, d]``, ``tops [t, h]`` and ``masses [t, h]``: the
    attention over those slots, its highest score, and the sum of the weights below that.
    """
    span = lanes * vectors

    @specialised(lanes, rows, vectors)
    def kernel(  # type: ignore[no-untyped-def]
        q, keys, values, slots, starts, ends, blocks, out, tops, masses, scale, softcap, window,
        workers,
    ):  # fmt: skip
        group, d = q.shape[1] // len(keys), q.shape[2]
        for worker in numba.prange(workers):
            queries, part, total = aligned(d * span), aligned(d * span), aligned(d * span)
            scores, wide, sums = aligned(_CHUNK * span), aligned(_CHUNK * d), aligned(span)
            top, higher, fade = aligned(span), aligned(span), aligned(span)
            positions, offsets = np.empty(span, np.int32), np.empty(_CHUNK, np.int64)
            # Head by head, so that keys which several blocks read stay in the processor's cache.
            for task in range(np.int64(worker), len(keys) * len(blocks), workers):
                head, block = divmod(task, len(blocks))
                first, size, start, shared = blocks[block]
                earliest, latest = len(slots), 0
                for i in range(span):  # spare lanes repeat the last query
                    token, g = divmod(min(i, size * group - 1), group)
                    position = ends[first + token] - starts[first + token] - 1
                    earliest, latest = min(earliest, position), max(latest, position)
                    positions[i], top[i], sums[i] = position, HIDDEN, 0
                    query = q[first + token, head * group + g]
                    for f in range(d):
                        queries[u64(f * span + i)] = query[u64(f)] * scale
                        total[u64(f * span + i)] = 0
                for j0 in range(max(earliest - window + 1, 0), shared, _CHUNK):
                    own = slots[start + j0 : start + min(j0 + _CHUNK, shared)]
                    pool, count = _locate(keys[head], own, d, wide, offsets), len(own)
                    for j in range(0, count, rows):
                        where, target = address(offsets, j), address(scores, j * span)
                        _tile(lanes, rows, vectors, 0, pool, where, address(queries, 0), d, target)
                    for j in range(count * span if softcap else 0):
                        scores[j] = np.tanh(scores[j] / softcap) * softcap
                    for j in range(count):
                        if j0 + j > earliest or j0 + j <= latest - window:
                            for i in range(span):
                                if not 0 <= positions[i] - j0 - j < window:
                                    scores[u64(j * span + i)] = HIDDEN
                    _weigh(scores, count, span, top, higher, fade, sums)
                    pool, where = _locate(values[head], own, d, wide, offsets), address(offsets, 0)
                    for f in range(0, d, rows):
                        f = min(f, d - rows)  # the last tile overlaps the one before it
                        weights, target = address(scores, 0), address(part, f * span)
                        _tile(lanes, rows, vectors, 1, pool + 4 * f, where, weights, count, target)
                    for f in range(d):
                        for i in range(span):
                            place = u64(f * span + i)
                            total[place] = total[place] * fade[i] + part[place]
                for i in range(size * group):
                    token, g = first + i // group, head * group + i % group
                    tops[token, g], masses[token, g] = top[i], sums[i]
                    result, share = out[token, g], f32(1) / sums[i] if sums[i] else f32(0)
                    for f in range(d):
                        result[u64(f)] = total[u64(f * span + i)] * share

    return kernel


@numba.njit(**OPTIONS)
def _locate(pool, slots, d, wide, offsets):  # type: ignore[no-untyped-def]
    """The address that ``offsets`` then count from: the pool's, or that of its bf16, widened."""
    is_narrow = pool.itemsize == 2
    for j in range(_CHUNK):  # the last tile's spare rows repeat the last key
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
