"""Logprobs of chosen tokens, with few passes over the logits in either direction."""

from typing import Any

import torch
from torch import Tensor


def chosen_logprobs(logits: Tensor, tokens: Tensor, temperature: float, entropy: bool) -> Tensor:
    """``[k, 1 or 2]``: ``log_softmax(logits / temperature)`` at ``tokens``, then its entropy."""
    return _ChosenLogprobs.apply(logits, tokens[:, None], temperature, entropy)


class _ChosenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, temperature: float, entropy: bool) -> Any:
        # A CPU's log_softmax adds a row up in order, which rounds more than all the layers do.
        logprobs = logits - logits.amax(1, keepdim=True)
        if temperature != 1:
            logprobs /= temperature
        logprobs -= logprobs.exp().sum(1, keepdim=True).log()
        out = logprobs.gather(1, tokens)
        if entropy:
            logprobs.clamp_(min=-1e4)  # keeps 0 * -inf out
            out = torch.cat([out, -logprobs.exp().mul_(logprobs).sum(1, keepdim=True)], dim=1)
        ctx.save_for_backward(logprobs, tokens, out)
        ctx.temperature = temperature
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        """A logprob's slope is ``onehot - p``, and the entropy's is ``-p * (log p + entropy)``."""
        logprobs, tokens, out = ctx.saved_tensors
        grad = grad / ctx.temperature
        factor = -grad[:, :1]
        if out.shape[1] > 1:
            factor = (logprobs + out[:, 1:]).mul_(-grad[:, 1:]).add_(factor)
        return logprobs.exp().mul_(factor).scatter_add_(1, tokens, grad[:, :1]), None, None, None
