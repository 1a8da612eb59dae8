"""Paged attention for fp32 and bf16 on a CPU, reading the cache where it lies.

PyTorch can attend to scattered slots only by copying them first, which costs several times the
attention itself. This takes two passes instead. Neighbouring tokens that see the same keys form a
group, and read those together in ``shared_attention``. Each token then reads the rest of its keys
alone in ``own_attention``, which merges the two softmaxes. All sums are fp32.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from rollout.kernels.block_table import BlockTable
from rollout.kernels.cpu.jit import many_queries, single_query
from rollout.kernels.cpu.jit.calls import code_address, hold, linked
from rollout.kernels.cpu.jit.compiler import Array, kernel, use_torch_threads
from rollout.kernels.cpu.jit.own_attention import own_attention
from rollout.kernels.cpu.jit.primitives import array_at, read_floats, write_floats
from rollout.kernels.cpu.jit.shared_attention import shared_attention
from rollout.kernels.cpu.jit.tiles import Tile, multiplies_pairs
from rollout.models.attention import AttentionSpec

# Two sequences form a group if they share this many keys, and this fraction of what each sees.
_MIN_SHARED_KEYS, _MIN_SHARED_FRACTION = 16, 0.25

# A tensor ``[heads, t, d]`` whose features are neighbours: its address, and the bytes from one head
# to the next and from one token to the next.
Heads = tuple[int, int, int]
Pool = tuple[int, int, int]  # as ``shared_attention`` takes it
_NO_HEADS: Heads = (0, 0, 0)


class _Plan(NamedTuple):
    """All that the layers of one forward have in common."""

    slots: Array  # these three are the block table's
    starts: Array
    ends: Array
    groups: Array  # these two are the passes' tasks
    remainders: Array
    queries: Array  # [t, h, d], in fp32
    sums: Array  # [t, h, d], the output in fp32
    max_scores: Array  # [t, h]. The first pass leaves these two for the second
    weight_sums: Array
    kv: int
    chunk_kernel: tuple[int, int, int]  # as ``shared_attention`` takes it
    loops: tuple[int, int, int]  # the addresses of the two loops, and their heads at once


class PagedAttention:
    """Attention for one forward's ``table``. The groups are planned once, for all layers."""

    def __init__(
        self, table: BlockTable, h: int, kv: int, d: int, dtype: torch.dtype, tile: Tile | None
    ) -> None:
        """Without a ``tile`` there are no groups, so a token's sums depend on its keys alone."""
        slots, starts, ends = table.slots.numpy(), table.starts.numpy(), table.ends.numpy()
        t, heads_per_key = len(starts), h // kv
        chunk_kernel, fewest, most = (0, 0, 0), 1, 1
        if tile:
            in_pairs = int(multiplies_pairs(tile, dtype) and d % 2 == 0)
            code = code_address(many_queries.attend_chunk_for(*tile, in_pairs))
            chunk_kernel = code, tile.lanes, in_pairs
            fewest, most = tile.lanes // heads_per_key, tile.lanes * tile.vectors // heads_per_key
        groups, remainders = _plan(slots, starts, ends, fewest, most)
        calls = math.ceil(heads_per_key / single_query.MAX_HEADS)
        heads_at_once = math.ceil(heads_per_key / calls)
        score_keys, sum_values = single_query.loops_for(d, heads_at_once, dtype.itemsize)
        plan = _Plan(
            slots=slots,
            starts=starts,
            ends=ends,
            groups=groups,
            remainders=remainders,
            queries=np.empty((t, h, d), f32),
            sums=np.empty((t, h, d), f32),
            max_scores=np.empty((t, h), f32),
            weight_sums=np.empty((t, h), f32),
            kv=kv,
            chunk_kernel=chunk_kernel,
            loops=(code_address(score_keys), code_address(sum_values), heads_at_once),
        )
        self._plan = hold(plan)
        self._longest, self._itemsize = table.longest, dtype.itemsize
        self._like_result = torch.empty(t, h, d, dtype=dtype, device="cpu")

    def __call__(
        self, spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, *new: Tensor
    ) -> Tensor:
        """``q [h, t, d]`` over the contiguous pools ``[kv, slots, d]``. Returns ``[t, h, d]``.

        ``new`` is nothing, or ``k, v [kv, t, d]``, which are first stored in the tokens' own slots.
        """
        inputs = [x if x.stride(2) == 1 else x.contiguous() for x in (q, *new)]
        heads = (*map(self._heads, inputs), _NO_HEADS, _NO_HEADS)[:3]
        window = min(self._longest, spec.window or self._longest)
        settings = float(spec.scale), float(spec.softcap or 0), window, use_torch_threads()
        pools, result = (self._pool(keys), self._pool(values)), torch.empty_like(self._like_result)
        _attend(self._plan, *heads, *pools, result.data_ptr(), *settings)
        return result

    def _heads(self, x: Tensor) -> Heads:
        head_stride, token_stride, _ = x.stride()
        return x.data_ptr(), head_stride * self._itemsize, token_stride * self._itemsize

    def _pool(self, x: Tensor) -> Pool:
        return x.data_ptr(), x.stride(0) * self._itemsize, self._itemsize


