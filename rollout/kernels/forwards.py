"""What any device needs of a linear or LoRA layer, and of a head in half precision."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollout.kernels.cpu import linear
from rollout.kernels.cpu.linear import Weights
from rollout.kernels.cuda import checks
from rollout.kernels.gradients import with_linear_gradient
from rollout.kernels.modes import autocast_dtype
from rollout.models import structure
from rollout.models.shadow import Shadow

Forward = Callable[[Tensor], Tensor]
_HALF_PRECISION = (torch.bfloat16, torch.float16)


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
    """What ``module`` computes, if it is a linear or LoRA layer. Hooks are the caller's affair."""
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


def fp32_head_forward(shadow: Shadow) -> Forward:
    """A forward for a head that is a linear layer, with logits in fp32 even from half precision.

    The products are summed in fp32 in any case. Rounding a logit of 20 to bf16 would then move it
    by up to 0.06, which is a large part of all the error in a logprob.
    """
    head: Any = shadow.head
    present_forward = head.forward

    @cache
    def decoding_product(dtype: torch.dtype) -> Forward:
        return _fp32_product(Weights(head.weight, head.bias).to(dtype), shadow)

    def forward(x: Tensor) -> Tensor:
        dtype = autocast_dtype(head.weight)
        if dtype not in _HALF_PRECISION or autocast_dtype(x) != dtype or not x.numel():
            return present_forward(x)
        x = x.to(dtype)
        if not shadow.for_training:
            return decoding_product(dtype)(x)
        # The weights are looked up at each call, because ``scoring/head.py`` swaps them.
        layer = Weights(head.weight, head.bias).to(dtype)
        with torch.no_grad():
            logits = _fp32_product(layer, shadow)(x)
        product = linear.training_product(layer) if x.is_cpu else None
        return with_linear_gradient(logits, x, *layer, product)

    return forward


def _fp32_product(layer: Weights, shadow: Shadow) -> Forward:
    weight, bias = layer
    if weight.is_cuda and checks.fp32_product_works(weight.device, weight.dtype):

        def on_cuda(x: Tensor) -> Tensor:
            rows = torch.mm(x.flatten(0, -2), weight.T, torch.float32, out=shadow.logits_buffer)
            return (rows if bias is None else rows.add_(bias)).unflatten(0, x.shape[:-1])

        return on_cuda
    if kernel := linear.array_product([layer]):
        return lambda x: linear.run_on_tensor(kernel, x, len(weight))
    widened = weight.detach().float()

    def on_a_copy(x: Tensor) -> Tensor:
        logits = x.new_empty(*x.shape[:-1], len(weight), dtype=torch.float32)
        torch.matmul(x.float(), widened.T, out=logits)  # autocast leaves a call with ``out`` alone
        return logits if bias is None else logits.add_(bias)

    return on_a_copy
