"""Paged attention for fp32 and bf16 on a CPU, reading the cache where it lies.

PyTorch can attend to scattered slots only by copying them first, which costs several times the
attention itself. This takes two passes instead. Neighbouring tokens that see the same keys form a
group, and read those together in ``shared_attention``. Each token then reads the rest of its keys
alone, and merges the two softmaxes. All sums are fp32.
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import uint64 as u64
from torch import Tensor

from rollout.kernels.block_table import BlockTable
from rollout.kernels.cpu.jit.compiler import (
    OPTIONS,
    Array,
    as_array,
    empty,
    kernel,
    use_torch_threads,
)
from rollout.kernels.cpu.jit.primitives import accumulate, address, exp, maximum
from rollout.kernels.cpu.jit.shared_attention import MASKED, shared_attention_for
from rollout.kernels.cpu.jit.single_query import add_four_values, score_four_keys
from rollout.kernels.cpu.jit.tiles import Tile
from rollout.models.attention import AttentionSpec

# Two sequences form a group if they share this many keys, and this fraction of what each sees.
_MIN_SHARED_KEYS, _MIN_SHARED_FRACTION = 16, 0.25


class PagedAttention:
    """Attention for one forward's ``table``. The groups are planned once, for all layers."""

    def __init__(self, table: BlockTable, h: int, kv: int, d: int, tile: Tile | None) -> None:
        """Without a ``tile`` there are no groups, so a token's sums depend on its keys alone."""
        self._table = table.slots.numpy(), table.starts.numpy(), table.ends.numpy()
        self._longest = table.longest
        tokens_per_group = tile.lanes * tile.vectors // (h // kv) if tile else 1
        groups, remainders = _plan(*self._table, tokens_per_group)
        self._passes = []  # each kernel with its tasks
        if tile and len(groups):
            self._passes.append((shared_attention_for(*tile), groups))
        if len(remainders):
            self._passes.append((_own_attention_for(d), remainders))
        # The first pass leaves each query's highest score and sum of weights for the second.
        self._softmax_state = tuple(np.empty((2, len(table.starts), h), f32))

    def __call__(self, spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """``q [t, h, d]`` over the pools ``keys, values [kv, slots, d]``. Returns ``[t, h, d]``."""
        is_fp32 = q.dtype == torch.float32
        result, out = empty(*q.shape)
        queries = np.ascontiguousarray(as_array(q if is_fp32 else q.float()))
        inputs = queries, as_array(keys), as_array(values), *self._table
        window = min(self._longest, spec.window or self._longest)
        settings = f32(spec.scale), f32(spec.softcap or 0), window, use_torch_threads()
        for run_pass, tasks in self._passes:
            run_pass(*inputs, tasks, out, *self._softmax_state, *settings)
        return result if is_fp32 else result.to(q.dtype)


def store(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """``keys[:, slots], values[:, slots] = k, v``."""
    _store(as_array(keys), as_array(values), slots.numpy(), as_array(k), as_array(v))


@kernel(
    "void(f4[:, :, ::1], f4[:, :, ::1], i8[:], f4[:, :, :], f4[:, :, :])",
    "void(u2[:, :, ::1], u2[:, :, ::1], i8[:], u2[:, :, :], u2[:, :, :])",
)
def _store(keys: Array, values: Array, slots: Array, k: Array, v: Array) -> None:
    for pool, new in ((keys, k), (values, v)):
        for head, token in np.ndindex(len(new), len(slots)):
            target, source = pool[head, slots[token]], np.ascontiguousarray(new[head, token])
            for f in range(len(source)):
                target[f] = source[f]


@kernel()
def _plan(slots: Array, starts: Array, ends: Array, tokens_per_group: int) -> tuple[Array, Array]:
    """The tasks of the two passes.

    Returns the groups, as ``shared_attention_for`` describes them, and the remainders: each token
    that has keys left to read alone, with the number that its group has read.
    """
    t = len(starts)
    groups, remainders = np.empty((t, 4), np.int64), np.empty((t, 2), np.int64)
    group_count = remainder_count = first = 0
    while first < t:
        last, shared = first, len(slots)
        while last - first + 1 < tokens_per_group and last + 1 < t:
            a, b = starts[last], starts[last + 1]
            if a != b:  # else both tokens are of one sequence, and the causal mask separates them
                common, length = 0, min(ends[last] - a, ends[last + 1] - b)
                while common < length and slots[a + common] == slots[b + common]:
                    common += 1
                if common < max(_MIN_SHARED_KEYS, _MIN_SHARED_FRACTION * length):
                    break
                shared = min(shared, common)
            last += 1
        shared = min(shared, ends[last] - starts[last]) if last > first else 0
        if shared > 0:
            for column, value in enumerate((first, last - first + 1, starts[last], shared)):
                groups[group_count, column] = value
            group_count += 1
        for token in range(first, last + 1):
            if starts[token] + shared < ends[token]:
                remainders[remainder_count, 0], remainders[remainder_count, 1] = token, shared
                remainder_count += 1
        first = last + 1
    return groups[:group_count], remainders[:remainder_count]


@cache
def _own_attention_for(d: int) -> Callable[..., None]:
    """The second pass, for one head size. As a constant, that lets the inner loops unroll."""

    @kernel(parallel=True, constants=(d,))
    def own_attention(  # type: ignore[no-untyped-def]
        q, keys, values, slots, starts, ends, remainders, out, max_scores, weight_sums, scale,
        softcap, window, workers,
    ):  # fmt: skip
        heads_per_key = q.shape[1] // len(keys)
        padded = window + 3  # keys go four at a time, and the spare ones get no weight
        for worker in numba.prange(workers):
            weights, order = np.empty((heads_per_key, padded), f32), np.empty(padded, u64)
            for task in range(np.int64(worker), len(keys) * len(remainders), workers):
                head, index = divmod(task, len(remainders))
                token, shared = remainders[index, 0], remainders[index, 1]
                k, v = keys[head], values[head]
                s = min(window, ends[token] - starts[token] - shared)
                first_head = head * heads_per_key
                first_query = token * q.shape[1] + first_head
                # Take one key from each quarter, as memory serves four long streams the fastest.
                quarter = s >> 2
                for j in range(s + 3):
                    key = (j & 3) * quarter + (j >> 2) if j < 4 * quarter else min(j, s - 1)
                    order[j] = slots[ends[token] - s + key]
                for j in range(0, s, 4):
                    four = order[j], order[j + 1], order[j + 2], order[j + 3]
                    for g in range(heads_per_key):
                        query = address(q, (first_query + g) * d)
                        score_four_keys(d, k, four, query, address(weights, g * padded + j))
                for g in range(first_head, first_head + heads_per_key):
                    highest = max_scores[token, g] if shared else MASKED
                    weight_sum = weight_sums[token, g] if shared else f32(0)
                    scores = weights[g - first_head]
                    earlier = _merged_softmax(scores, s, scale, softcap, highest, weight_sum)
                    for i in range(d):
                        out[token, g, i] = out[token, g, i] * earlier if shared else f32(0)
                for j in range(0, s, 4):
                    four = order[j], order[j + 1], order[j + 2], order[j + 3]
                    for g in range(heads_per_key):
                        target = address(out, (first_query + g) * d)
                        add_four_values(d, v, four, target, address(weights, g * padded + j))

    return own_attention


@numba.njit(inline="always", **OPTIONS)
def _merged_softmax(
    scores: Array, s: int, scale: f32, softcap: f32, earlier_highest: f32, earlier_sum: f32
) -> f32:
    """Turn ``scores[:s]`` into weights, in one softmax with the keys of the first pass.

    Returns the weight of all those earlier keys together.
    """
    for j in range(s):
        scores[j] *= scale
    if softcap:
        for j in range(s):
            scores[j] = np.tanh(scores[j] / softcap) * softcap
    highest, total = earlier_highest, f32(0)
    for j in range(s):
        highest = maximum(highest, scores[j])
    for j in range(s):
        scores[j] = exp(scores[j] - highest)
        total = accumulate(total, scores[j])
    earlier = earlier_sum * exp(earlier_highest - highest)
    normaliser = f32(1) / (total + earlier)
    for j in range(s):
        scores[j] *= normaliser
    scores[s] = scores[s + 1] = scores[s + 2] = 0
    return earlier * normaliser
