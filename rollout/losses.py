"""Policy losses, as pure functions of tensors. Each gives one loss per token.

Shapes: ``b`` samples, and ``r`` columns for their tokens.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.result import Rollouts

__all__ = ["PPOLoss", "cispo", "clipped", "gspo"]

LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """What a loss gets for some of a batch's samples. Every tensor is ``[b, r]``."""

    logprobs: Tensor  # the policy's now, with gradients
    entropy: Tensor  # likewise
    old_logprobs: Tensor  # the policy's before the step's first update
    sampler_logprobs: Tensor  # of the distribution that was sampled, after any filters
    reference_logprobs: Tensor | None  # if kl_coeff is above 0
    advantages: Tensor
    mask: Tensor  # true on the tokens that count
    rollouts: Rollouts


def clipped(
    batch: LossInputs, *, epsilon: float = 0.2, epsilon_high: float | None = None
) -> LossAndMetrics:
    """PPO's loss, with each token's ratio clipped to ``1 - epsilon`` and ``1 + epsilon_high``."""
    ratio = (batch.logprobs - batch.old_logprobs).exp()
    return clipped_objective(ratio, batch.advantages, epsilon, epsilon_high)


def gspo(
    batch: LossInputs, *, epsilon: float = 3e-4, epsilon_high: float | None = 4e-4
) -> LossAndMetrics:
    """``clipped``, with one ratio for a whole sample: the geometric mean of its tokens' ratios."""
    log_ratios = (batch.logprobs - batch.old_logprobs).where(batch.mask, 0)
    mean = log_ratios.sum(1, keepdim=True) / batch.mask.sum(1, keepdim=True).clamp(min=1)
    # Each token has the sample's ratio and its own gradient, so it may have its own advantage.
    ratio = (mean.detach() + (log_ratios - log_ratios.detach())).exp()
    return clipped_objective(ratio, batch.advantages, epsilon, epsilon_high)


def cispo(batch: LossInputs, *, cispo_cap: float = 5.0) -> LossAndMetrics:
    """REINFORCE, weighted by a capped ratio. Unlike clipping, the cap takes no gradient away."""
    ratio = (batch.logprobs - batch.old_logprobs).detach().exp()
    losses = -ratio.clamp(max=cispo_cap) * batch.advantages * batch.logprobs
    is_capped = ratio > cispo_cap
    return losses, _clip_metrics(low=torch.zeros_like(is_capped), high=is_capped)


@dataclass(frozen=True)
class PPOLoss:
    """The ``ppo`` recipe's default: the clipped policy loss, and a clipped value loss.

    It is called as torchtune's is, and returns the same five means.
    """

    epsilon: float = 0.2
    value_clip_range: float = 0.2
    value_coeff: float = 0.1

    def __call__(
        self, *inputs: Tensor, padding_masks: Tensor, value_padding_masks: Tensor
    ) -> tuple[Tensor, ...]:
        old_logprobs, logprobs, advantages, old_values, values, returns = inputs
        ratio, mask = (logprobs - old_logprobs).exp(), padding_masks
        losses, clipping = clipped_objective(ratio, advantages, self.epsilon)
        near = values.clamp(old_values - self.value_clip_range, old_values + self.value_clip_range)
        errors = torch.maximum((values - returns) ** 2, (near - returns) ** 2)
        policy_loss = token_mean(losses, mask)
        value_loss = token_mean(errors, value_padding_masks) / 2
        clip_fraction = token_mean(clipping["clip_fraction"].float(), mask)
        loss = policy_loss + self.value_coeff * value_loss
        return loss, policy_loss.detach(), value_loss.detach(), ratio.mean().detach(), clip_fraction


def clipped_objective(
    ratio: Tensor, advantages: Tensor, epsilon: float, epsilon_high: float | None = None
) -> LossAndMetrics:
    """Each token's loss, and on which side clipping took its gradient away."""
    limits = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
    plain, limited = -advantages * ratio, -advantages * ratio.clamp(*limits)
    is_clipped = limited > plain
    metrics = _clip_metrics(low=is_clipped & (ratio < 1), high=is_clipped & (ratio > 1))
    return torch.maximum(plain, limited), metrics


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An unbiased estimate of each token's KL from the reference, which is never negative."""
    return (reference - logprobs).expm1() - (reference - logprobs)


def token_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean of ``x`` where ``mask`` is true."""
    return x.where(mask, 0).sum() / mask.sum()


def _clip_metrics(*, low: Tensor, high: Tensor) -> dict[str, Tensor]:
    return {"clip_fraction": low | high, "clip_fraction_low": low, "clip_fraction_high": high}
