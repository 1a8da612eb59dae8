"""Linear layers on a GPU, with LoRA adapters and under autocast, and no cast in any step."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.kernels.forwards import Projection, Weights
from rollout.kernels.modes import autocast_dtype


class _Operands(NamedTuple):
    bases: list[Weights]
    down: Tensor | None  # those of all the adapters, stacked
    ups: list[Tensor | None]  # each with its scale


class Products:
    """The outputs of layers with the same input. Their adapters share one product on it.

    It keeps the adapters in the dtype of the products, as peft's are in fp32. Under autocast it
    keeps the weights in that dtype too, as autocast itself would outside a graph.
    """

    def __init__(self, projections: Sequence[Projection]) -> None:
        self._weight = projections[0].base.weight
        self._operands_in = cache(lambda dtype: _operands(projections, dtype))

    def __call__(self, x: Tensor) -> list[Tensor]:
        dtype = autocast_dtype(self._weight)
        (bases, down, ups), x = self._operands_in(dtype), x.to(dtype)
        if down is None:
            return [F.linear(x, *base) for base in bases]
        rows, outputs = x.flatten(0, -2), []
        ranks = [0 if up is None else up.shape[1] for up in ups]
        for base, up, low in zip(bases, ups, F.linear(rows, down).split(ranks, 1), strict=True):
            if up is None:
                out = F.linear(rows, *base)
            else:  # the adapter's small share comes first, or rounding the sum twice would lose it
                out = F.linear(low, up, base.bias).addmm_(rows, base.weight.T)
            outputs.append(out.unflatten(0, x.shape[:-1]))
        return outputs

    def only(self, x: Tensor) -> Tensor:
        (output,) = self(x)
        return output


def _operands(projections: Sequence[Projection], dtype: torch.dtype) -> _Operands:
    adapters = [each.adapter for each in projections]
    downs = [each.down.to(dtype) for each in adapters if each]
    ups = [(each.up.float() * each.scale).to(dtype) if each else None for each in adapters]
    bases = [each.base.to(dtype) for each in projections]
    return _Operands(bases, torch.cat(downs) if downs else None, ups)
