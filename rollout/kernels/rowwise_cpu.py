"""The small fp32 operations between matrix products, each in one pass over ``[..., e]``.

PyTorch takes several passes for each, and at decode sizes pays more to start one than to run it.
"""

from typing import Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollout.kernels.jit import OPTIONS, Array, exp, share_threads


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """``F.rms_norm`` over the last dimension, which is as long as ``weight``."""
    out = x.new_empty(x.shape)
    share_threads()
    _rms_norm(_rows(x), _array(weight), f32(eps), _rows(out))
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """``F.silu(gate) * up``, for equal shapes."""
    out = gate.new_empty(gate.shape)
    share_threads()
    _swiglu(_rows(gate), _rows(up), _rows(out))
    return out


class RMSNorm(torch.autograd.Function):
    """``F.rms_norm`` over the last dimension in fp32. It keeps only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return rms_norm(x, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        dx, sums = x.new_empty(x.shape), x.new_zeros(share_threads(), len(weight))
        scale = _array(weight)
        _rms_norm_backward(_rows(grad), _rows(x), scale, f32(ctx.eps), _rows(dx), _rows(sums))
        return dx, sums.sum(0), None


class SwiGLU(torch.autograd.Function):
    """``F.silu(gate) * up`` in fp32. It keeps only its inputs."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return swiglu(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        slopes = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
        share_threads()
        _swiglu_backward(*map(_rows, (grad, *ctx.saved_tensors, *slopes)))
        return slopes


def _array(weight: Tensor) -> Array:
    """``Tensor.numpy`` would fix the storage's size for good, and FSDP2 frees a weight by that."""
    return np.from_dlpack(weight.detach())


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


@numba.njit(parallel=True, cache=True, **OPTIONS)
def _rms_norm_backward(
    grad: Array, x: Array, weight: Array, eps: f32, dx: Array, sums: Array
) -> None:
    """Each worker adds its rows' share of the weight's gradient to its own row of ``sums``."""
    scale, share = np.ascontiguousarray(weight), -(-len(x) // len(sums))
    for worker in numba.prange(len(sums)):
        start, own = share * worker, sums[worker]
        for i in range(start, min(start + share, len(x))):
            row, g, out = np.ascontiguousarray(x[i]), np.ascontiguousarray(grad[i]), dx[i]
            squares, along = f32(0), f32(0)
            for j in range(len(row)):
                squares += row[j] * row[j]
                along += row[j] * g[j] * scale[j]
            factor = f32(1) / np.sqrt(squares / f32(len(row)) + eps)
            along *= factor * factor / f32(len(row))
            for j in range(len(row)):
                out[j] = (g[j] * scale[j] - row[j] * along) * factor
                own[j] += g[j] * row[j] * factor


@numba.njit(parallel=True, cache=True, **OPTIONS)
def _swiglu_backward(grad: Array, gate: Array, up: Array, dgate: Array, dup: Array) -> None:
    for i in numba.prange(len(gate)):
        d, g = np.ascontiguousarray(grad[i]), np.ascontiguousarray(gate[i])
        u = np.ascontiguousarray(up[i])
        for j in range(len(g)):
            small = exp(-abs(g[j]))
            sigmoid = (small if g[j] < 0 else f32(1)) / (f32(1) + small)
            dup[i, j] = d[j] * g[j] * sigmoid
            dgate[i, j] = d[j] * u[j] * sigmoid * (f32(1) + g[j] * (f32(1) - sigmoid))
