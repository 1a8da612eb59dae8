"""Paged attention that first copies each token's keys and values out of the pools."""

import torch
from torch import Tensor

from rollout.kernels.block_table import BlockTable
from rollout.kernels.reference.attention import causal_attention, masked_attention
from rollout.models.attention import AttentionSpec

# Decoding tokens each get their own copy, padded to the longest. This bounds one batch of copies.
GATHERED_TOKENS = 2**16
# A sequence with more tokens than this in a forward gets one copy for all of them.
_FEW_TOKENS = 8


def paged_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: BlockTable
) -> Tensor:
    """``q [t, h, d]`` over the pools ``keys, values [kv, slots, d]``. Returns ``[t, h, d]``."""
    parts, done, token = [], 0, 0
    for count, start, end in table.sequences:
        if count > _FEW_TOKENS:
            parts += _token_by_token(spec, q, keys, values, table, slice(done, token))
            slots = table.slots[start:end]
            k, v = keys.index_select(1, slots), values.index_select(1, slots)
            parts.append(causal_attention(spec, q[token : token + count].transpose(0, 1), k, v))
            done = token + count
        token += count
    parts += _token_by_token(spec, q, keys, values, table, slice(done, token))
    return torch.cat(parts)


def _token_by_token(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: BlockTable, tokens: slice
) -> list[Tensor]:
    if tokens.start == tokens.stop:
        return []
    s = min(table.longest, spec.window or table.longest)
    starts = table.starts[tokens, None]
    entries = table.ends[tokens, None] + torch.arange(-s, 0, device=q.device)  # [t, s]
    mask = entries >= starts
    # Masked entries repeat a written slot: an unwritten one may hold NaN, and 0 * NaN is NaN.
    slots = table.slots[entries.maximum(starts)]
    size, parts = max(1, GATHERED_TOKENS // s), []
    batches = zip(q[tokens].split(size), slots.split(size), mask.split(size), strict=True)
    for queries, own_slots, own_mask in batches:
        k, v = keys[:, own_slots].transpose(0, 1), values[:, own_slots].transpose(0, 1)
        out = masked_attention(spec, queries[:, :, None], k, v, own_mask[:, None])
        parts.append(out[:, :, 0])
    return parts
