"""Attention for fp32 and bf16 on a CPU, reading the cache where it lies.

PyTorch can only attend to scattered slots by copying them first, which costs several times the
attention itself. Here neighbouring tokens that see the same keys form a block, and read those
together. Each then reads the rest alone, and the two softmaxes are merged. All sums are fp32.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import uint64 as u64
from torch import Tensor

from rollout.kernels.attention import AttentionSpec
from rollout.kernels.jit import (
    OPTIONS,
    Array,
    as_array,
    exp,
    maximum,
    prefetch,
    share_threads,
    widen,
)
from rollout.kernels.lanes_cpu import CHUNK, HIDDEN, attend_together
from rollout.kernels.ragged import SlotTable
from rollout.kernels.tiles import Tile, aligned

# Tokens form a block if they share this many keys, and this much of what each of them sees.
_FEWEST_SHARED, _LEAST_SHARE = 16, 0.25


def in_place_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: SlotTable, tile: Tile
) -> Tensor:
    """``q [t, h, d]`` over the pools ``keys, values [kv, slots, d]``. Returns ``[t, h, d]``."""
    (_, h, d), span = q.shape, tile.lanes * tile.vectors
    most = max(span // (h // len(keys)), 1)
    if most not in table.plans:
        arrays = table.slots.numpy(), table.starts.numpy(), table.ends.numpy()
        table.plans[most] = *arrays, _blocks(*arrays, most)
    out = np.empty(q.shape, f32)
    _kernel(d, *tile)(
        np.ascontiguousarray(as_array(q.float())),
        as_array(keys),
        as_array(values),
        *table.plans[most],
        out,
        f32(spec.scale),
        f32(spec.softcap or 0),
        min(table.longest, spec.window or table.longest),
        share_threads(),
    )
    return torch.from_numpy(out).to(q.dtype)


def store(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """``keys[:, slots], values[:, slots] = k, v``."""
    _store(as_array(keys), as_array(values), slots.numpy(), as_array(k), as_array(v))


@numba.njit(
    [
        f"void({x}[:, :, ::1], {x}[:, :, ::1], i8[:], {x}[:, :, :], {x}[:, :, :])"
        for x in ("f4", "u2")
    ],
    cache=True,
)
def _store(keys: Array, values: Array, slots: Array, k: Array, v: Array) -> None:
    for pool, new in ((keys, k), (values, v)):
        for head, token in np.ndindex(len(new), len(slots)):
            line, own = pool[head, slots[token]], np.ascontiguousarray(new[head, token])
            for f in range(len(own)):
                line[f] = own[f]


@numba.njit(cache=True)
def _blocks(slots: Array, starts: Array, ends: Array, most: int) -> Array:
    """For each block: its first token, its tokens, and the leading keys that they read together."""
    blocks, count, first = np.empty((len(starts), 3), np.int64), 0, 0
    while first < len(starts):
        size, shared = 1, len(slots)
        while size < most and first + size < len(starts):
            a, b = first + size - 1, first + size
            if starts[a] != starts[b] or ends[a] > ends[b]:  # else the causal mask parts them
                common, length = 0, min(ends[a] - starts[a], ends[b] - starts[b])
                while common < length and slots[starts[a] + common] == slots[starts[b] + common]:
                    common += 1
                if common < max(_FEWEST_SHARED, _LEAST_SHARE * length):
                    break
                shared = min(shared, common)
            size += 1
        last = first + size - 1
        blocks[count] = first, size, min(shared, ends[last] - starts[last]) * (size > 1)
        count, first = count + 1, first + size
    return blocks[:count]


@cache
def _kernel(d: int, lanes: int, rows: int, vectors: int) -> Callable[..., None]:
    """The kernel for one head size. As a constant, it lets the inner loops unroll."""

    @numba.njit(parallel=True, cache=True, **OPTIONS)
    def kernel(  # type: ignore[no-untyped-def]
        q, keys, values, slots, starts, ends, blocks, out, scale, softcap, window, workers
    ):
        for worker in numba.prange(workers):
            _work(
                d, lanes, rows, vectors, q, keys, values, slots, starts, ends, blocks, out,
                scale, softcap, window, np.int64(worker), workers,
            )  # fmt: skip

    return kernel


@numba.njit(**OPTIONS)
def _work(  # type: ignore[no-untyped-def]
    d, lanes, rows, vectors, q, keys, values, slots, starts, ends, blocks, out, scale,
    softcap, window, worker, workers,
):  # fmt: skip
    """One thread's tasks. They go head by head, so that shared keys stay in its cache."""
    numba.literally(d), numba.literally(lanes), numba.literally(rows), numba.literally(vectors)
    span = lanes * vectors
    group = q.shape[1] // len(keys)
    queries, total = aligned(d * span), aligned(d * span)
    top, sums, positions = aligned(span), aligned(span), np.empty(span, np.int32)
    room = (
        aligned(CHUNK * span), aligned(d * span), aligned(span), aligned(span),
        aligned(CHUNK * d), np.empty(CHUNK, np.int64),
    )  # fmt: skip
    weights, own = np.empty((group, window + 3), f32), np.empty(window + 3, np.uint64)
    highest, mass = np.empty(group, f32), np.empty(group, f32)
    for task in range(worker, len(keys) * len(blocks), workers):
        head, block = divmod(task, len(blocks))
        (first, size, shared), k, v = blocks[block], keys[head], values[head]
        heads = slice(head * group, (head + 1) * group)
        if shared:
            for i in range(span):  # spare lanes repeat the last query
                token, g = divmod(min(i, size * group - 1), group)
                positions[i] = ends[first + token] - starts[first + token] - 1
                query = q[first + token, head * group + g]
                for f in range(d):
                    queries[u64(f * span + i)] = query[u64(f)] * scale
            common = slots[starts[first + size - 1] :][:shared]
            attend_together(
                lanes, rows, vectors, d, k, v, common, positions, softcap, window, queries, room,
                top, sums, total,
            )  # fmt: skip
        for token in range(first, first + size):
            rest = slots[max(starts[token] + shared, ends[token] - window) : ends[token]]
            result = out[token, heads]
            result[:], highest[:], mass[:] = 0, HIDDEN, 0
            if len(rest):
                _attend_alone(
                    d, q[token, heads], k, v, rest, scale, softcap, weights, own, highest, mass, result
                )  # fmt: skip
            for g in range(group):
                lane, line = (token - first) * group + g, result[g]
                if not shared:
                    line *= f32(1) / mass[g]
                    continue
                both = max(highest[g], top[lane])
                alone, together = exp(highest[g] - both), exp(top[lane] - both)
                share = f32(1) / (alone * mass[g] + together * sums[lane])
                for f in range(d):
                    line[f] = (line[f] * alone + total[u64(f * span + lane)] * together) * share


