"""The pieces of a policy loss. Tensors are ``[b, r]``, and ``mask`` is true on sampled tokens."""

import torch
from torch import Tensor


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether clipping took its gradient away."""
    ratio = (logprobs - old_logprobs).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - epsilon, 1 + epsilon)
    return torch.maximum(plain, clipped), clipped > plain


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An unbiased estimate of each token's KL from the reference, which is never negative."""
    return (reference - logprobs).expm1() - (reference - logprobs)


def token_mean(x: Tensor, mask: Tensor) -> Tensor:
    """Every token counts the same."""
    return x.where(mask, 0).sum() / mask.sum()


def sequence_mean(x: Tensor, mask: Tensor) -> Tensor:
    """Every row counts the same, whatever its length."""
    return (x.where(mask, 0).sum(1) / mask.sum(1)).mean()
