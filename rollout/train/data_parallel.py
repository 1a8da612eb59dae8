"""Splits a batch's work among the ranks, and gives each of them the whole batch's result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollout.distributed.groups import Group, all_gather
from rollout.result import Rollouts, stats_sum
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
    parts = [part for rows in minibatches for part in passes.for_update(out, rows)]
    own = torch.cat([forward(out[part]) for part in parts])
    result = own.new_zeros(len(out), *own.shape[1:])
    result[torch.cat(parts)] = own
    return sum_over_ranks(result, passes.group)


def sum_over_ranks(x: Tensor, group: Group) -> Tensor:
    return torch.stack(all_gather(x.cpu(), group)).sum(0).to(x.device)


def gather_rollouts(out: Rollouts, rewards: Rewards, group: Group) -> tuple[Rollouts, Rewards]:
    """All ranks' rollouts and rewards, in the order of ``prompt_index``, which counts over all."""
    if group.size == 1:
        return out, rewards
    all_outs, all_rewards = zip(*all_gather((out.to("cpu"), rewards), group), strict=True)
    prompt_index = torch.cat([each.prompt_index for each in all_outs])
    order = prompt_index.argsort(stable=True)
    with_rows = [each for each in all_outs if len(each)] or all_outs[:1]
    whole = replace(Rollouts.cat(with_rows), prompt_index=prompt_index)[order]
    whole.stats = stats_sum(each.stats for each in all_outs)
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
        failures=ordered([rewards.failures for rewards in by_rank]),
        parts=join([rewards.parts for rewards in by_rank]),
        table_columns=join([rewards.table_columns for rewards in by_rank]),
        names=max((rewards.names for rewards in by_rank), key=len),
    )
    for rewards in by_rank:
        for name, values in rewards.logged.items():
            whole.logged.setdefault(name, []).extend(values)
    return whole