@numba.njit(inline="always", **OPTIONS)
def _attend_alone(  # type: ignore[no-untyped-def]
    d, q, k, v, slots, scale, softcap, weights, own, highest, mass, out
):
    """One token's ``q [group, d]``. ``out`` gains the values, weighed from the ``highest`` score."""
    s, line = len(slots), 64 // k.itemsize
    for j in range(s + 3):  # four keys go at once; the spare ones get no weight
        own[j] = slots[min(j, s - 1)]
    for j in range(0, s, 4):
        j0, j1, j2, j3 = own[j], own[j + 1], own[j + 2], own[j + 3]
        for ahead in range(j, j + 4):  # later keys and these values arrive meanwhile
            for i in range(0, d, line):
                prefetch(k, np.int64(own[min(ahead + 12, s)]) * d + i)
                prefetch(v, np.int64(own[ahead]) * d + i)
        for g in range(len(q)):
            s0 = s1 = s2 = s3 = f32(0)
            for i in range(d):
                x = q[g, i]
                s0 += x * widen(k[j0, i])
                s1 += x * widen(k[j1, i])
                s2 += x * widen(k[j2, i])
                s3 += x * widen(k[j3, i])
            weights[g, j], weights[g, j + 1] = s0 * scale, s1 * scale
            weights[g, j + 2], weights[g, j + 3] = s2 * scale, s3 * scale
    for g in range(len(q)):
        highest[g], mass[g] = _exponentiate(weights[g, :s], softcap)
        weights[g, s : s + 3] = 0
    for j in range(0, s, 4):
        j0, j1, j2, j3 = own[j], own[j + 1], own[j + 2], own[j + 3]
        for g in range(len(q)):
            w0, w1, w2, w3 = weights[g, j], weights[g, j + 1], weights[g, j + 2], weights[g, j + 3]
            for i in range(d):
                out[g, i] += (
                    w0 * widen(v[j0, i])
                    + w1 * widen(v[j1, i])
                    + w2 * widen(v[j2, i])
                    + w3 * widen(v[j3, i])
                )


@numba.njit(**OPTIONS)
def _exponentiate(scores: Any, softcap: Any) -> Any:
    """Scores become weights. Returns the highest score, and the sum of the weights."""
    if softcap:
        for j in range(len(scores)):
            scores[j] = np.tanh(scores[j] / softcap) * softcap
    top, total = scores[0], f32(0)
    for j in range(len(scores)):
        top = maximum(top, scores[j])
    for j in range(len(scores)):
        scores[j] = exp(scores[j] - top)
        total += scores[j]
    return top, total
