"""Decode attention for fp32 on a CPU, reading the cache where it lies.

PyTorch can only attend to scattered slots by copying them first, which costs several times the
attention itself.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from rollout.kernels.attention import AttentionSpec
from rollout.kernels.jit import OPTIONS, exp, prefetch, share_threads

if TYPE_CHECKING:
    from rollout.kernels.ragged import SlotTable


def in_place_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: "SlotTable"
) -> Tensor:
    """``q [b, h, d]`` over the pools ``keys, values [kv, slots, d]``. Returns ``[b, h, d]``."""
    out = torch.empty(q.shape, dtype=q.dtype)
    workers = share_threads()
    arrays = (q.contiguous(), keys, values, table.slots, table.starts, table.ends, out)
    window = min(table.longest, spec.window or table.longest)
    _kernel(q.shape[2])(
        *(x.numpy() for x in arrays), f32(spec.scale), f32(spec.softcap or 0), window, workers
    )
    return out


@numba.njit(**OPTIONS)
def _softmax(scores: Any, softcap: Any) -> None:
    if softcap:
        for j in range(len(scores)):
            scores[j] = np.tanh(scores[j] / softcap) * softcap
    top, total = scores[0], f32(0)
    for j in range(len(scores)):
        top = scores[j] if scores[j] > top else top
    for j in range(len(scores)):
        scores[j] = exp(scores[j] - top)
        total += scores[j]
    share = f32(1) / total
    for j in range(len(scores)):
        scores[j] *= share


@cache
def _kernel(d: int) -> Callable[..., None]:
    """The kernel for one head size. As a constant, it lets the inner loops unroll."""

    @numba.njit(parallel=True, cache=True, **OPTIONS)
    def kernel(  # type: ignore[no-untyped-def]
        q, keys, values, slots, starts, ends, out, scale, softcap, window, workers
    ):
        b, group = len(q), q.shape[1] // len(keys)
        for worker in numba.prange(workers):
            weights = np.empty((group, window + 3), f32)
            own = np.empty(window + 3, np.uint64)
            # Head by head, so that a prefix that rows share stays in the processor's cache.
            for task in range(np.int64(worker), len(keys) * b, workers):
                head, row = divmod(task, b)
                next_head, next_row = divmod(task + workers, b)
                next_first = max(starts[next_row], ends[next_row] - window)
                k, v = keys[head], values[head]
                s = min(window, ends[row] - starts[row])
                for j in range(s + 3):  # four keys go at once; the spare ones get no weight
                    own[j] = slots[ends[row] - s + min(j, s - 1)]
                for j in range(0, s, 4):
                    j0, j1, j2, j3 = own[j], own[j + 1], own[j + 2], own[j + 3]
                    for i in range(0, d, 16):  # the values arrive while the keys are read
                        for slot in (j0, j1, j2, j3):
                            prefetch(v, np.int64(slot) * d + i)
                    for g in range(group):
                        s0 = s1 = s2 = s3 = f32(0)
                        for i in range(d):
                            x = q[row, head * group + g, i]
                            s0 += x * k[j0, i]
                            s1 += x * k[j1, i]
                            s2 += x * k[j2, i]
                            s3 += x * k[j3, i]
                        weights[g, j], weights[g, j + 1] = s0 * scale, s1 * scale
                        weights[g, j + 2], weights[g, j + 3] = s2 * scale, s3 * scale
                for g in range(group):
                    _softmax(weights[g, :s], softcap)
                    weights[g, s : s + 3] = 0
                    out[row, head * group + g] = 0
                for j in range(0, s, 4):
                    j0, j1, j2, j3 = own[j], own[j + 1], own[j + 2], own[j + 3]
                    for entry in range(next_first + j, min(next_first + j + 4, ends[next_row])):
                        for i in range(0, d, 16):  # and the next task's keys while the values are
                            prefetch(keys, (next_head * keys.shape[1] + slots[entry]) * d + i)
                    for g in range(group):
                        w0, w1 = weights[g, j], weights[g, j + 1]
                        w2, w3 = weights[g, j + 2], weights[g, j + 3]
                        for i in range(d):
                            out[row, head * group + g, i] += (
                                w0 * v[j0, i] + w1 * v[j1, i] + w2 * v[j2, i] + w3 * v[j3, i]
                            )

    return kernel
