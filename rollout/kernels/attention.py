"""Attention in plain PyTorch, on any device and in any dtype.

Shapes: ``c`` queries, ``s`` keys, ``h`` query heads, ``kv`` key/value heads, ``d`` head size.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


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


def masked_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """``q [b, h, c, d]`` over ``k, v [b, kv, s, d]`` where ``mask [b, c, s]`` is true.

    Returns ``[b, h, c, d]``. Every query must see at least one key.
    """
    b, h, c, d = q.shape
    kv = k.shape[1]
    # A group's query heads become rows, so that keys and values are never expanded.
    q = q.reshape(b, kv, -1, d)
    mask = mask[:, None] if c == 1 else mask.repeat(1, h // kv, 1)[:, None]
    if spec.softcap is None:
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=spec.scale)
    else:
        scores = (q.float() @ k.float().mT * (spec.scale / spec.softcap)).tanh() * spec.softcap
        out = scores.masked_fill(~mask, -torch.inf).softmax(-1).to(v.dtype) @ v
    return out.reshape(b, h, c, d)


def causal_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The last ``c`` positions of one sequence, ``q [h, c, d]``, over ``k, v [kv, s, d]``.

    Returns ``[c, h, d]``.
    """
    c, s = q.shape[1], k.shape[1]
    window = spec.window or s
    if c == s and s <= window and spec.softcap is None:
        out = F.scaled_dot_product_attention(
            q[None], k[None], v[None], is_causal=True, scale=spec.scale, enable_gqa=len(q) != len(k)
        )
    else:
        seen = min(s, c + window - 1)
        mask = torch.ones(c, seen, dtype=torch.bool, device=q.device)
        mask = mask.tril_(seen - c).triu_(seen - c - window + 1)
        out = masked_attention(spec, q[None], k[None, :, -seen:], v[None, :, -seen:], mask[None])
    return out[0].transpose(0, 1)
