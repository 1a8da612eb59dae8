"""Backward passes for values that a kernel has computed outside autograd."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

# From [..., k] and [n, k], of any strides, to [..., n].
Product = Callable[[Tensor, Tensor], Tensor]


def with_linear_gradient(
    value: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product | None = None
) -> Tensor:
    """``value``, which is ``F.linear(x, weight, bias)`` or a sum with that as one term.

    ``x`` has the weight's dtype. ``product`` does the matrix products of the backward pass.
    """
    return _LinearGradient.apply(product or F.linear, value, x, weight, bias)


def with_gradient_of(value: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """``value``, which is ``function(*inputs)`` up to rounding. Only the backward runs that."""
    return _RecomputedGradient.apply(function, value, *inputs)


class _LinearGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Product, value: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.product = product
        # A frozen layer does not need its input again.
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weight)
        return value.detach()  # autograd would forbid writing to an input that is returned

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        _, wants_value, wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        rounded = grad.to(weight.dtype)
        rows = rounded.flatten(0, -2)
        return (
            None,
            grad if wants_value else None,
            ctx.product(rounded, weight.T) if wants_x else None,
            ctx.product(rows.T, x.flatten(0, -2).T) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


class _RecomputedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], value: Tensor, *inputs: Tensor) -> Any:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return value.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            output = ctx.function(*inputs)
        return None, None, *torch.autograd.grad(output, inputs, grad)
