"""Linear layers that may have a LoRA adapter, as one product of our kernels.

An adapter is never merged into its weight: in bf16, the sum would round most of it away.
"""

from collections.abc import Sequence
from typing import Any

import torch

from rollout.kernels.cpu import is_readable, linear
from rollout.kernels.cpu.jit.low_rank import Adapter
from rollout.kernels.cpu.jit.products import StackedProduct
from rollout.kernels.forwards import Projection, as_projection
from rollout.models.shadow import Shadow


def readable_projection(shadow: Shadow, module: Any) -> Projection | None:
    """What ``module`` computes, if it is a linear or LoRA layer whose weights we can read."""
    return as_projection(shadow, module) if all(map(is_readable, module.parameters())) else None


def stacked_product(projections: Sequence[Projection], *, invariant: bool) -> StackedProduct | None:
    """Their outputs side by side. The base weights are read in place, and the adapters copied."""
    adapters, column = [], 0
    for base, adapter in projections:
        if adapter is not None:
            # These are copies. ``numpy()`` of a weight itself would keep FSDP2 from freeing it.
            down, up = adapter.down.to(torch.float32, copy=True), adapter.up.float() * adapter.scale
            adapters.append(Adapter(column, down.numpy(force=True), up.numpy(force=True)))
        column += len(base.weight)
    return linear.array_product([each.base for each in projections], adapters, invariant=invariant)
