"""Attention over keys and values that lie anywhere in a pool of slots.

A layer has two pools, ``keys`` and ``values``, each ``[kv, slots, d]``.
"""

from collections.abc import Callable

from torch import Tensor

from rollout.kernels import cpu
from rollout.kernels.block_table import BlockTable
from rollout.kernels.reference import paged_attention as reference
from rollout.models.attention import AttentionSpec


def store(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """Write ``k, v [kv, t, d]`` to ``slots [t]`` of the pools."""
    if cpu.is_readable(k):
        from rollout.kernels.cpu.jit import paged_attention as kernels

        kernels.store(keys, values, slots, k, v)
    else:
        keys[:, slots], values[:, slots] = k, v


def paged_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: BlockTable
) -> Tensor:
    """``q [t, h, d]`` over the slots of the pools that ``table`` names. Returns ``[t, h, d]``."""
    shapes = (q.shape, len(keys), q.dtype, spec.is_invariant)
    if shapes not in table.plans:
        table.plans[shapes] = _plan_cpu_kernel(table, q, len(keys), spec.is_invariant)
    if kernel := table.plans[shapes]:
        return kernel(spec, q, keys, values)
    return reference.paged_attention(spec, q, keys, values, table)


def _plan_cpu_kernel(
    table: BlockTable, q: Tensor, kv: int, is_invariant: bool
) -> Callable[..., Tensor] | None:
    if not cpu.is_readable(q):
        return None
    from rollout.kernels.cpu.jit import paged_attention as kernels
    from rollout.kernels.cpu.jit import tiles

    _, h, d = q.shape
    if is_invariant:
        return kernels.PagedAttention(table, h, kv, d, tile=None)
    tile = tiles.native_tile() or tiles.PORTABLE_TILE
    return kernels.PagedAttention(table, h, kv, d, tile) if d >= tile.rows else None
