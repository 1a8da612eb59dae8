"""Attention for the keys that a token reads alone, merged with what its group has read."""

import numba
import numpy as np
from numpy import float32 as f32

from rollout.kernels.cpu.jit import shared_attention, single_query
from rollout.kernels.cpu.jit.calls import caller_of
from rollout.kernels.cpu.jit.compiler import OPTIONS, Array, kernel
from rollout.kernels.cpu.jit.many_queries import MASKED
from rollout.kernels.cpu.jit.primitives import (
    accumulate,
    address,
    aligned,
    array_at,
    exp,
    maximum,
    round_up,
)

_SCORES_STEP = 16  # a token's scores are padded to a multiple of it, so that no loop is scalar
_call_loop = caller_of(single_query.SIGNATURE)


@numba.njit(inline="always")
def _own_slots(slots, starts, ends, remainder, window):  # type: ignore[no-untyped-def]
    """The address and the number of the slots that a token reads alone."""
    token, shared = remainder[0], remainder[1]
    count = min(window, ends[token] - starts[token] - shared)
    return address(slots, ends[token] - count), count


@numba.njit(**OPTIONS)
def _merged_softmax(
    scores: Array, count: int, scale: f32, softcap: f32, earlier_highest: f32, earlier_sum: f32
) -> tuple[f32, f32]:
    """Turn ``scores[:count]`` into weights, in one softmax with the keys of the first pass.

    Returns the weight of all those earlier keys together, and the sum of all the weights.
    """
    padded = round_up(count, _SCORES_STEP)
    for j in range(padded):
        scores[j] *= scale
    if softcap:
        for j in range(count):
            scores[j] = np.tanh(scores[j] / softcap) * softcap
    for j in range(count, padded):
        scores[j] = MASKED
    highest, total = earlier_highest, f32(0)
    for j in range(padded):
        highest = maximum(highest, scores[j])
    for j in range(padded):
        scores[j] = exp(scores[j] - highest)
        total = accumulate(total, scores[j])
    earlier = earlier_sum * exp(earlier_highest - highest)
    return earlier, total + earlier


@kernel(shared_attention.SIGNATURE, parallel=True)
def own_attention(  # type: ignore[no-untyped-def]
    q, keys, values, kv, slots, starts, ends, remainders, out, max_scores, weight_sums, scale,
    softcap, window, workers, loops,
):  # fmt: skip
    """A task is one key head of one token. The arguments are those of ``shared_attention``.

    A line of ``remainders`` has a token, and the number of its keys that its group has read.
    ``loops`` has the addresses of the two in ``single_query``, and their number of heads.
    """
    h, d = q.shape[1:]
    heads_per_key, tasks, stride = h // kv, kv * len(remainders), round_up(window, _SCORES_STEP)
    for worker in numba.prange(workers):
        score_keys, sum_values, at_once = loops
        scores, sums = aligned(at_once * stride), aligned(at_once * d)
        earlier, totals = aligned(at_once), aligned(at_once)
        scores[:] = 0  # the padding is multiplied too, which some bit patterns slow down
        for task in range(np.int64(worker), tasks, workers):
            head, index = divmod(task, len(remainders))
            token, shared = remainders[index, 0], remainders[index, 1]
            numbers, count = _own_slots(slots, starts, ends, remainders[index], window)
            own_keys = keys[0] + head * keys[1], numbers, count
            own_values = values[0] + head * values[1], numbers, count
            next_head, index = divmod(min(task + workers, tasks - 1), len(remainders))
            next_numbers, next_count = _own_slots(slots, starts, ends, remainders[index], window)
            next_keys = keys[0] + next_head * keys[1], next_numbers, next_count
            for done in range(0, heads_per_key, at_once):
                start = min(done, heads_per_key - at_once)  # the last call overlaps the one before
                first, weights = head * heads_per_key + start, address(scores, 0)
                queries = address(q, (token * h + first) * d)
                _call_loop(score_keys, (own_keys, own_values, queries, weights, stride))
                for g in range(at_once):
                    highest = max_scores[token, first + g] if shared else MASKED
                    weight_sum = weight_sums[token, first + g] if shared else f32(0)
                    row = array_at(address(scores, g * stride), stride, f32)
                    earlier[g], totals[g] = _merged_softmax(
                        row, count, scale, softcap, highest, weight_sum
                    )
                _call_loop(sum_values, (own_values, next_keys, address(sums, 0), weights, stride))
                for g in range(done - start, at_once):
                    own, result = array_at(address(sums, g * d), d, f32), out[token, first + g]
                    weight, normaliser = earlier[g], f32(1) / totals[g]
                    for f in range(d):
                        result[f] = (
                            own[f] + (result[f] * weight if shared else f32(0))
                        ) * normaliser