@kernel()
def _plan(slots: Array, starts: Array, ends: Array, fewest: int, most: int) -> tuple[Array, Array]:
    """The tasks of the two passes. A group of the ``fewest`` tokens fills a vector.

    Returns the groups, as ``shared_attention`` describes them, and the remainders: each token
    that has keys left to read alone, with the number that its group has read.
    """
    t = len(starts)
    groups, remainders = np.empty((t, 4), np.int64), np.empty((t, 2), np.int64)
    group_count = remainder_count = first = 0
    while first < t:
        last, shared = first, len(slots)
        while last - first + 1 < most and last + 1 < t:
            a, b = starts[last], starts[last + 1]
            if a != b:  # else both tokens are of one sequence, and the causal mask separates them
                common, length = 0, min(ends[last] - a, ends[last + 1] - b)
                while common < length and slots[a + common] == slots[b + common]:
                    common += 1
                if common < max(_MIN_SHARED_KEYS, _MIN_SHARED_FRACTION * length):
                    break
                loses = min(shared, ends[last] - a) - common  # keys that the group would not share
                if last - first + 1 >= max(fewest, 2) and loses >= _MIN_SHARED_KEYS:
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


@numba.njit
def _store(new: Heads, head: int, token: int, pool: Pool, slot: int, d: int) -> None:
    size = d * pool[2]  # in bytes
    source = array_at(new[0] + head * new[1] + token * new[2], size // 2, np.uint16)
    target = array_at(pool[0] + head * pool[1] + slot * size, size // 2, np.uint16)
    for i in range(len(source)):
        target[i] = source[i]


@kernel(
    "void(i8[::1], i8[::1], i8, UniTuple(i8, 3), UniTuple(i8, 3), UniTuple(i8, 3), "
    "UniTuple(i8, 3), UniTuple(i8, 3), f4[:, :, ::1])",
    parallel=True,
)
def _take_inputs(  # type: ignore[no-untyped-def]
    slots, ends, kv, q, k, v, keys, values, queries
):
    """Copy ``q`` to ``queries``. Store ``k`` and ``v`` too, unless their addresses are 0."""
    t, h, d = queries.shape
    itemsize = keys[2]
    for index in numba.prange(t):
        token = np.int64(index)
        for head in range(h):
            read_floats(q[0] + head * q[1] + token * q[2], itemsize, queries[token, head])
        slot = slots[ends[token] - 1]
        for head in range(kv if k[0] else 0):
            _store(k, head, token, keys, slot, d)
            _store(v, head, token, values, slot, d)


_call_take_inputs = linked(_take_inputs)
_call_shared, _call_own = linked(shared_attention), linked(own_attention)


@kernel(calls_parallel=True)
def _attend(  # type: ignore[no-untyped-def]
    held_plan, q, k, v, keys, values, result, scale, softcap, window, workers
):
    plan = held_plan.value
    _call_take_inputs((plan.slots, plan.ends, plan.kv, q, k, v, keys, values, plan.queries))
    inputs = plan.queries, keys, values, plan.kv, plan.slots, plan.starts, plan.ends
    state = plan.sums, plan.max_scores, plan.weight_sums, f32(scale), f32(softcap), window, workers
    if len(plan.groups):
        _call_shared((*inputs, plan.groups, *state, plan.chunk_kernel))
    if len(plan.remainders):
        _call_own((*inputs, plan.remainders, *state, plan.loops))
    write_floats(plan.sums.ravel(), result, keys[2])
