"""Linear layers that may have a LoRA adapter, as one product of our kernels.

An adapter is never merged into its weight: in bf16, the sum would round most of it away.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollout.kernels.cpu import is_readable, linear
from rollout.kernels.cpu.jit.low_rank import BLOCK_COLUMNS, RANK_STEP
from rollout.kernels.cpu.jit.products import Adapters, StackedProduct
from rollout.kernels.cpu.linear import Weights
from rollout.models import structure
from rollout.models.shadow import Shadow


class Adapter(NamedTuple):
    """It adds ``scale * (x @ down.T) @ up.T``."""

    down: Tensor  # [rank, k]
    up: Tensor  # [n, rank]
    scale: float


class Projection(NamedTuple):
    base: Weights
    adapter: Adapter | None

    def to(self, dtype: torch.dtype) -> "Projection":
        """With the base weights in ``dtype``. The adapter keeps its own."""
        return Projection(self.base.to(dtype), self.adapter)


def as_projection(shadow: Shadow, module: Any) -> Projection | None:
    """What ``module`` computes, if it is a linear or LoRA layer whose weights we can read."""
    if not all(map(is_readable, module.parameters())):
        return None
    if type(module) is nn.Linear:
        return Projection(Weights(module.weight, module.bias), None)
    lora = shadow.describe(module)
    if not isinstance(lora, structure.LoRA):
        return None
    base = Weights(lora.weight, lora.bias)
    if not lora.is_enabled:
        return Projection(base, None)
    if not lora.is_plain:
        return None
    return Projection(base, Adapter(lora.down.weight, lora.up.weight, float(lora.scale)))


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
