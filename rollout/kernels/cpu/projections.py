"""Linear layers that may have a LoRA adapter, as one product of our kernels.

An adapter is never merged into its weight: in bf16, the sum would round most of it away.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollout.kernels.cpu import is_readable, linear
from rollout.kernels.cpu.jit.compiler import Array
from rollout.kernels.cpu.jit.low_rank import BLOCK_COLUMNS
from rollout.kernels.cpu.jit.products import StackedProduct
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


@torch.no_grad()
def stacked_product(projections: Sequence[Projection], *, invariant: bool) -> StackedProduct | None:
    """Their outputs side by side. The base weights are read in place, and the adapters copied."""
    product = linear.array_product([each.base for each in projections], invariant=invariant)
    adapters = [each.adapter for each in projections if each.adapter is not None]
    if product is not None and adapters:
        down = torch.cat([adapter.down for adapter in adapters]).contiguous()
        product.add_adapters(down, *_stack_up_matrices(projections))
    return product


def _stack_up_matrices(projections: Sequence[Projection]) -> tuple[Array, Array]:
    """``up`` and ``blocks`` of ``add_low_rank``, with each adapter's scale in ``up``."""
    highest_rank = max(len(each.adapter.down) for each in projections if each.adapter)
    n = sum(len(each.base.weight) for each in projections)
    up, blocks = np.zeros((highest_rank, n), np.float32), []
    start = first_rank = 0
    for (weight, _), adapter in projections:
        end = start + len(weight)
        if adapter is not None:
            rank = len(adapter.down)
            up[:rank, start:end] = (adapter.up.float() * adapter.scale).numpy().T
            for column in range(start, end, BLOCK_COLUMNS):
                blocks.append((column, min(BLOCK_COLUMNS, end - column), first_rank, rank))
            first_rank += rank
        start = end
    return up, np.array(blocks, np.int64)
