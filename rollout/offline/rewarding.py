"""Rewards for the ``generate`` recipe's rows, on their way to its file."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from rollout.data.task import Task
from rollout.engine.snapshot import Snapshot
from rollout.rewards.calling import Position, Reward, RewardCalls
from rollout.rewards.episodes import Episode, with_failures_lowest

ROWS_PER_CALL = 32  # at least. A reward always gets all the samples of a prompt together
Rewarded = Iterator[tuple[Snapshot, dict[str, Any]]]  # each row, with more fields for its line


def rewarded(
    rows: Iterable[Snapshot], task: Task, rewards: Sequence[Reward], first_prompt: int
) -> Rewarded:
    """``rows`` are all those from ``first_prompt`` on. They may come in any order."""
    n = task.sampling.n
    size, total = math.ceil(ROWS_PER_CALL / n) * n if rewards else 1, len(task.examples) * n
    batch, waiting = range(first_prompt * n, total)[:size], {}
    for row in rows:
        waiting[row.id] = row
        while batch and all(index in waiting for index in batch):
            whole = [waiting.pop(index) for index in batch]
            yield from _reward(whole, task, rewards) if rewards else [(whole[0], {})]
            batch = range(batch.stop, total)[:size]


def _reward(rows: list[Snapshot], task: Task, rewards: Sequence[Reward]) -> Rewarded:
    parser = task.environments.parser
    episodes = [
        replace(Episode.of(x, task.examples[x.prompt_id], parser), group=x.prompt_id) for x in rows
    ]
    with closing(RewardCalls(rewards, Position())) as calls:
        calls.start_the_rest(episodes)
        calls.finish(episodes)
    for row, episode, total in zip(rows, episodes, with_failures_lowest(episodes), strict=True):
        if row.error is not None:  # its environment failed
            yield row, {"reward": None, "rewards": {}}
            continue
        fields: dict[str, Any] = {"reward": total, "rewards": episode.score.by_name}
        if episode.score.failure is not None:
            fields["error"] = episode.score.failure
        is_plain = episode.messages == [{"role": "assistant", "content": row.text}]
        if task.environments.has_turns or not is_plain:
            fields["conversation"] = episode.messages
        yield row, fields
