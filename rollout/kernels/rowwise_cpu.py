"""The small fp32 operations between matrix products, each in one pass over ``[..., e]``.

PyTorch takes several passes for each, and at decode sizes pays more to start one than to run it.
"""

import numba
import numpy as np
from numpy import float32 as f32
from torch import Tensor

from rollout.kernels.jit import OPTIONS, Array, exp, share_threads


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """``F.rms_norm`` over the last dimension, which is as long as ``weight``."""
    out = x.new_empty(x.shape)
    share_threads()
    _rms_norm(_rows(x), weight.numpy(force=True), f32(eps), _rows(out))
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """``F.silu(gate) * up``, for equal shapes."""
    out = gate.new_empty(gate.shape)
    share_threads()
    _swiglu(_rows(gate), _rows(up), _rows(out))
    return out


def _rows(x: Tensor) -> Array:
    return x.numpy(force=True).reshape(-1, x.shape[-1])


# The signatures make one compilation serve any strides, such as those of a fused product's parts.
@numba.njit("void(f4[:, :], f4[:], f4, f4[:, ::1])", parallel=True, cache=True, **OPTIONS)
def _rms_norm(x: Array, weight: Array, eps: f32, out: Array) -> None:
    scale = np.ascontiguousarray(weight)
    for i in numba.prange(len(x)):
        row, total = np.ascontiguousarray(x[i]), f32(0)
        for j in range(len(row)):
            total += row[j] * row[j]
        factor = f32(1) / np.sqrt(total / f32(len(row)) + eps)
        for j in range(len(row)):
            out[i, j] = row[j] * factor * scale[j]


@numba.njit("void(f4[:, :], f4[:, :], f4[:, ::1])", parallel=True, cache=True, **OPTIONS)
def _swiglu(gate: Array, up: Array, out: Array) -> None:
    for i in numba.prange(len(gate)):
        g, u = np.ascontiguousarray(gate[i]), np.ascontiguousarray(up[i])
        for j in range(len(g)):
            small = exp(-abs(g[j]))
            out[i, j] = g[j] * (small if g[j] < 0 else f32(1)) / (f32(1) + small) * u[j]
