"""The small fp32 operations between matrix products, each in one pass over ``[..., e]``.

PyTorch takes several passes for each, and at decode sizes pays more to start one than to run it.
"""

from typing import Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import uint64 as u64
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollout.kernels.cpu.jit.compiler import (
    OPTIONS,
    Array,
    accumulate,
    empty,
    exp,
    share_threads,
    threaded,
)

_SMALL = 2**14


def rms_norm(x: Tensor, weight: Tensor | Array, eps: float) -> Tensor:
    """``F.rms_norm`` over the last dimension, which is as long as ``weight``."""
    result, out = empty(*x.shape)
    rms_norm_into(_rows(x), weight_array(weight), f32(eps), out.reshape(-1, len(weight)))
    return result


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """``F.silu(gate) * up``, for equal shapes."""
    result, out = empty(*gate.shape)
    swiglu_into(_rows(gate), _rows(up), out.reshape(-1, out.shape[-1]))
    return result


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """``x * cos + rotate_half(x) * sin``, from ``[1, t, h * d]`` to ``[1, h, t, d]``."""
    turns, rows = _rows(cos), _rows(x)
    _, out = empty(*rows.shape)
    rotate_into(rows, turns, _rows(sin), out)
    return torch.from_numpy(out.reshape(1, len(rows), -1, turns.shape[1]).transpose(0, 2, 1, 3))


def rms_norm_into(x: Array, weight: Array, eps: f32, out: Array) -> None:
    _rms_norm(x, weight, eps, out, _is_large(out))


def swiglu_into(gate: Array, up: Array, out: Array) -> None:
    _swiglu(gate, up, out, _is_large(out))


def rotate_into(x: Array, cos: Array, sin: Array, out: Array) -> None:
    _rotate(x, cos, sin, out, _is_large(out))


