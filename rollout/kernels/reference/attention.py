"""Attention in plain PyTorch, on any device and in any dtype.

Shapes: ``c`` queries, ``s`` keys, ``h`` query heads, ``kv`` key/value heads, ``d`` head size.
"""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

QUERY_BLOCK = 512


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends."""

    layer: int
    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None


class Attend(Protocol):
    """What a model's attention layers call in place of their own attention."""

    def __call__(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """``q`` is ``[h, t, d]``, ``k`` and ``v`` are ``[kv, t, d]``. Returns ``[t, h, d]``."""


def require_masked_kernel(device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a choice of ``sdpa_kernel`` in which no kernel takes a mask."""
    if torch.backends.cuda.math_sdp_enabled():  # it takes anything, on any device
        return
    x = torch.zeros(1, 1, 16, 64, device=device, dtype=dtype)
    try:
        F.scaled_dot_product_attention(x, x, x, x.new_ones(1, 1, 16, 16, dtype=torch.bool))
    except RuntimeError as error:
        raise ValueError(
            f"sdpa_kernel allows no backend that takes a mask in {dtype} on {device}"
        ) from error


def masked_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """``q [b, h, c, d]`` over ``k, v [b, kv, s, d]`` where ``mask [b, c, s]`` is true.

    Returns ``[b, h, c, d]``. Every query must see at least one key.
    """
    h, c, kv = q.shape[1], q.shape[2], k.shape[1]
    mask = mask[:, None] if c == 1 else mask.repeat(1, h // kv, 1)[:, None]
    return grouped_attention(spec, q, k, v, mask)


def grouped_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """``masked_attention``, with a boolean or additive mask that is ``[..., h / kv * c, s]``.

    A group's query heads become rows, so that keys and values are never expanded.
    """
    shape, q = q.shape, q.reshape(*k.shape[:2], -1, q.shape[3])
    if spec.softcap is None:
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=spec.scale)
    else:
        scores = (q.float() @ k.float().mT * (spec.scale / spec.softcap)).tanh() * spec.softcap
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        out = scores.softmax(-1).to(v.dtype) @ v
    return out.reshape(shape)


def causal_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The last ``c`` positions of one sequence, ``q [h, c, d]``, over ``k, v [kv, s, d]``.

    Returns ``[c, h, d]``.
    """
    c, s = q.shape[1], k.shape[1]
    if c == s <= (spec.window or s) and spec.softcap is None:
        # Of the fused kernels on a GPU, flash alone takes grouped heads, and it takes no fp32.
        if q.is_cuda and (q.dtype == torch.float32 or not torch.backends.cuda.flash_sdp_enabled()):
            k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
        return (
            F.scaled_dot_product_attention(
                q[None],
                k[None],
                v[None],
                is_causal=True,
                scale=spec.scale,
                enable_gqa=len(q) != len(k),
            )
            .squeeze(0)
            .transpose(0, 1)
        )
    # This path needs a mask, so it takes a block of queries at a time, and saves none for backward.
    attend = (
        partial(checkpoint, _block, use_reentrant=False)
        if q.requires_grad or v.requires_grad
        else _block
    )
    parts = []
    for start in range(0, c, QUERY_BLOCK):
        end = s - c + min(start + QUERY_BLOCK, c)
        parts.append(attend(spec, q[:, start : start + QUERY_BLOCK], k[:, :end], v[:, :end]))
    return torch.cat(parts)


def _block(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    c, s = q.shape[1], k.shape[1]
    window = spec.window or s
    seen = min(s, c + window - 1)
    mask = torch.ones(c, seen, dtype=torch.bool, device=q.device)
    mask = mask.tril_(seen - c).triu_(seen - c - window + 1)
    out = masked_attention(spec, q[None], k[None, :, -seen:], v[None, :, -seen:], mask[None])
    return out.squeeze(0).transpose(0, 1)
