"""From rewards to advantages. ``mask [b, r]`` is true on sampled tokens, and the rest stay 0."""

import torch
from torch import Tensor

# Rewards that differ by far less than this count as ties, so rounding is not learned from.
GROUP_SPREAD_FLOOR = 1e-4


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
    """The number of rows of each prompt. It is below ``n`` where an environment failed."""
    return prompt_index.unique_consecutive(return_counts=True)[1].tolist()


def group_advantages(rewards: Tensor, prompt_index: Tensor, *, scale: bool = True) -> Tensor:
    """``[b]``: each reward less the mean of its prompt's. Equal rewards give exactly 0."""
    parts = []
    for group in rewards.split(group_sizes(prompt_index)):
        group = group - group[0]  # a mean of equal numbers may round, but one of zeros cannot
        spread = group.std() + GROUP_SPREAD_FLOOR if scale and len(group) > 1 else 1
        parts.append((group - group.mean()) / spread)
    return torch.cat(parts)
