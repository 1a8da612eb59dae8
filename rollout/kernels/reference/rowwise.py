"""Norms, rotary embeddings and the activation, computed in fp32 and rounded once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.models.structure import RMSNorm, Rotary, SplitRotary


def rms_norm(x: Tensor, norm: RMSNorm, dtype: torch.dtype = torch.float32) -> Tensor:
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight.float(), norm.eps).to(dtype)


def add_and_norm(
    x: Tensor, added: Tensor, norm: RMSNorm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """``x + added``, and its norm in ``dtype``."""
    total = x.float() + added
    return total.to(x.dtype), rms_norm(total, norm, dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(gate.float()) * up).to(gate.dtype)


def rotate(q: Tensor, k: Tensor, rotary: Rotary, norms: Sequence[RMSNorm]) -> tuple[Tensor, Tensor]:
    """Rotate ``q [t, h, d]`` and ``k [t, kv, d]``, after their two head ``norms``, if any."""
    exact_q, exact_k = q.float(), k.float()
    if norms:
        exact_q, exact_k = rms_norm(exact_q, norms[0]), rms_norm(exact_k, norms[1])
    return rotate_heads(exact_q, rotary).to(q.dtype), rotate_heads(exact_k, rotary).to(k.dtype)


def rotate_heads(x: Tensor, rotary: Rotary) -> Tensor:
    if isinstance(rotary, SplitRotary):
        a, b = x.chunk(2, dim=2)
        return x * rotary.cos[:, None] + torch.cat([-b, a], dim=2) * rotary.sin[:, None]
    (a, b), (cos, sin) = x.unflatten(2, (-1, 2)).unbind(3), rotary.table[:, None].unbind(3)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=3).flatten(2)
