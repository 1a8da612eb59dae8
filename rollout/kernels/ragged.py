"""Decode attention: one query a row, over keys that lie anywhere in a pool of slots."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.kernels import HAS_NUMBA
from rollout.kernels.attention import AttentionSpec, masked_attention

# The twin copies each row's keys, padded to the longest row. This bounds one such copy.
GATHERED_TOKENS = 2**16


@dataclass(frozen=True)
class SlotTable:
    """Row ``i`` attends to ``slots[starts[i]:ends[i]]``, which are in position order."""

    slots: Tensor
    starts: Tensor  # [b]
    ends: Tensor  # [b]
    longest: int


def ragged_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: SlotTable
) -> Tensor:
    """``q [b, h, d]`` over the pools ``keys, values [kv, slots, d]``. Returns ``[b, h, d]``."""
    if HAS_NUMBA and q.device.type == "cpu" and q.dtype == torch.float32:
        from rollout.kernels.ragged_cpu import in_place_attention

        return in_place_attention(spec, q, keys, values, table)
    return gathered_attention(spec, q, keys, values, table)


def gathered_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: SlotTable
) -> Tensor:
    """The plain twin of ``in_place_attention``."""
    s = min(table.longest, spec.window or table.longest)
    entries = table.ends[:, None] + torch.arange(-s, 0, device=q.device)  # [b, s]
    mask = entries >= table.starts[:, None]
    # Masked entries repeat a written slot: an unwritten one may hold NaN, and 0 * NaN is NaN.
    slots = table.slots[entries.maximum(table.starts[:, None])]
    rows = max(1, GATHERED_TOKENS // s)
    parts = []
    for query, part, seen in zip(q.split(rows), slots.split(rows), mask.split(rows), strict=True):
        k, v = keys[:, part].transpose(0, 1), values[:, part].transpose(0, 1)
        parts.append(masked_attention(spec, query[:, :, None], k, v, seen[:, None])[:, :, 0])
    return torch.cat(parts)
