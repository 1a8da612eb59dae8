"""A forward for LoRA and DoRA layers, on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.models import structure

Forward = Callable[[Tensor], Tensor]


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
