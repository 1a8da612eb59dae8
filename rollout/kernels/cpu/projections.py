"""Linear layers that may have a LoRA adapter, as one product of our kernels.

An adapter is never merged into its weight: in bf16, the sum would round most of it away.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rollout.kernels.cpu import is_readable, linear
from rollout.kernels.cpu.jit.low_rank import BLOCK_COLUMNS, RANK_STEP
from rollout.kernels.cpu.jit.products import Adapters, StackedProduct
from rollout.kernels.forwards import Projection, as_projection
from rollout.models.shadow import Shadow


def readable_projection(shadow: Shadow, module: Any) -> Projection | None:
    """What ``module`` computes, if it is a linear or LoRA layer whose weights we can read."""
    return as_projection(shadow, module) if all(map(is_readable, module.parameters())) else None


def stacked_product(projections: Sequence[Projection], *, invariant: bool) -> StackedProduct | None:
    """Their outputs side by side. The base weights are read in place, and the adapters copied."""
    has_adapters = any(each.adapter for each in projections)
    adapters = _stack_adapters(projections) if has_adapters else None
    bases = [each.base for each in projections]
    return linear.array_product(bases, adapters, invariant=invariant)


@torch.no_grad()
def _stack_adapters(projections: Sequence[Projection]) -> Adapters:
    ranks = [len(each.adapter.down) if each.adapter else 0 for each in projections]
    padded_ranks = [math.ceil(rank / RANK_STEP) * RANK_STEP for rank in ranks]
    n, k = sum(len(each.base.weight) for each in projections), projections[0].base.weight.shape[1]
    down = np.zeros((sum(padded_ranks), k), np.float32)
    up, blocks = np.zeros((max(padded_ranks), n), np.float32), []
    start = first_rank = 0
    for (base, adapter), rank, padded_rank in zip(projections, ranks, padded_ranks, strict=True):
        end = start + len(base.weight)
        if adapter is not None:
            # ``adapter.down.numpy()`` would keep FSDP2 from freeing the weight.
            torch.from_numpy(down[first_rank : first_rank + rank]).copy_(adapter.down)
            up[:rank, start:end] = (adapter.up.float() * adapter.scale).numpy().T
            for column in range(start, end, BLOCK_COLUMNS):
                blocks.append((column, min(BLOCK_COLUMNS, end - column), first_rank, padded_rank))
        start, first_rank = end, first_rank + padded_rank
    return Adapters(down, up, np.array(blocks, np.int64))
