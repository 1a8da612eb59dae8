"""Splits a batch's work among the ranks, and gives each of them the whole batch's result."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from rollout.distributed.groups import Group, all_gather
from rollout.result import Rollouts

Rewards = dict[str, list[float]]  # by their names in the metrics, one number per row


def forward_in_batches(
    forward: Callable[[Rollouts], Tensor], out: Rollouts, rows: int | None, group: Group
) -> Tensor:
    """``forward(out)``, split among the ranks and run on so many ``rows`` at a time.

    The result has no gradient.
    """
    by_rank = torch.arange(len(out)).tensor_split(group.size)
    own, most = by_rank[group.rank], len(by_rank[0])
    size = rows or most
    # A sharded model needs as many calls on each rank, so some may be on no rows.
    parts = [forward(out[own[start : start + size]]) for start in range(0, most, size)]
    return torch.cat(all_gather(torch.cat(parts).cpu(), group)).to(out.tokens.device)


def gather_rollouts(
    out: Rollouts, rewards: Rewards, prompt_indices: list[int], group: Group
) -> tuple[Rollouts, Rewards]:
    """All ranks' rollouts and rewards, in prompt order.

    ``prompt_indices`` says which prompt of the whole batch each of this rank's prompts is.
    """
    if group.size == 1:
        return out, rewards
    own_indices = [prompt_indices[index] for index in out.prompt_index.tolist()]
    gathered = all_gather((out.to("cpu"), rewards, own_indices), group)
    all_outs, all_rewards, all_indices = zip(*gathered, strict=True)
    prompt_index = torch.tensor([index for each in all_indices for index in each], dtype=torch.long)
    order = prompt_index.argsort(stable=True)
    whole = replace(Rollouts.cat(all_outs), prompt_index=prompt_index)[order]
    whole.stats.seconds = max(each.stats.seconds for each in all_outs)
    ordered_rewards = {}
    for name in rewards:
        values = [value for each in all_rewards for value in each[name]]
        ordered_rewards[name] = [values[row] for row in order.tolist()]
    return whole.to(out.tokens.device), ordered_rewards
