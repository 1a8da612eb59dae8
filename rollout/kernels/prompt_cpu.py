"""A prompt's attention for fp32 on a CPU, reading the cache where it lies.

Each lane of a vector is one query: a position, and a head of its group. So the softmax runs down
the keys with no work across lanes, and only the tiles on the diagonal compute anything in vain.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import uint64 as u64
from torch import Tensor

from rollout.kernels.attention import AttentionSpec
from rollout.kernels.jit import OPTIONS, exp, share_threads
from rollout.kernels.tiles import Tile, address, aligned, at, i64, tile_code

_CHUNK = 96  # keys whose scores and values stay in the L1 cache. Every tile's rows divide it
_HIDDEN = f32(-1e30)


def in_place_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, slots: Tensor, tile: Tile
) -> Tensor:
    """``q [c, h, d]`` over ``slots`` of ``keys, values [kv, slots, d]``. Returns ``[c, h, d]``."""
    out = torch.empty(q.shape, dtype=q.dtype)
    arrays = (x.numpy() for x in (q.contiguous(), keys, values, slots.contiguous(), out))
    window = spec.window or len(slots)
    _kernel(*tile)(*arrays, f32(spec.scale), f32(spec.softcap or 0), window, share_threads())
    return out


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
def _kernel(lanes: int, rows: int, vectors: int) -> Callable[..., None]:
    span = lanes * vectors  # queries that go together

    @numba.njit(parallel=True, cache=True, **OPTIONS)
    def kernel(q, keys, values, slots, out, scale, softcap, window, workers):  # type: ignore[no-untyped-def]
        (c, h, d), s = q.shape, len(slots)
        group = h // len(keys)
        blocks = -(-c * group // span)
        offsets = np.empty(s + rows, np.int64)  # the last tile's spare rows repeat the last key
        for j in range(s + rows):
            offsets[j] = slots[min(j, s - 1)] * d
        for worker in numba.prange(workers):
            queries, part, total = aligned(d * span), aligned(d * span), aligned(d * span)
            scores, sums = aligned(_CHUNK * span), aligned(span)
            top, higher, fade = aligned(span), aligned(span), aligned(span)
            positions = np.empty(span, np.int32)
            for task in range(np.int64(worker), len(keys) * blocks, workers):
                head, block = divmod(task, blocks)
                live = min(span, c * group - block * span)
                for i in range(span):  # spare lanes repeat the last query
                    token, g = divmod(block * span + min(i, live - 1), group)
                    positions[i], top[i], sums[i] = s - c + token, _HIDDEN, 0
                    query = q[token, head * group + g]
                    for f in range(d):
                        queries[u64(f * span + i)] = query[u64(f)] * scale
                total[: d * span] = 0
                first, last = positions[0], positions[span - 1]
                k, v = address(keys[head], 0), address(values[head], 0)
                for j0 in range(max(first - window + 1, 0), last + 1, _CHUNK):
                    count = min(_CHUNK, last + 1 - j0)
                    for j in range(0, count, rows):
                        where, target = address(offsets, j0 + j), address(scores, j * span)
                        _tile(lanes, rows, vectors, 0, k, where, address(queries, 0), d, target)
                    if softcap:
                        for j in range(count * span):
                            scores[j] = np.tanh(scores[j] / softcap) * softcap
                    for j in range(count):
                        if j0 + j > first or j0 + j <= last - window:
                            for i in range(span):
                                if not 0 <= positions[i] - j0 - j < window:
                                    scores[u64(j * span + i)] = _HIDDEN
                    _weigh(scores, count, span, top, higher, fade, sums)
                    for f in range(0, d, rows):
                        f = min(f, d - rows)  # the last tile overlaps the one before it
                        where, target = address(offsets, j0), address(part, f * span)
                        weights = address(scores, 0)
                        _tile(lanes, rows, vectors, 1, v + 4 * f, where, weights, count, target)
                    for f in range(d):
                        for i in range(span):
                            at_ = u64(f * span + i)
                            total[at_] = total[at_] * fade[i] + part[at_]
                for i in range(live):
                    token, g = divmod(block * span + i, group)
                    result, share = out[token, head * group + g], f32(1) / sums[i]
                    for f in range(d):
                        result[u64(f)] = total[u64(f * span + i)] * share

    return kernel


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