def block_sums(
    scores: Tensor, top: Tensor, temperature: float, block: int
) -> tuple[Tensor, Tensor]:
    """Of the weights ``exp((scores - top) / temperature)``: by block, and each times its log."""
    b, v = scores.shape
    (sums, own_sums), (moment, own_moment) = empty(b, -(-v // block)), empty(b)
    share_threads()
    _block_sums(_rows(scores), _rows(top), f32(temperature), block, own_sums, own_moment)
    return sums, moment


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
        scale = weight_array(weight)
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


def weight_array(weight: Tensor | Array) -> Array:
    """``Tensor.numpy`` would fix the storage's size for good, and FSDP2 frees a weight by that."""
    return np.from_dlpack(weight.detach()) if isinstance(weight, Tensor) else weight


def _is_large(out: Array) -> bool:
    """Whether it repays waking the other threads."""
    return out.size > _SMALL and share_threads() > 1


def _rows(x: Tensor) -> Array:
    return x.numpy(force=True).reshape(-1, x.shape[-1])


@numba.njit(inline="always", **OPTIONS)
def _rms_norm_row(row: Array, scale: Array, eps: f32, out: Array) -> None:
    total = f32(0)
    for j in range(len(row)):
        total = accumulate(total, row[j] * row[j])
    factor = f32(1) / np.sqrt(total / f32(len(row)) + eps)
    for j in range(len(row)):
        out[j] = row[j] * factor * scale[j]


@numba.njit(inline="always", **OPTIONS)
def _swiglu_row(g: Array, u: Array, out: Array) -> None:
    for j in range(len(g)):
        small = exp(-abs(g[j]))
        out[j] = g[j] * (small if g[j] < 0 else f32(1)) / (f32(1) + small) * u[j]


@numba.njit(inline="always", **OPTIONS)
def _rotate_row(row: Array, cos: Array, sin: Array, out: Array) -> None:
    half = u64(len(cos) // 2)
    for head in range(0, len(row), len(cos)):
        x, y = row[head:], out[head:]
        for j in range(half):
            y[j] = x[j] * cos[j] - x[j + half] * sin[j]
            y[j + half] = x[j + half] * cos[j + half] + x[j] * sin[j + half]


def _kernel(arguments: str) -> Any:
    """A signature makes one compilation serve any strides, such as a fused product's parts'."""
    return lambda kernel: threaded(kernel, f"void({arguments})")


@_kernel("f4[:, :], f4[:], f4, f4[:, ::1], b1")
def _rms_norm(x: Array, weight: Array, eps: f32, out: Array, is_large: bool) -> None:
    scale = np.ascontiguousarray(weight)
    if is_large:
        for i in numba.prange(len(x)):
            _rms_norm_row(np.ascontiguousarray(x[i]), scale, eps, out[i])
    for i in range(0 if is_large else len(x)):
        _rms_norm_row(np.ascontiguousarray(x[i]), scale, eps, out[i])


@_kernel("f4[:, :], f4[:, :], f4[:, ::1], b1")
def _swiglu(gate: Array, up: Array, out: Array, is_large: bool) -> None:
    if is_large:
        for i in numba.prange(len(gate)):
            _swiglu_row(np.ascontiguousarray(gate[i]), np.ascontiguousarray(up[i]), out[i])
    for i in range(0 if is_large else len(gate)):
        _swiglu_row(np.ascontiguousarray(gate[i]), np.ascontiguousarray(up[i]), out[i])


@_kernel("f4[:, :], f4[:, :], f4[:, :], f4[:, ::1], b1")
def _rotate(x: Array, cos: Array, sin: Array, out: Array, is_large: bool) -> None:
    c, s = np.ascontiguousarray(cos), np.ascontiguousarray(sin)
    if is_large:
        for i in numba.prange(len(x)):
            _rotate_row(np.ascontiguousarray(x[i]), c[i], s[i], out[i])
    for i in range(0 if is_large else len(x)):
        _rotate_row(np.ascontiguousarray(x[i]), c[i], s[i], out[i])


@_kernel("f4[:, :], f4[:, :], f4, i8, f4[:, ::1], f4[::1]")
def _block_sums(
    scores: Array, top: Array, temperature: f32, block: int, sums: Array, moment: Array
) -> None:
    for i in numba.prange(len(scores)):
        row, highest, whole = np.ascontiguousarray(scores[i]), top[i, 0], np.float64(0)
        for index in range(sums.shape[1]):
            part, total, own = row[index * block : (index + 1) * block], f32(0), f32(0)
            for j in range(len(part)):
                x = (part[j] - highest) / temperature
                weight = f32(0) if x < f32(-87) else exp(x)  # a ruled-out token has none at all
                total = accumulate(total, weight)
                own = accumulate(own, weight * (f32(0) if x < f32(-87) else x))
            sums[i, index] = total
            whole += own
        moment[i] = whole


@threaded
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
                squares = accumulate(squares, row[j] * row[j])
                along = accumulate(along, row[j] * g[j] * scale[j])
            factor = f32(1) / np.sqrt(squares / f32(len(row)) + eps)
            along *= factor * factor / f32(len(row))
            for j in range(len(row)):
                out[j] = (g[j] * scale[j] - row[j] * along) * factor
                own[j] += g[j] * row[j] * factor


@threaded
def _swiglu_backward(grad: Array, gate: Array, up: Array, dgate: Array, dup: Array) -> None:
    for i in numba.prange(len(gate)):
        d, g = np.ascontiguousarray(grad[i]), np.ascontiguousarray(gate[i])
        u = np.ascontiguousarray(up[i])
        for j in range(len(g)):
            small = exp(-abs(g[j]))
            sigmoid = (small if g[j] < 0 else f32(1)) / (f32(1) + small)
            dup[i, j] = d[j] * g[j] * sigmoid
            dgate[i, j] = d[j] * u[j] * sigmoid * (f32(1) + g[j] * (f32(1) - sigmoid))
