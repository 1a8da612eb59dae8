"""Tuned linear layers, swapped into a shadow.

A tuned layer is the shadow's own module with another ``forward``, so it keeps its type, its
``weight`` and its place, and the model's code runs as written.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollout.kernels.cpu.backward import Linear
from rollout.kernels.cpu.linear import Layer, Products, large_product, tuned_products
from rollout.models.copying import has_global_hooks, is_plain

Forward = Callable[[Tensor], Tensor]

# Children of one block that read the same input, and so can share one product.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


class SharedProduct:
    """One product for one or more layers. The first to be given an input computes it for all."""

    def __init__(self, products: Products, layers: Sequence[Layer]) -> None:
        self.products, self.layers, self.dtype = products, layers, layers[0].weight.dtype
        self.input: Tensor | None = None
        self.waiting: dict[int, Tensor] = {}

    def __call__(self, part: int, x: Tensor) -> Tensor:
        if x is not self.input or part not in self.waiting:
            if not _suits_products(x, self.dtype):
                return F.linear(x, *self.layers[part])
            self.waiting = dict(enumerate(self.products(x)))
        out = self.waiting.pop(part)
        self.input = x if self.waiting else None
        return out


class Tuner:
    """Makes the tuned layers of one shadow, and owns any copies of their weights."""

    training = False  # whether its layers have a backward pass

    def __init__(self) -> None:
        self._tuned: list[nn.Module] = []

    def tune_tree(self, root: nn.Module, *, pack: bool) -> None:
        """Tune every plain ``nn.Linear``, together with its siblings where they allow it."""
        for module in root.modules():
            for names in _SIBLINGS:
                self._tune([module._modules.get(name) for name in names], pack)
            self._tune([module], pack)

    def linear(self, weight: Tensor, bias: Tensor | None, *, pack: bool) -> Forward:
        """``F.linear(x, weight, bias)``, in the way that is fastest here."""
        layers = [Layer(weight, bias)]
        if products := tuned_products(layers, pack=pack):
            return partial(SharedProduct(products, layers), 0)
        return partial(F.linear, weight=weight, bias=bias)

    def replace(self, module: nn.Module, forward: Callable[..., Tensor]) -> None:
        """Give ``module`` another forward until ``close``, unless that would skip a hook."""
        if has_global_hooks():
            return
        module.forward = forward
        self._tuned.append(module)

    def close(self) -> None:
        while self._tuned:
            del self._tuned.pop().forward

    def _tune(self, modules: Sequence[nn.Module | None], pack: bool) -> None:
        plain = [m for m in modules if type(m) is nn.Linear and has_plain_weight(m)]
        kinds = {(m.in_features, m.weight.dtype, m.bias is None) for m in plain}
        if len(plain) < len(modules) or len(kinds) > 1:
            return
        layers = [Layer(module.weight, module.bias) for module in plain]
        if products := tuned_products(layers, pack=pack):
            shared = SharedProduct(products, layers)
            for part, module in enumerate(plain):
                self.replace(module, partial(shared, part))


class TrainingTuner(Tuner):
    """Its layers have a backward pass, and never copy their weights."""

    training = True

    def tune_tree(self, root: nn.Module, *, pack: bool) -> None:
        for module in root.modules():
            if type(module) is nn.Linear and has_plain_weight(module):
                self.replace(module, self.linear(module.weight, module.bias, pack=False))

    def linear(self, weight: Tensor, bias: Tensor | None, *, pack: bool) -> Forward:
        product = large_product(Layer(weight, bias))

        def forward(x: Tensor) -> Tensor:
            if product and x.ndim > 1 and _suits_products(x, weight.dtype):
                return Linear.apply(product, x, weight, bias)
            return F.linear(x, weight, bias)

        return forward


def has_plain_weight(module: nn.Module) -> bool:
    """Whether ``module`` is unhooked and its weight is an ordinary tensor, not a quantised one."""
    return is_plain(module) and type(module._parameters.get("weight")) is nn.Parameter


def _suits_products(x: Tensor, dtype: torch.dtype) -> bool:
    """The tuned operators know nothing of autocast, and reject an empty input."""
    return x.dtype == dtype and x.numel() > 0 and not torch.is_autocast_enabled("cpu")
