"""Attention over keys that lie anywhere in a pool of slots: for decoding rows, and for prompts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.kernels import HAS_NUMBA
from rollout.kernels.attention import AttentionSpec, causal_attention, masked_attention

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
    if _suits_kernels(q):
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


def prompt_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    """The last ``c`` of one row's positions, ``q [c, h, d]``, over its ``slots`` of the pools."""
    if _suits_kernels(q):
        from rollout.kernels import prompt_cpu, tiles

        if (tile := tiles.native_tile()) and q.shape[2] >= tile.rows:
            return prompt_cpu.in_place_attention(spec, q, keys, values, slots, tile)
    return gathered_prompt_attention(spec, q, keys, values, slots)


def gathered_prompt_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    """The plain twin of ``prompt_cpu.in_place_attention``."""
    k, v = keys.index_select(1, slots), values.index_select(1, slots)
    return causal_attention(spec, q.transpose(0, 1), k, v)


def _suits_kernels(q: Tensor) -> bool:
    return HAS_NUMBA and q.is_cpu and q.dtype == torch.float32
