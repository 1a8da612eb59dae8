"""The two halves of a decoder layer, before and after its attention, as one call each.

Reading the weights empties the processor's caches, so any Python between two products runs cold.
With one row, a call for each step would cost as much as the products.

Shapes: ``t`` tokens, ``e`` hidden size, ``h`` query heads, ``kv`` key/value heads, ``d`` head size.
"""

from typing import Any, NamedTuple

import numpy as np

from rollout.kernels.cpu.jit import rowwise
from rollout.kernels.cpu.jit.calls import linked
from rollout.kernels.cpu.jit.compiler import Array, kernel
from rollout.kernels.cpu.jit.primitives import read_floats, write_floats
from rollout.kernels.cpu.jit.products import Operands, project

_rms_norm, _swiglu = linked(rowwise.rms_norm_into), linked(rowwise.swiglu_into)
_rotate = linked(rowwise.rotate_into)

Memory = tuple[int, int]  # a contiguous tensor in fp32 or bf16: its address and its itemsize


class Norm(NamedTuple):
    weight: Array
    eps: np.float32


class FirstHalf(NamedTuple):
    norm: Norm
    qkv: Operands
    q_norm: Norm  # these two have empty weights in a layer without them
    k_norm: Norm
    q_width: int  # h * d
    k_width: int  # kv * d


class SecondHalf(NamedTuple):
    output: Operands
    norm: Norm
    gate_up: Operands
    down: Operands


class Rotation(NamedTuple):
    """The arguments of ``rowwise.rotate_into``."""

    cos: Array
    sin: Array
    is_interleaved: bool


class Buffers(NamedTuple):
    """A layer's intermediate results, in fp32."""

    residual: Array  # [t, e]
    hidden: Array  # [t, e]
    qkv: Array  # [t, (h + 2 * kv) * d]
    attended: Array  # [t, h * d]
    gate_up: Array  # [t, 2 * the MLP's inner size]
    activation: Array  # [t, the MLP's inner size]


@kernel(calls_parallel=True)
def before_attention(
    x: Memory, first_half: Any, tables: Any, buffers: Any, heads: Memory, workers: int
) -> None:
    """From the layer's input ``x [t, e]`` to q, k and v, which lie side by side in ``heads``.

    The three arguments between those hold a ``FirstHalf``, a ``Rotation`` and ``Buffers``.
    """
    layer, rotation, work = first_half.value, tables.value, buffers.value
    read_floats(x[0], x[1], work.residual.ravel())
    _rms_norm((work.residual, layer.norm.weight, layer.norm.eps, work.hidden))
    project(work.hidden, layer.qkv, work.qkv, workers)
    q_and_k = work.qkv[:, : layer.q_width + layer.k_width]
    if len(layer.q_norm.weight):
        q, k = q_and_k[:, : layer.q_width], q_and_k[:, layer.q_width :]
        _rms_norm((q, layer.q_norm.weight, layer.q_norm.eps, q))
        _rms_norm((k, layer.k_norm.weight, layer.k_norm.eps, k))
    _rotate((q_and_k, rotation.cos, rotation.sin, rotation.is_interleaved, q_and_k))
    write_floats(work.qkv.ravel(), heads[0], heads[1])


@kernel(calls_parallel=True)
def after_attention(
    attended: Memory, second_half: Any, buffers: Any, out: Memory, workers: int
) -> None:
    """From the attention's output ``[t, h, d]`` to the layer's, ``out [t, e]``.

    The two arguments between those hold a ``SecondHalf`` and ``Buffers``.
    """
    layer, work = second_half.value, buffers.value
    residual, hidden = work.residual.ravel(), work.hidden.ravel()
    read_floats(attended[0], attended[1], work.attended.ravel())
    project(work.attended, layer.output, work.hidden, workers)
    for i in range(len(residual)):
        residual[i] += hidden[i]

    _rms_norm((work.residual, layer.norm.weight, layer.norm.eps, work.hidden))
    project(work.hidden, layer.gate_up, work.gate_up, workers)
    width = work.activation.shape[1]
    _swiglu((work.gate_up[:, :width], work.gate_up[:, width:], work.activation))
    project(work.activation, layer.down, work.hidden, workers)
    for i in range(len(residual)):
        residual[i] += hidden[i]
    write_floats(residual, out[0], out[1])
