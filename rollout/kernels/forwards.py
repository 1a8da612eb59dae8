"""What the tuned forwards of every device share: linear and LoRA layers, and rotary tables."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rollout.models import structure
from rollout.models.shadow import Shadow

Forward = Callable[[Tensor], Tensor]
Tables = TypeVar("Tables")


class Weights(NamedTuple):
    """The weight ``[n, k]`` and the bias of one linear layer."""

    weight: Tensor
    bias: Tensor | None

    def to(self, dtype: torch.dtype) -> "Weights":
        return Weights(self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype))


class Adapter(NamedTuple):
    """It adds ``scale * (x @ down.T) @ up.T``. Merging it in bf16 would round most of it away."""

    down: Tensor  # [rank, k]
    up: Tensor  # [n, rank]
    scale: float


class Projection(NamedTuple):
    base: Weights
    adapter: Adapter | None = None

    def to(self, dtype: torch.dtype) -> "Projection":
        """With the base weights in ``dtype``. The adapter keeps its own."""
        return Projection(self.base.to(dtype), self.adapter)


def stacked_bias(layers: Sequence[Weights]) -> Tensor | None:
    if all(bias is None for _, bias in layers):
        return None
    biases = [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in layers]
    return torch.cat(biases).detach()


def as_projection(shadow: Shadow, module: Any) -> Projection | None:
    """What ``module`` computes, if it is a linear or LoRA layer. Hooks are the caller's affair."""
    if type(module) is nn.Linear:
        return Projection(Weights(module.weight, module.bias))
    lora = shadow.describe(module)
    if not (isinstance(lora, structure.LoRA) and lora.is_plain):
        return None
    base = Weights(lora.weight, lora.bias)
    if not lora.is_enabled:
        return Projection(base)
    return Projection(base, Adapter(lora.down.weight, lora.up.weight, float(lora.scale)))


def lora_forward(lora: structure.LoRA, base: Forward) -> Forward:
    """The layer's forward, with ``base`` as the product on its frozen weight.

    torchtune's layers call ``F.linear`` themselves, and its DoRA takes the weight's norm at every
    call. Here that norm is taken once.
    """
    if not lora.is_enabled:
        return base

    def adapted(x: Tensor) -> Tensor:
        return base(x) + lora.scale * lora.up(lora.down(x))

    if lora.magnitude is None:
        return adapted
    merged = lora.weight + lora.scale * (lora.up.weight @ lora.down.weight)
    gain = lora.magnitude.float() / torch.linalg.norm(merged, dim=1).float().detach()
    return lambda x: (adapted(x) * gain).to(x.dtype)


class SharedRotary(Generic[Tables]):
    """Rotary tables, which a forward's first layer looks up and ``prepare``s for all its layers.

    Each forward gives its layers their positions as a new object, even from a graph's one buffer.
    """

    def __init__(self, prepare: Callable[[structure.Rotary], Tables]) -> None:
        self._prepare = prepare
        self._positions: Any = None
        self._rotary_at: Any = None
        self._tables: Tables | None = None

    def tables(self, layer: structure.DecoderLayer, arguments: dict[str, Any]) -> Tables | None:
        """For a call of ``layer`` with these keywords. ``None`` unless they cover whole heads."""
        positions = arguments[layer.positions_argument]
        if positions is not self._positions or layer.rotary_at != self._rotary_at:
            rotary = layer.rotary_at(positions)
            if isinstance(rotary, structure.SplitRotary):
                features = rotary.cos.shape[-1]
            else:
                features = 2 * rotary.table.shape[1]
            self._tables = self._prepare(rotary) if features == layer.head_size else None
            self._positions, self._rotary_at = positions, layer.rotary_at
        return self._tables
