"""Splits a batch's work among the ranks, and gives each of them the whole batch's result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollout.distributed.groups import Group, all_gather
from rollout.result import Rollouts
from rollout.train.data import Rewards
from rollout.train.passes import Passes


def forward_in_passes(
    forward: Callable[[Rollouts], Tensor], out: Rollouts, passes: Passes
) -> Tensor:
    """``forward(out)``, split among the ranks and into passes. The result has no gradient."""
    own = torch.cat([forward(out[rows]) for rows in passes.for_forward(out)])
    return torch.cat(all_gather(own.cpu(), passes.group)).to(out.tokens.device)


def forward_as_in_updates(
    forward: Callable[[Rollouts], Tensor], out: Rollouts, minibatches: list[Tensor], passes: Passes
) -> Tensor:
    """``forward(out)``, in the very passes in which these minibatches will be trained on.

    Other passes would round differently, and in bf16 that alone is enough to clip a ratio.
    """
    result = torch.zeros_like(out.logprobs)
    for rows in minibatches:
        for part in passes.for_update(out, rows):
            result[part] = forward(out[part])
    return torch.stack(all_gather(result.cpu(), passes.group)).sum(0).to(result.device)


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
    return whole.to(out.tokens.device), _join_rewards(all_rewards, order.tolist())


def _join_rewards(by_rank: Sequence[Rewards], order: list[int]) -> Rewards:
    """The ranks' rewards end to end, and then in ``order``. A rank may lack a part or a column."""

    def ordered(lists: Sequence[list[Any] | None]) -> list[Any]:
        values: list[Any] = []
        for own, rewards in zip(lists, by_rank, strict=True):
            values += own or [None] * len(rewards.totals)
        return [values[row] for row in order]

    def join(tables: Sequence[dict[str, list[Any]]]) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for table in tables for name in table)
        return {name: ordered([table.get(name) for table in tables]) for name in names}

    whole = Rewards(
        totals=ordered([rewards.totals for rewards in by_rank]),
        parts=join([rewards.parts for rewards in by_rank]),
        table_columns=join([rewards.table_columns for rewards in by_rank]),
        names=max((rewards.names for rewards in by_rank), key=len),
    )
    for rewards in by_rank:
        for name, values in rewards.logged.items():
            whole.logged.setdefault(name, []).extend(values)
    return whole
