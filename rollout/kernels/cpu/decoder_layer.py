"""A decoder layer in fp32 for a decode step, as nine kernel calls on arrays that it reuses.

Reading the weights empties the processor's caches, so each line of Python between two products runs
cold. With one row, the model's own hundred-odd tensor operations cost as much as its products.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.cpu import is_plain_fp32
from rollout.kernels.cpu.jit.compiler import Array, as_array, empty
from rollout.kernels.cpu.jit.rowwise import rms_norm_into, rotate_into, swiglu_into
from rollout.kernels.cpu.linear import ArrayKernel
from rollout.models.structure import InterleavedRotary, SplitRotary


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

    def __init__(self, t: int, sizes: Sizes) -> None:
        e, h, kv, d, mlp = sizes
        _, self.hidden = empty(t, e)
        _, self.qkv = empty(t, (h + 2 * kv) * d)
        _, self.rotated_qk = empty(t, (h + kv) * d)
        _, self.gate_up = empty(t, 2 * mlp)
        _, self.activation = empty(t, mlp)
        # The rest are views of those.
        self.qk, v = np.split(self.qkv, [(h + kv) * d], axis=1)
        self.gate, self.up = np.split(self.gate_up, 2, axis=1)
        self.q_and_k_heads = np.split(self.qk.reshape(t, -1, d), [h], axis=1)
        q, k = np.split(self.rotated_qk, [h * d], axis=1)
        self.attention_inputs = [
            torch.from_numpy(x.reshape(t, -1, d)).transpose(0, 1) for x in (q, k, v)
        ]


@dataclass(frozen=True, slots=True)
class FusedLayer:
    """What ``structure.DecoderLayer`` describes. q, k and v share a product, as do gate and up."""

    sizes: Sizes
    attention_norm: Norm
    qkv: ArrayKernel
    head_norms: tuple[Norm, ...]  # of q and of k, or none
    output: ArrayKernel
    mlp_norm: Norm
    gate_up: ArrayKernel
    down: ArrayKernel

    def __call__(
        self, x: Tensor, work: Workspace, rotate: ArrayKernel, attend: Callable[..., Tensor]
    ) -> Tensor:
        """``x [1, t, e]``. ``attend(q, k, v)`` must keep none of its inputs."""
        result, out = empty(*x.shape)
        rows, out = as_array(x)[0], out[0]

        rms_norm_into(rows, *self.attention_norm, work.hidden)
        self.qkv(work.hidden, work.qkv)
        for norm, heads in zip(self.head_norms, work.q_and_k_heads, strict=False):
            vectors = heads.copy().reshape(-1, heads.shape[2])
            rms_norm_into(vectors, *norm, vectors)
            heads[:] = vectors.reshape(heads.shape)
        rotate(work.qk, work.rotated_qk)
        attended = np.ascontiguousarray(attend(*work.attention_inputs).numpy())
        self.output(attended.reshape(len(rows), -1), out)
        out += rows

        rms_norm_into(out, *self.mlp_norm, work.hidden)
        self.gate_up(work.hidden, work.gate_up)
        swiglu_into(work.gate, work.up, work.activation)
        self.down(work.activation, work.hidden)
        out += work.hidden
        return result


def rotation(rotary: SplitRotary | InterleavedRotary, head_size: int) -> ArrayKernel | None:
    """Rotates the heads of ``[t, heads * d]``, if the tables are fp32 and cover a whole head."""
    if isinstance(rotary, SplitRotary):
        if not is_plain_fp32(rotary.cos) or rotary.cos.shape[-1] != head_size:
            return None
        cos, sin = rotary.cos.numpy(force=True), rotary.sin.numpy(force=True)
        return lambda x, out: rotate_into(x, cos, sin, out)
    if not is_plain_fp32(rotary.table):
        return None
    # A pair of neighbouring features is one complex number, and rotating it is one product.
    rotations = torch.view_as_complex(rotary.table).numpy(force=True)[:, None]  # [t, 1, d / 2]
    shape = len(rotations), -1, rotations.shape[2]
    return lambda x, out: np.multiply(
        x.view(np.complex64).reshape(shape), rotations, out=out.view(np.complex64).reshape(shape)
    )
