"""A decoder layer for generation, as a dozen kernel calls on arrays that it reuses.

Reading the weights empties the processor's caches, so each line of Python between two products runs
cold. With one row, the model's own hundred-odd tensor operations cost as much as its products.

The arrays are fp32. In bf16, the inputs of attention and the layer's output are rounded to it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.cpu.jit.compiler import Array, as_array, empty
from rollout.kernels.cpu.jit.rowwise import (
    convert_into,
    rms_norm_into,
    rotate_into,
    rotate_pairs_into,
    swiglu_into,
)
from rollout.kernels.cpu.linear import ArrayKernel
from rollout.models.structure import InterleavedRotary, SplitRotary

Rotation = Callable[[Array], None]  # rotates the heads of ``[t, heads * d]`` in place


class Sizes(NamedTuple):
    e: int  # hidden size
    h: int  # query heads
    kv: int  # key/value heads
    d: int  # head size
    mlp: int  # the MLP's inner size


class Norm(NamedTuple):
    weight: Array
    eps: np.float32


class Workspace:
    """The intermediate results of ``t`` tokens. All layers of these sizes may share one."""

    def __init__(self, t: int, sizes: Sizes, attention_dtype: torch.dtype) -> None:
        e, h, kv, d, mlp = sizes
        self.input, self.residual, self.hidden = (empty(t, e)[1] for _ in range(3))
        _, self.attended = empty(t, h * d)
        _, self.qkv = empty(t, (h + 2 * kv) * d)
        _, self.gate_up = empty(t, 2 * mlp)
        _, self.activation = empty(t, mlp)
        heads = torch.from_numpy(self.qkv).to(attention_dtype)  # in fp32, the very same memory
        # The rest are views of those.
        self.rounded_qkv = None if attention_dtype == torch.float32 else as_array(heads)
        self.qk = self.qkv[:, : (h + kv) * d]
        self.gate, self.up = np.split(self.gate_up, 2, axis=1)
        self.q_and_k_heads = np.split(self.qk.reshape(t, -1, d), [h], axis=1)
        self.attention_inputs = heads.view(t, -1, d).transpose(0, 1).split([h, kv, kv])


@dataclass(frozen=True, slots=True)
class FusedLayer:
    """What ``structure.DecoderLayer`` describes. q, k and v share a product, as do gate and up."""

    sizes: Sizes
    max_tokens: float  # past so many, a library's products are faster
    attention_norm: Norm
    qkv: ArrayKernel
    head_norms: tuple[Norm, ...]  # of q and of k, or none
    output: ArrayKernel
    mlp_norm: Norm
    gate_up: ArrayKernel
    down: ArrayKernel

    def __call__(
        self, x: Tensor, work: Workspace, rotate: Rotation, attend: Callable[..., Tensor]
    ) -> Tensor:
        """``x [1, t, e]``. ``attend(q, k, v)`` must keep none of its inputs."""
        rows, out = _in_fp32(x, work.input), work.residual

        rms_norm_into(rows, *self.attention_norm, work.hidden)
        self.qkv(work.hidden, work.qkv)
        for norm, heads in zip(self.head_norms, work.q_and_k_heads, strict=False):
            vectors = heads.copy().reshape(-1, heads.shape[2])
            rms_norm_into(vectors, *norm, vectors)
            heads[:] = vectors.reshape(heads.shape)
        rotate(work.qk)
        if work.rounded_qkv is not None:
            convert_into(work.qkv, work.rounded_qkv)
        self.output(_in_fp32(attend(*work.attention_inputs), work.attended), out)
        out += rows

        rms_norm_into(out, *self.mlp_norm, work.hidden)
        self.gate_up(work.hidden, work.gate_up)
        swiglu_into(work.gate, work.up, work.activation)
        self.down(work.activation, work.hidden)
        out += work.hidden
        result = x.new_empty(x.shape)
        convert_into(out, as_array(result)[0])
        return result


def _in_fp32(x: Tensor, spare: Array) -> Array:
    """``x`` in the shape of ``spare``, to which it is copied if it is bf16."""
    rows = np.ascontiguousarray(as_array(x)).reshape(spare.shape)
    if x.dtype == torch.float32:
        return rows
    convert_into(rows, spare)
    return spare


def rotation(rotary: SplitRotary | InterleavedRotary, head_size: int) -> Rotation | None:
    """The kernel for these tables, if they cover a whole head."""
    if isinstance(rotary, InterleavedRotary):
        table = rotary.table.float().flatten(1).contiguous().numpy(force=True)
        return lambda x: rotate_pairs_into(x, table, x)
    if rotary.cos.shape[-1] != head_size:
        return None
    cos, sin = (each.float().contiguous().numpy(force=True) for each in (rotary.cos, rotary.sin))
    return lambda x: rotate_into(x, cos, sin, x)
