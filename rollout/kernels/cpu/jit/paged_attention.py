"""Attention for fp32 and bf16 on a CPU, reading the cache where it lies.

PyTorch can only attend to scattered slots by copying them first, which costs several times the
attention itself. Here neighbouring tokens that see the same keys form a block, and read those
together. Each then reads the rest alone, and the two softmaxes are merged. All sums are fp32.
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import uint64 as u64
from torch import Tensor

from rollout.kernels.block_table import SlotTable
from rollout.kernels.cpu.jit import shared_attention as lanes_cpu
from rollout.kernels.cpu.jit.compiler import (
    OPTIONS,
    Array,
    accumulate,
    as_array,
    empty,
    exp,
    maximum,
    share_threads,
    specialised,
)
from rollout.kernels.cpu.jit.shared_attention import HIDDEN
from rollout.kernels.cpu.jit.single_query import add_four, dot_four
from rollout.kernels.cpu.jit.tiles import Tile, address
from rollout.kernels.reference.attention import AttentionSpec

# Tokens form a block if they share this many keys, and this much of what each of them sees.
_FEWEST_SHARED, _LEAST_SHARE = 16, 0.25


class InPlaceAttention:
    """For one step's ``table``. What the layers have in common is worked out once."""

    def __init__(self, table: SlotTable, h: int, kv: int, d: int, tile: Tile) -> None:
        arrays = table.slots.numpy(), table.starts.numpy(), table.ends.numpy()
        blocks, rests = _plan(*arrays, tile.lanes * tile.vectors // (h // kv))
        self._passes = [(lanes_cpu.kernel_for(*tile), blocks)] if len(blocks) else []
        self._passes += [(_kernel_for(d), rests)] if len(rests) else []
        self._arrays, self._longest = arrays, table.longest
        self._softmax = tuple(np.empty((2, len(table.starts), h), f32))

    def __call__(self, spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """``q [t, h, d]`` over the pools ``keys, values [kv, slots, d]``. Returns ``[t, h, d]``."""
        is_wide, (result, out) = q.dtype == torch.float32, empty(*q.shape)
        queries = np.ascontiguousarray(as_array(q if is_wide else q.float()))
        inputs = queries, as_array(keys), as_array(values), *self._arrays
        window = min(self._longest, spec.window or self._longest)
        settings = f32(spec.scale), f32(spec.softcap or 0), window, share_threads()
        for kernel, tasks in self._passes:
            kernel(*inputs, tasks, out, *self._softmax, *settings)
        return result if is_wide else result.to(q.dtype)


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
def _plan(slots: Array, starts: Array, ends: Array, most: int) -> tuple[Array, Array]:
    """Blocks of up to ``most`` tokens, and each token with more to read, with what it has read."""
    blocks, rests = np.empty((len(starts), 4), np.int64), np.empty((len(starts), 2), np.int64)
    block = rest = first = 0
    while first < len(starts):
        last, shared = first, len(slots)
        while last - first + 1 < most and last + 1 < len(starts):
            a, b = starts[last], starts[last + 1]
            if a != b:  # else they are of one row, and the causal mask parts them
                common, length = 0, min(ends[last] - a, ends[last + 1] - b)
                while common < length and slots[a + common] == slots[b + common]:
                    common += 1
                if common < max(_FEWEST_SHARED, _LEAST_SHARE * length):
                    break
                shared = min(shared, common)
            last += 1
        shared = min(shared, ends[last] - starts[last]) * (last > first)
        for column, value in enumerate((first, last - first + 1, starts[last], shared)):
            blocks[block, column] = value
        for token in range(first, last + 1):
            rests[rest, 0], rests[rest, 1] = token, shared
            rest += starts[token] + shared < ends[token]
        block, first = block + (shared > 0), last + 1
    return blocks[:block], rests[:rest]


@cache
def _kernel_for(d: int) -> Callable[..., None]:
    """What tokens read alone, for one head size. As a constant, it lets the inner loops unroll."""

    @specialised(d)
    def kernel(  # type: ignore[no-untyped-def]
        q, keys, values, slots, starts, ends, rests, out, tops, masses, scale, softcap, window,
        workers,
    ):  # fmt: skip
        group = q.shape[1] // len(keys)
        for worker in numba.prange(workers):
            weights, own = np.empty((group, window + 3), f32), np.empty(window + 3, u64)
            for task in range(np.int64(worker), len(keys) * len(rests), workers):
                head, index = divmod(task, len(rests))
                token, shared, k, v = rests[index, 0], rests[index, 1], keys[head], values[head]
                s, first = min(window, ends[token] - starts[token] - shared), head * group
                line = token * q.shape[1] + first
                # Four keys go at once, from four long streams, which memory serves the fastest.
                for j in range(s + 3):  # the spare ones get no weight
                    place = (j & 3) * (s >> 2) + (j >> 2) if j < s & ~3 else min(j, s - 1)
                    own[j] = slots[ends[token] - s + place]
                for j in range(0, s, 4):
                    four = own[j], own[j + 1], own[j + 2], own[j + 3]
                    for g in range(group):
                        place = address(weights, g * (window + 3) + j)
                        dot_four(d, k, four, address(q, (line + g) * d), place)
                for g in range(first, first + group):
                    top, mass = (tops[token, g], masses[token, g]) if shared else (HIDDEN, f32(0))
                    earlier = _softmax(weights[g - first], s, scale, softcap, top, mass)
                    for i in range(d):
                        out[token, g, i] = out[token, g, i] * earlier if shared else f32(0)
                for j in range(0, s, 4):
                    four = own[j], own[j + 1], own[j + 2], own[j + 3]
                    for g in range(group):
                        place = address(weights, g * (window + 3) + j)
                        add_four(d, v, four, address(out, (line + g) * d), place)

    return kernel


@numba.njit(inline="always", **OPTIONS)
def _softmax(
    scores: Array, s: int, scale: f32, softcap: f32, earlier_top: f32, earlier_mass: f32
) -> f32:
    """Over ``scores[:s]`` and the earlier keys together. Returns the share of the earlier ones."""
    for j in range(s):
        scores[j] *= scale
    for j in range(s if softcap else 0):
        scores[j] = np.tanh(scores[j] / softcap) * softcap
    top, total = earlier_top, f32(0)
    for j in range(s):
        top = maximum(top, scores[j])
    for j in range(s):
        scores[j] = exp(scores[j] - top)
        total = accumulate(total, scores[j])
    earlier = earlier_mass * exp(earlier_top - top)
    share = f32(1) / (total + earlier)
    for j in range(s):
        scores[j] *= share
    scores[s] = scores[s + 1] = scores[s + 2] = 0
    return earlier * share
