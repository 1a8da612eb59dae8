"""The kernels of ``cpu/mixers.py``: one decode step of a layer that keeps a state, in place."""

import numba
import numpy as np
from numpy import float32 as f32

from rollout.kernels.cpu.jit.compiler import Array, kernel


@kernel(
    "void(f4[:, ::1], f4[:, ::1], f4[:, ::1], f4[:], f4[:], f4[:, :, ::1], f4[:, ::1])",
    parallel=True,
)
def gated_delta_step(
    query: Array, key: Array, value: Array, decay: Array, beta: Array, states: Array, out: Array
) -> None:
    """A head's state is read twice, and fits in the cache between the two."""
    for head in numba.prange(len(states)):
        state, target, factor = states[head], out[head], decay[head]
        change = np.zeros(len(target), f32)
        for i in range(len(state)):
            line, weight = state[i], key[head, i]
            for j in range(len(change)):
                change[j] += line[j] * weight
        for j in range(len(change)):
            change[j] = (value[head, j] - change[j] * factor) * beta[head]
            target[j] = 0
        for i in range(len(state)):
            line, weight, wanted = state[i], key[head, i], query[head, i]
            for j in range(len(change)):
                line[j] = line[j] * factor + change[j] * weight
            for j in range(len(change)):
                target[j] += line[j] * wanted


@kernel("void(f4[:, ::1], f4[:, :, ::1], f4[:, ::1], f4[:, ::1])", parallel=True)
def convolution_step(hidden: Array, states: Array, weight: Array, out: Array) -> None:
    last = weight.shape[1] - 1
    for row in numba.prange(len(states)):
        state = states[row]
        for channel in range(len(weight)):
            total = hidden[row, channel] * weight[channel, last]
            for place in range(last):
                state[channel, place] = state[channel, place + 1]
                total += state[channel, place] * weight[channel, place]
            state[channel, last], out[row, channel] = hidden[row, channel], total
