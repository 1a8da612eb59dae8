"""Attention over keys and values that lie anywhere in a pool of slots.

A layer has two contiguous pools, ``keys`` and ``values``, each ``[kv, slots, d]``.
"""

from collections.abc import Callable

from torch import Tensor

from rollout.kernels import cpu
from rollout.kernels.block_table import BlockTable
from rollout.kernels.reference import paged_attention as reference
from rollout.models.attention import AttentionSpec


def paged_attention(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, table: BlockTable, *new: Tensor
) -> Tensor:
    """``q [h, t, d]`` over the slots of the pools that ``table`` names. Returns ``[t, h, d]``.

    ``new`` is nothing, or ``k, v [kv, t, d]``, which are first stored in the tokens' own slots.
    """
    kind = (q.shape, keys.shape, values.shape, q.dtype, keys.dtype, spec.is_invariant)
    if kind not in table.plans:
        table.plans[kind] = _plan_cpu_kernel(table, q, keys, values, spec.is_invariant)
    if spec.sinks is None and (kernel := table.plans[kind]):
        return kernel(spec, q, keys, values, *new)
    if new:
        keys[:, table.own_slots], values[:, table.own_slots] = new
    return reference.paged_attention(spec, q.transpose(0, 1), keys, values, table)


def _plan_cpu_kernel(
    table: BlockTable, q: Tensor, keys: Tensor, values: Tensor, is_invariant: bool
) -> Callable[..., Tensor] | None:
    if not cpu.is_readable(q) or q.dtype != keys.dtype or keys.shape != values.shape:
        return None
    from rollout.kernels.cpu.jit import many_queries, tiles
    from rollout.kernels.cpu.jit import paged_attention as kernels

    h, _, d = q.shape
    tile = None  # then each token attends on its own, so its bits depend on no other
    if not is_invariant:
        native = tiles.native_tile()
        tile = many_queries.TILES[native.lanes] if native else tiles.PORTABLE_TILE
    return kernels.PagedAttention(table, h, len(keys), d, q.dtype, tile)
