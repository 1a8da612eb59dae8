"""A pre-norm decoder layer in fp32 for a decode step, as nine calls on arrays that it reuses.

Reading the weights empties the processor's caches, so each line of Python between two products runs
cold. With one row, the model's own hundred-odd tensor operations cost as much as its products.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from rollout.kernels.cpu.jit.compiler import Array, as_array, empty
from rollout.kernels.cpu.jit.rowwise import rms_norm_into, rotate_into, swiglu_into
from rollout.kernels.cpu.linear import Into


class Sizes(NamedTuple):
    e: int
    h: int
    kv: int
    d: int
    inner: int  # of the MLP


class Norm(NamedTuple):
    weight: Array
    eps: f32


class Room:
    """The intermediate results of ``t`` tokens. All layers of these sizes may share one."""

    def __init__(self, t: int, sizes: Sizes) -> None:
        e, h, kv, d, inner = sizes
        widths = e, (h + 2 * kv) * d, (h + kv) * d, 2 * inner, inner
        self.x, self.qkv, self.turned, self.gate_up, self.inner = (empty(t, n)[1] for n in widths)
        self.qk, v = np.split(self.qkv, [(h + kv) * d], axis=1)
        self.gate, self.up = np.split(self.gate_up, 2, axis=1)
        self.heads = np.split(self.qk.reshape(t, -1, d), [h], axis=1)
        parts = (*np.split(self.turned, [h * d], axis=1), v)
        self.q_k_v = [torch.from_numpy(x.reshape(t, -1, d)).transpose(0, 1) for x in parts]


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attention_norm: Norm
    qkv: Into
    head_norms: tuple[Norm, ...]  # of q and of k, or none
    output: Into
    mlp_norm: Norm
    gate_up: Into
    down: Into

    def __call__(self, x: Tensor, room: Room, turn: Into, attend: Callable[..., Tensor]) -> Tensor:
        """``x [1, t, e]``. ``turn`` rotates q and k, and ``attend`` keeps none of its inputs."""
        rows, (result, out) = as_array(x)[0], empty(*x.shape)
        out = out[0]
        rms_norm_into(rows, *self.attention_norm, room.x)
        self.qkv(room.x, room.qkv)
        for norm, heads in zip(self.head_norms, room.heads, strict=False):
            lines = heads.copy().reshape(-1, heads.shape[2])
            rms_norm_into(lines, *norm, lines)
            heads[:] = lines.reshape(heads.shape)
        turn(room.qk, room.turned)
        mixed = np.ascontiguousarray(attend(*room.q_k_v).numpy())
        self.output(mixed.reshape(len(rows), -1), out)
        out += rows
        rms_norm_into(out, *self.mlp_norm, room.x)
        self.gate_up(room.x, room.gate_up)
        swiglu_into(room.gate, room.up, room.inner)
        self.down(room.inner, room.x)
        out += room.x
        return result


def turn_halves(cos: Tensor, sin: Tensor) -> Into:
    """By ``[t, d]``: feature ``i`` of a head turns with feature ``i + d / 2``."""
    c, s = cos.numpy(force=True), sin.numpy(force=True)
    return lambda x, out: rotate_into(x, c, s, out)


def turn_pairs(table: Tensor) -> Into:
    """By ``[t, d / 2, 2]`` of (cos, sin): neighbouring features are one complex number."""
    turns = torch.view_as_complex(table).numpy(force=True)[:, None]
    shape = len(turns), -1, turns.shape[2]
    return lambda x, out: np.multiply(
        x.view(np.complex64).reshape(shape), turns, out=out.view(np.complex64).reshape(shape)
    )
