"""The small fp32 operations between matrix products, each in one pass over ``[..., e]``.

PyTorch takes several passes for each, and at decode sizes pays more to start one than to run it.
Each kernel has one loop over rows, so a row gets the same bits with any others.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import uint64 as u64
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollout.kernels.cpu.jit.compiler import Array, empty, kernel, use_torch_threads
from rollout.kernels.cpu.jit.primitives import accumulate, ceil_div, exp, row_of


def rms_norm(x: Tensor, weight: Tensor | Array, eps: float) -> Tensor:
    """``F.rms_norm`` over the last dimension, which is as long as ``weight``."""
    result, out = empty(*x.shape)
    use_torch_threads()
    rms_norm_into(_rows(x), weight_array(weight), f32(eps), out.reshape(-1, len(weight)))
    return result


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """``F.silu(gate) * up``, for equal shapes."""
    result, out = empty(*gate.shape)
    use_torch_threads()
    swiglu_into(_rows(gate), _rows(up), out.reshape(-1, out.shape[-1]))
    return result


def segment_sums(
    scores: Tensor, highest: Tensor, temperature: float, segment: int
) -> tuple[Tensor, Tensor]:
    """The twin of ``reference.sampling.segment_sums``."""
    b, v = scores.shape
    sums, sums_array = empty(b, math.ceil(v / segment))
    weighted_logs, weighted_logs_array = empty(b)
    use_torch_threads()
    inputs = _rows(scores.float()), _rows(highest), f32(temperature), segment
    _segment_sums(*inputs, sums_array, weighted_logs_array)
    return sums, weighted_logs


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
        dx, sums = x.new_empty(x.shape), x.new_zeros(use_torch_threads(), len(weight))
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
        use_torch_threads()
        _swiglu_backward(*map(_rows, (grad, *ctx.saved_tensors, *slopes)))
        return slopes


def weight_array(weight: Tensor | Array) -> Array:
    """A weight as an array.

    ``Tensor.numpy`` would fix the size of its storage for good, and FSDP2 frees a weight by
    resizing that.
    """
    return np.from_dlpack(weight.detach()) if isinstance(weight, Tensor) else weight


def _rows(x: Tensor) -> Array:
    """``[rows, e]``, in which a row's elements are neighbours."""
    rows = x.numpy(force=True).reshape(-1, x.shape[-1])
    return rows if rows.strides[1] == rows.itemsize else np.ascontiguousarray(rows)


# The signatures below make one compilation serve rows that lie any distance apart, such as the
# parts of a stacked product. The output may be the input.


@kernel("void(f4[:, :], f4[:], f4, f4[:, :])", parallel=True)
def rms_norm_into(x: Array, weight: Array, eps: f32, out: Array) -> None:
    """A row may be several times as long as ``weight``. Each part then has a norm of its own."""
    scale, size = np.ascontiguousarray(weight), len(weight)
    for i in numba.prange(len(x)):
        for start in range(0, x.shape[1], size):
            part, target, total = row_of(x, i)[start:], row_of(out, i)[start:], f32(0)
            for j in range(size):
                total = accumulate(total, part[j] * part[j])
            factor = f32(1) / np.sqrt(total / f32(size) + eps)
            for j in range(size):
                target[j] = part[j] * factor * scale[j]


@kernel("void(f4[:, :], f4[:, :], f4[:, :])", parallel=True)
def swiglu_into(gate: Array, up: Array, out: Array) -> None:
    for i in numba.prange(len(gate)):
        g, u, target = row_of(gate, i), row_of(up, i), row_of(out, i)
        for j in range(len(g)):
            small = exp(-abs(g[j]))
            target[j] = g[j] * (small if g[j] < 0 else f32(1)) / (f32(1) + small) * u[j]


@kernel("void(f4[:, :], f4[:, :], f4[:, :], b1, f4[:, :])", parallel=True)
def rotate_into(x: Array, cos: Array, sin: Array, is_interleaved: bool, out: Array) -> None:
    """``cos, sin [t, d]``. A feature is paired with its neighbour, or else across half the head."""
    half = u64(cos.shape[1] // 2)
    for i in numba.prange(len(x)):
        row, c, s = row_of(x, i).copy(), row_of(cos, i), row_of(sin, i)
        for head in range(0, len(row), len(c)):
            a, b = row[head:], row_of(out, i)[head:]
            if is_interleaved:
                for pair in range(len(c) // 2):
                    first, second = u64(2 * pair), u64(2 * pair + 1)
                    b[first] = a[first] * c[first] - a[second] * s[first]
                    b[second] = a[second] * c[second] + a[first] * s[second]
            else:
                for j in range(half):
                    b[j] = a[j] * c[j] - a[j + half] * s[j]
                for j in range(half):
                    b[j + half] = a[j + half] * c[j + half] + a[j] * s[j + half]


@kernel("void(f4[:, :], f4[:, :], f4, i8, f4[:, ::1], f4[::1])", parallel=True)
def _segment_sums(
    scores: Array, highest: Array, temperature: f32, segment: int, sums: Array, weighted_logs: Array
) -> None:
    for i in numba.prange(len(scores)):
        row, row_highest, row_logs = np.ascontiguousarray(scores[i]), highest[i, 0], np.float64(0)
        for index in range(sums.shape[1]):
            part, total, logs = row[index * segment : (index + 1) * segment], f32(0), f32(0)
            for j in range(len(part)):
                x = (part[j] - row_highest) / temperature
                weight = f32(0) if x < f32(-87) else exp(x)  # a ruled-out token has none at all
                total = accumulate(total, weight)
                logs = accumulate(logs, weight * (f32(0) if x < f32(-87) else x))
            sums[i, index] = total
            row_logs += logs
        weighted_logs[i] = row_logs


@kernel(parallel=True)
def _rms_norm_backward(
    grad: Array, x: Array, weight: Array, eps: f32, dx: Array, sums: Array
) -> None:
    """Each worker adds its rows' share of the weight's gradient to its own row of ``sums``."""
    scale, per_worker = np.ascontiguousarray(weight), ceil_div(len(x), len(sums))
    for worker in numba.prange(len(sums)):
        start, own = per_worker * worker, sums[worker]
        for i in range(start, min(start + per_worker, len(x))):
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


@kernel(parallel=True)
def _swiglu_backward(grad: Array, gate: Array, up: Array, dgate: Array, dup: Array) -> None:
    for i in numba.prange(len(gate)):
        d, g = np.ascontiguousarray(grad[i]), np.ascontiguousarray(gate[i])
        u = np.ascontiguousarray(up[i])
        for j in range(len(g)):
            small = exp(-abs(g[j]))
            sigmoid = (small if g[j] < 0 else f32(1)) / (f32(1) + small)
            dup[i, j] = d[j] * g[j] * sigmoid
            dgate[i, j] = d[j] * u[j] * sigmoid * (f32(1) + g[j] * (f32(1) - sigmoid))
