"""From rewards to advantages, as pure functions of tensors.

The public ones give ``[b]`` from ``rewards [b]`` and ``groups [b]``, which has the same number for
the samples of one prompt. The others serve PPO: ``mask [b, r]`` is true on sampled tokens, and the
rest stay 0.
"""

from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["grpo", "reinforce_pp", "rloo"]

# Rewards that differ by far less than this count as ties, so rounding is not learned from.
SPREAD_FLOOR = 1e-4


def grpo(*, rewards: Tensor, groups: Tensor, scale_advantages: bool = True) -> Tensor:
    """Each reward less its group's mean, and perhaps over its group's standard deviation."""
    return _by_group(_standardised if scale_advantages else _centred, rewards, groups)


def rloo(*, rewards: Tensor, groups: Tensor) -> Tensor:
    """Each reward less the mean of the others in its group."""

    def less_the_others(group: Tensor) -> Tensor:
        return _centred(group) * len(group) / max(len(group) - 1, 1)

    return _by_group(less_the_others, rewards, groups)


def reinforce_pp(*, rewards: Tensor, groups: Tensor) -> Tensor:
    """Each reward less its group's mean, over the standard deviation of those in the batch."""
    centred = _by_group(_centred, rewards, groups)
    return centred / _spread(centred)


def token_rewards(rewards: Tensor, penalties: Tensor, mask: Tensor) -> Tensor:
    """``[b, r]``: each token pays its penalty, and a row's last sampled one gets its reward."""
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return (rewards[:, None] * is_last - penalties).where(mask, 0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lmbda: float) -> Tensor:
    """Generalised advantage estimates, ``[b, r]``. After a row's last token, the value is 0."""
    advantages = torch.zeros_like(values)
    running = next_value = values.new_zeros(len(values))
    for t in reversed(range(values.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        running = (delta + gamma * lmbda * running).where(mask[:, t], running)
        next_value = values[:, t].where(mask[:, t], next_value)
        advantages[:, t] = running
    return advantages.where(mask, 0)


def whiten(x: Tensor, mask: Tensor, *, keep_mean: bool = False) -> Tensor:
    """``x`` with variance 1 over the sampled tokens, and with mean 0 unless ``keep_mean``."""
    sampled = x[mask]
    variance, mean = torch.var_mean(sampled, correction=int(len(sampled) > 1))
    whitened = (x - mean) * (variance + 1e-8).rsqrt()
    return (whitened + mean if keep_mean else whitened).where(mask, 0)


def group_sizes(prompt_index: Tensor) -> list[int]:
    """The number of rows of each prompt. It is below ``n`` where samples are left out."""
    return prompt_index.unique_consecutive(return_counts=True)[1].tolist()


def _by_group(function: Callable[[Tensor], Tensor], rewards: Tensor, groups: Tensor) -> Tensor:
    order = groups.argsort(stable=True)
    parts = rewards[order].split(group_sizes(groups[order]))
    return torch.cat([function(part) for part in parts])[order.argsort()]


def _centred(group: Tensor) -> Tensor:
    """Equal rewards give exactly 0: a mean of equal numbers may round, but one of zeros cannot."""
    group = group - group[0]
    return group - group.mean()


def _standardised(group: Tensor) -> Tensor:
    return _centred(group) / _spread(group - group[0])


def _spread(x: Tensor) -> Tensor | float:
    return x.std() + SPREAD_FLOOR if len(x) > 1 else 1.0
