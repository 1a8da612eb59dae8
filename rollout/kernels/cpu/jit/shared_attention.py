"""Attention for groups of tokens that see the same keys: a prompt's, or those after one prefix.

A task is one key head of one group. It goes down the keys in chunks, with an online softmax.
"""

import numba
import numpy as np
from numpy import float32 as f32
from numpy import uint64 as u64

from rollout.kernels.cpu.jit import many_queries
from rollout.kernels.cpu.jit.calls import caller_of
from rollout.kernels.cpu.jit.compiler import OPTIONS, Array, kernel
from rollout.kernels.cpu.jit.many_queries import CHUNK, MASKED, Group
from rollout.kernels.cpu.jit.primitives import address, aligned, array_at, narrow, round_up

SIGNATURE = (  # that of ``own_attention`` too
    "void(f4[:, :, ::1], UniTuple(i8, 3), UniTuple(i8, 3), i8, i8[::1], i8[::1], i8[::1], "
    "i8[:, ::1], f4[:, :, ::1], f4[:, ::1], f4[:, ::1], f4, f4, i8, i8, UniTuple(i8, 3))"
)
_WIDEST = max(tile.lanes * tile.vectors for tile in many_queries.TILES.values())
_SPARE_ROWS = max(tile.rows for tile in many_queries.TILES.values())
_attend_chunk = caller_of(many_queries.SIGNATURE)


@numba.njit(**OPTIONS)
def _new_group(d: int) -> Group:
    return Group(
        positions=np.empty(_WIDEST, np.int64),
        queries=aligned(d * _WIDEST),
        highest=aligned(_WIDEST),
        weight_sums=aligned(_WIDEST),
        sums=aligned((d + _SPARE_ROWS) * _WIDEST),
        rescale=aligned(_WIDEST),
        scores=aligned(CHUNK * _WIDEST),
        copies=aligned(CHUNK * d + _SPARE_ROWS),
        offsets=np.empty(CHUNK, np.int64),
    )


@numba.njit(**OPTIONS)
def _begin(group: Group, w: int, q: Array, lengths: Array, in_pairs: int) -> None:
    """Give each query of ``q [tokens, heads, d]`` a column. Spare columns repeat the last."""
    tokens, heads, d = q.shape
    floats, halves = group.queries, array_at(address(group.queries, 0), d * w, np.uint16)
    for i in range(w):
        token, head = divmod(min(i, tokens * heads - 1), heads)
        group.positions[i], group.highest[i], group.weight_sums[i] = lengths[token] - 1, MASKED, 0
        query = q[token, head]
        for f in range(d):
            if in_pairs:
                halves[u64((f >> 1) * 2 * w + 2 * i + (f & 1))] = narrow(query[u64(f)])
            else:
                floats[u64(f * w + i)] = query[u64(f)]
    group.sums[: (d + _SPARE_ROWS) * w] = 0


@numba.njit(**OPTIONS)
def _end(group: Group, w: int, out: Array, max_scores: Array, weight_sums: Array) -> None:
    """Write the columns back, to ``out [tokens, heads, d]`` and two ``[tokens, heads]``."""
    tokens, heads, d = out.shape
    sums = group.sums
    for i in range(tokens * heads):
        token, head = divmod(i, heads)
        max_scores[token, head], weight_sums[token, head] = group.highest[i], group.weight_sums[i]
        result = out[token, head]
        normaliser = f32(1) / group.weight_sums[i] if group.weight_sums[i] else f32(0)
        for f in range(d):
            result[u64(f)] = sums[u64(f * w + i)] * normaliser


@numba.njit(**OPTIONS)
def _attend(group, task, inputs, outputs, rules, chunk_kernel):  # type: ignore[no-untyped-def]
    """One task. The tuples hold the arguments of ``shared_attention``, in their order."""
    q, keys, values, kv, slots, starts, ends, groups = inputs
    (out, max_scores, weight_sums), (scale, softcap, window) = outputs, rules
    code, lanes, in_pairs = chunk_kernel
    # Head by head, so that keys which several groups read stay in the processor's cache.
    head, index = divmod(task, len(groups))
    first_token, size, start, count = groups[index]
    heads_per_key, d = q.shape[1] // kv, q.shape[2]
    tokens = slice(first_token, first_token + size)
    heads = slice(head * heads_per_key, (head + 1) * heads_per_key)
    w, shared = round_up(size * heads_per_key, lanes), slots[start : start + count]
    pools = (keys[0] + head * keys[1], d, keys[2]), (values[0] + head * values[1], d, values[2])

    _begin(group, w, q[tokens, heads], ends[tokens] - starts[tokens], in_pairs)
    for first in range(max(group.positions[:w].min() - window + 1, 0), count, CHUNK):
        chunks = shared[first : first + CHUNK], shared[first + CHUNK : first + 2 * CHUNK]
        _attend_chunk(code, (group, w, *pools, *chunks, first, scale, softcap, window))
    _end(group, w, out[tokens, heads], max_scores[tokens, heads], weight_sums[tokens, heads])


@kernel(SIGNATURE, parallel=True)
def shared_attention(  # type: ignore[no-untyped-def]
    q, keys, values, kv, slots, starts, ends, groups, out, max_scores, weight_sums, scale,
    softcap, window, workers, chunk_kernel,
):  # fmt: skip
    """For each group's tokens, set ``out [t, h, d]`` to the attention over their shared slots.

    Args:
        keys, values: Pools: an address, the bytes from one head to the next, and the itemsize.
        groups: A line has a first token, a number of tokens, and where their shared slots start
            and how many there are.
        max_scores, weight_sums: ``[t, h]``. They are set too, for the pass that reads the rest.
        chunk_kernel: The address of one from ``attend_chunk_for``, its lanes, and its ``in_pairs``.
    """
    for worker in numba.prange(workers):
        group = _new_group(q.shape[2])
        inputs = q, keys, values, kv, slots, starts, ends, groups
        outputs, rules = (out, max_scores, weight_sums), (scale, softcap, window)
        for task in range(np.int64(worker), kv * len(groups), workers):
            _attend(group, task, inputs, outputs, rules, chunk_kernel)
