"""Attention for a group of tokens that see the same keys: a prompt's, or those after one prefix.

Each lane of a vector is one query, that is, one head of one token. So the keys are read once for
the whole group, and the softmax runs down the keys with no work across lanes.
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

from rollout.kernels.cpu.jit.compiler import OPTIONS, kernel
from rollout.kernels.cpu.jit.primitives import address, aligned, array_at, exp, widen
from rollout.kernels.cpu.jit.tiles import Tile, emit_tile, float_pointer, i64

# A pool is its address, the bytes from one head to the next, and its itemsize.
SIGNATURE = (
    "void(f4[:, :, ::1], UniTuple(i8, 3), UniTuple(i8, 3), i8, i8[::1], i8[::1], i8[::1], "
    "i8[:, ::1], f4[:, :, ::1], f4[:, ::1], f4[:, ::1], f4, f4, i8, i8)"
)
MASKED = f32(-1e30)  # the score of a key that a query must not see
_CHUNK = 96  # keys whose scores and values stay in the L1 cache. Every tile's rows divide it
_OVER_FEATURES, _OVER_KEYS = 0, 1


@intrinsic(prefer_literal=True)
def _tile(  # type: ignore[no-untyped-def]
    context, lanes, rows, vectors, direction, pool, offsets, panel, lines, sums
):
    """One tile whose scalars lie in the pool. The arrays come as addresses.

    A slot's features start ``offsets[key]`` floats past ``pool``. ``_OVER_FEATURES`` sums over them
    to give the scores of ``rows`` keys. ``_OVER_KEYS`` gives ``rows`` features of the output.
    """
    tile = Tile(lanes.literal_value, rows.literal_value, vectors.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        pool, offsets, panel, lines, sums = values[4:]

        def offset(key: ir.Value) -> ir.Value:
            first = builder.inttoptr(offsets, ir.PointerType())
            return builder.load(builder.gep(first, [key], source_etype=i64), typ=i64)

        def scalars(i: ir.Value, u: int) -> list[ir.Value]:
            if direction.literal_value == _OVER_KEYS:
                start = offset(builder.add(i, i64(u)))
                return [float_pointer(builder, pool, start, r) for r in range(tile.rows)]
            return [float_pointer(builder, pool, offset(i64(r)), i, u) for r in range(tile.rows)]

        emit_tile(builder, tile, scalars, panel, lines, sums, tile.lanes * tile.vectors)

    return types.void(lanes, rows, vectors, direction, *[types.int64] * 5), generate


@cache
def shared_attention_for(lanes: int, rows: int, vectors: int) -> Callable[..., None]:
    """The kernel for one shape of tile.

    A line of its ``groups`` has a first token, a number of tokens, and where their shared slots
    start and how many there are. For those tokens, it sets ``out [t, h, d]`` to the attention over
    those slots, ``max_scores [t, h]``, and ``weight_sums [t, h]``, which are relative to those.
    """
    width = lanes * vectors  # queries at once

    @kernel(SIGNATURE, parallel=True, constants=(lanes, rows, vectors))
    def shared_attention(  # type: ignore[no-untyped-def]
        q, keys, values, kv, slots, starts, ends, groups, out, max_scores, weight_sums, scale,
        softcap, window, workers,
    ):  # fmt: skip
        heads_per_key, d = q.shape[1] // kv, q.shape[2]
        for worker in numba.prange(workers):
            # All of these have one column per query.
            queries, chunk_out, total = aligned(d * width), aligned(d * width), aligned(d * width)
            scores, sums, positions = aligned(_CHUNK * width), aligned(width), np.empty(width, "i4")
            highest, new_highest, rescale = aligned(width), aligned(width), aligned(width)
            widened, offsets = aligned(_CHUNK * d), np.empty(_CHUNK, np.int64)
            # Head by head, so that keys which several groups read stay in the processor's cache.
            for task in range(np.int64(worker), kv * len(groups), workers):
                head, group = divmod(task, len(groups))
                first, size, start, shared = groups[group]
                earliest, latest = len(slots), 0
                for i in range(width):  # spare lanes repeat the last query
                    token, g = divmod(min(i, size * heads_per_key - 1), heads_per_key)
                    position = ends[first + token] - starts[first + token] - 1
                    earliest, latest = min(earliest, position), max(latest, position)
                    positions[i], highest[i], sums[i] = position, MASKED, 0
                    query = q[first + token, head * heads_per_key + g]
                    for f in range(d):
                        queries[u64(f * width + i)] = query[u64(f)] * scale
                        total[u64(f * width + i)] = 0
                for j0 in range(max(earliest - window + 1, 0), shared, _CHUNK):
                    chunk = slots[start + j0 : start + min(j0 + _CHUNK, shared)]
                    count = len(chunk)
                    # The scores of this chunk of keys.
                    pool = _locate(keys, head, chunk, d, widened, offsets)
                    panel = address(queries, 0)
                    for j in range(0, count, rows):
                        where, target = address(offsets, j), address(scores, j * width)
                        _tile(lanes, rows, vectors, _OVER_FEATURES, pool, where, panel, d, target)
                    if softcap:
                        for j in range(count * width):
                            scores[j] = np.tanh(scores[j] / softcap) * softcap
                    for j in range(count):
                        if j0 + j > earliest or j0 + j <= latest - window:  # some query masks it
                            for i in range(width):
                                if not 0 <= positions[i] - j0 - j < window:
                                    scores[u64(j * width + i)] = MASKED
                    _online_softmax(scores, count, width, highest, new_highest, rescale, sums)
                    # The values, weighted by them.
                    pool = _locate(values, head, chunk, d, widened, offsets)
                    where, panel = address(offsets, 0), address(scores, 0)
                    for f in range(0, d, rows):
                        f = min(f, d - rows)  # the last tile overlaps the one before it
                        source, target = pool + 4 * f, address(chunk_out, f * width)
                        _tile(lanes, rows, vectors, _OVER_KEYS, source, where, panel, count, target)
                    for f in range(d):
                        for i in range(width):
                            place = u64(f * width + i)
                            total[place] = total[place] * rescale[i] + chunk_out[place]
                for i in range(size * heads_per_key):
                    token, g = first + i // heads_per_key, head * heads_per_key + i % heads_per_key
                    max_scores[token, g], weight_sums[token, g] = highest[i], sums[i]
                    result = out[token, g]
                    normaliser = f32(1) / sums[i] if sums[i] else f32(0)
                    for f in range(d):
                        result[u64(f)] = total[u64(f * width + i)] * normaliser

    return shared_attention


@numba.njit(**OPTIONS)
def _locate(pool, head, slots, d, widened, offsets):  # type: ignore[no-untyped-def]
    """Set ``offsets`` to where each slot lies, and return the address that they count from.

    fp32 is read where it lies. bf16 is first copied to ``widened``, in fp32.
    """
    start, head_bytes, itemsize = pool
    start, is_bf16 = start + head * head_bytes, itemsize == 2
    for j in range(_CHUNK):  # the last tile's spare rows repeat the last key
        key = min(j, len(slots) - 1)
        offsets[j] = (key if is_bf16 else slots[key]) * d
    if not is_bf16:
        return start
    for j in range(len(slots)):
        line = array_at(start + 2 * d * slots[j], d, np.uint16)
        for f in range(d):
            widened[u64(j * d + f)] = widen(line[u64(f)])
    return address(widened, 0)


@numba.njit(inline="always", **OPTIONS)
def _online_softmax(  # type: ignore[no-untyped-def]
    scores, count, width, highest, new_highest, rescale, sums
):
    """Turn a chunk's scores into weights, and set the factor that corrects earlier chunks."""
    for i in range(width):
        new_highest[i] = highest[i]
    for j in range(count):
        for i in range(width):
            score = scores[u64(j * width + i)]
            new_highest[i] = score if score > new_highest[i] else new_highest[i]
    for i in range(width):
        rescale[i], highest[i] = exp(highest[i] - new_highest[i]), new_highest[i]
        sums[i] *= rescale[i]
    for j in range(count):
        for i in range(width):
            weight = exp(scores[u64(j * width + i)] - highest[i])
            scores[u64(j * width + i)] = weight
            sums[i] += weight
