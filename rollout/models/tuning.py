"""Tuned linear layers, swapped into a shadow.

A tuned layer is the shadow's own module with another ``forward``, so it keeps its type, its
``weight`` and its place, and the model's code runs as written.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollout.kernels import linear
from rollout.models.shadow import is_plain

# Children of one block that read the same input, and so can share one product.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


class SharedProduct:
    """One product for several layers. The first to be given an input computes it for all."""

    def __init__(self, product: linear.Product, sizes: list[int]) -> None:
        self.product, self.sizes = product, sizes
        self.input: Tensor | None = None
        self.waiting: dict[int, Tensor] = {}

    def __call__(self, part: int, x: Tensor) -> Tensor:
        if x is not self.input or part not in self.waiting:
            self.waiting = dict(enumerate(self.product(x).split_with_sizes(self.sizes, dim=-1)))
        out = self.waiting.pop(part)
        self.input = x if self.waiting else None
        return out


class Tuner:
    """Makes the tuned layers of one shadow, and owns their weight copies."""

    def __init__(self) -> None:
        self._tuned: list[nn.Module] = []

    def tune_tree(self, root: nn.Module, *, pack: bool) -> None:
        """Tune every plain ``nn.Linear``. Fusing needs a copy, so it comes with packing."""
        for module in root.modules():
            for names in _SIBLINGS if pack else ():
                self._fuse([module._modules.get(name) for name in names])
            if _is_plain_linear(module):
                self.replace(module, tuned_linear(module.weight, module.bias, pack=pack))  # type: ignore[arg-type]

    def replace(self, module: nn.Module, forward: linear.Product) -> None:
        """Give ``module`` another forward until ``close``."""
        module.forward = forward
        self._tuned.append(module)

    def close(self) -> None:
        while self._tuned:
            del self._tuned.pop().forward

    def _fuse(self, siblings: Sequence[nn.Module | None]) -> None:
        layers = [m for m in siblings if isinstance(m, nn.Linear) and _is_plain_linear(m)]
        kinds = {(m.in_features, m.weight.dtype, m.bias is None) for m in layers}
        if len(layers) < len(siblings) or len(kinds) > 1:
            return
        if library := linear.choose_library([m.weight for m in layers]):
            weight = torch.cat([m.weight for m in layers])
            bias = None if layers[0].bias is None else torch.cat([m.bias for m in layers])
            product = linear.packed_product(library, weight, bias)
            shared = SharedProduct(product, [len(m.weight) for m in layers])
            for part, layer in enumerate(layers):
                tuned = partial(shared, part)
                self.replace(layer, partial(_tuned_or_plain, tuned, layer.weight, layer.bias))


def tuned_linear(weight: Tensor, bias: Tensor | None, *, pack: bool) -> linear.Product:
    """``F.linear(x, weight, bias)``, in the way that is fastest here."""
    library = linear.choose_library([weight])
    if library is None:
        return partial(F.linear, weight=weight, bias=bias)
    make = linear.packed_product if pack else linear.unpacked_product
    return partial(_tuned_or_plain, make(library, weight, bias), weight, bias)


def has_plain_weight(module: nn.Module) -> bool:
    """Whether ``module`` is unhooked and its weight is an ordinary tensor, not a quantised one."""
    return is_plain(module) and type(module._parameters.get("weight")) is nn.Parameter


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and has_plain_weight(module)


def _tuned_or_plain(
    tuned: linear.Product, weight: Tensor, bias: Tensor | None, x: Tensor
) -> Tensor:
    # The tuned operators know nothing of autocast, and reject an empty input.
    if x.dtype != weight.dtype or not x.numel() or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    return tuned(x)
