"""A linear layer whose backward pass also uses tuned products, for a trainer's many rows."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rollout.kernels.cpu.linear import Product


class LinearFunction(torch.autograd.Function):
    """``F.linear``, with each of its three matrix products done by ``product``."""

    @staticmethod
    def forward(ctx: Any, product: Product, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.product = product
        # A frozen layer does not need its input again.
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        out = product(x, weight)
        return (out if bias is None else out.add_(bias)).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        _, wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            None,
            ctx.product(grad, weight.T) if wants_x else None,
            ctx.product(rows.T, x.flatten(0, -2).T) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )
