"""Tuning: one optional pass over a shadow that gives the modules it knows a faster forward.

A shadow gives the same results without it, up to rounding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.internals import torch as torch_internals
from rollout.kernels import cuda
from rollout.kernels.cpu import linear, require_own_threads
from rollout.kernels.cpu.tuning import tune_for_cpu
from rollout.kernels.cuda import checks
from rollout.kernels.forwards import Forward, Projection, Weights, lora_forward
from rollout.kernels.gradients import with_linear_gradient
from rollout.kernels.modes import autocast_dtype
from rollout.models import structure
from rollout.models.copying import has_plain_weight, is_plain_linear
from rollout.models.shadow import Shadow

_HALF_PRECISION = (torch.bfloat16, torch.float16)


def tune(shadow: Shadow, *, prepack: bool = False, invariant: bool = False) -> None:
    """Tune ``shadow`` for its device. A module keeps its type, its weights and its place.

    Args:
        prepack: Whether a product may keep a copy of its weights in a faster layout.
        invariant: Use the forwards of ``batch_invariant`` alone. ``require_invariance`` must have
            accepted the shadow.
    """
    if shadow.device.type == "cpu":
        require_own_threads()
    if invariant:
        from rollout.kernels.cpu.invariant import replace_forwards

        replace_forwards(shadow)
        return
    if _has_global_hooks(shadow):  # a tuned forward skips the calls that would run them
        return
    has_plain_head = shadow.has_head and not shadow.scalar and is_plain_linear(shadow.head)
    if cuda.runs_triton(shadow.device) and not shadow.for_training:
        from rollout.kernels.cuda.tuning import tune_for_cuda

        tune_for_cuda(shadow)
    elif shadow.device.type == "cpu" and not cuda.is_gpu(shadow.device):
        tune_for_cpu(shadow, prepack=prepack)
    else:
        _tune_lora(shadow)
    if has_plain_head:
        shadow.head.forward = _fp32_head_forward(shadow)


@contextmanager
def tuned(shadow: Shadow, **options: bool) -> Iterator[None]:
    """``tune`` for the block. Its end frees any copies of the weights."""
    plain = [module for module in shadow.root.modules() if "forward" not in vars(module)]
    try:
        tune(shadow, **options)
        yield
    finally:
        for module in plain:
            vars(module).pop("forward", None)


def _has_global_hooks(shadow: Shadow) -> bool:
    has_backward_hooks = shadow.for_training and torch_internals.has_global_backward_hooks()
    return has_backward_hooks or torch_internals.has_global_forward_hooks()


def _tune_lora(shadow: Shadow) -> None:
    for module in shadow.root.modules():
        lora = shadow.describe(module)
        if isinstance(lora, structure.LoRA) and has_plain_weight(module):
            base = partial(F.linear, weight=lora.weight, bias=lora.bias)
            module.forward = lora_forward(lora, base)


def _fp32_head_forward(shadow: Shadow) -> Forward:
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
    if linear.can_read([layer]) and linear.has_tuned_matmul():
        from rollout.kernels.cpu.jit.products import StackedProduct

        return StackedProduct([Projection(layer)])
    widened = weight.detach().float()

    def on_a_copy(x: Tensor) -> Tensor:
        logits = x.new_empty(*x.shape[:-1], len(weight), dtype=torch.float32)
        torch.matmul(x.float(), widened.T, out=logits)  # autocast leaves a call with ``out`` alone
        return logits if bias is None else logits.add_(bias)

    return on_a_copy
