"""Attention over keys that lie anywhere in a pool of slots."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.kernels import HAS_NUMBA
from rollout.kernels.block_table import SlotTable
from rollout.kernels.reference.attention import AttentionSpec, causal_attention, masked_attention

# The twin copies each token's keys, padded to the longest. This bounds one such copy.
GATHERED_TOKENS = 2**16


def store(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Write ``k, v [kv, t, d]`` to ``slots [t]`` of the pools ``keys, values [kv, slots, d]``."""
    if _suits_kernels(k):
        from rollout.kernels.cpu.jit import paged_attention as ragged_cpu

        ragged_cpu.store(keys, values, slots, k, v)
    else:
        keys[:, slots], values[:, slots] = k, v


def ragged_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: SlotTable
) -> Tensor:
    """``q [t, h, d]`` over the pools ``keys, values [kv, slots, d]``. Returns ``[t, h, d]``."""
    if (key := (q.shape, len(keys), q.dtype)) not in table.plans:
        table.plans[key] = _in_place(table, q, len(keys))
    if in_place := table.plans[key]:
        return in_place(spec, q, keys, values)
    return gathered_attention(spec, q, keys, values, table)


def _in_place(table: SlotTable, q: Tensor, kv: int) -> Callable[..., Tensor] | None:
    if not _suits_kernels(q):
        return None
    from rollout.kernels.cpu.jit import paged_attention as ragged_cpu
    from rollout.kernels.cpu.jit import tiles

    (_, h, d), tile = q.shape, tiles.native_tile() or tiles.PLAIN_TILE
    return ragged_cpu.InPlaceAttention(table, h, kv, d, tile) if d >= tile.rows else None


def gathered_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: SlotTable
) -> Tensor:
    """The plain twin of the kernels."""
    parts = []
    for tokens, slots in table.stretches:
        if slots is None:
            parts += _one_by_one(spec, q[tokens], keys, values, table, tokens)
        else:
            k, v = keys.index_select(1, slots), values.index_select(1, slots)
            parts.append(causal_attention(spec, q[tokens].transpose(0, 1), k, v))
    return torch.cat(parts)


def _one_by_one(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: SlotTable, tokens: slice
) -> list[Tensor]:
    s, starts = min(table.longest, spec.window or table.longest), table.starts[tokens, None]
    entries = table.ends[tokens, None] + torch.arange(-s, 0, device=q.device)  # [t, s]
    mask = entries >= starts
    # Masked entries repeat a written slot: an unwritten one may hold NaN, and 0 * NaN is NaN.
    slots = table.slots[entries.maximum(starts)]
    rows, parts = max(1, GATHERED_TOKENS // s), []
    for query, part, seen in zip(q.split(rows), slots.split(rows), mask.split(rows), strict=True):
        k, v = keys[:, part].transpose(0, 1), values[:, part].transpose(0, 1)
        parts.append(masked_attention(spec, query[:, :, None], k, v, seen[:, None])[:, :, 0])
    return parts


def _suits_kernels(x: Tensor) -> bool:
    return HAS_NUMBA and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)
