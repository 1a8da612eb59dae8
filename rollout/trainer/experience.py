"""A step's episodes with their rewards, gathered from all ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rollout.data.examples import Example
from rollout.data.task import Task
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import all_gather
from rollout.engine.session import Session
from rollout.engine.snapshot import collect
from rollout.errors import InputError
from rollout.evaluation import Metrics
from rollout.result import Rollouts, Stats, stats_sum
from rollout.rewards.episodes import Conversation, Episode, with_failures_lowest
from rollout.trainer.groups import Group
from rollout.trainer.options import CollectOptions


@dataclass(frozen=True)
class Experience:
    """The whole batch, without the episodes whose ``reset`` failed."""

    episodes: list[Episode]
    out: Rollouts  # their rows, in order. ``prompt_index`` is their group
    version: int  # the policy version of the tokens that this step has sampled
    errors: list[str]  # of environments and of rewards, one for each episode that failed
    metrics: Metrics  # of the collecting itself

    @cached_property
    def totals(self) -> list[float | None]:
        """Each episode's reward before penalties and KL, or ``None`` if it has none."""
        return with_failures_lowest(self.episodes)


def training_rewards(episodes: Sequence[Episode], options: CollectOptions) -> list[float | None]:
    """The rewards to train on, after ``reward_penalty``. An episode with ``None`` is left out."""

    def is_penalised(episode: Episode) -> bool:
        never_stopped = options.penalise_no_eos and episode.last_row.finish_reason != "stop"
        return never_stopped or episode.sampled_count < (options.min_response_length or 0)

    totals = [options.reward_penalty if is_penalised(x) else x.score.total for x in episodes]
    return with_failures_lowest(episodes, totals)


def gather_experience(
    groups: Sequence[Group], task: Task, session: Session, link: StageLink, version: int
) -> Experience:
    """Each rank has the episodes of its own ``groups``, and gets those of all."""
    own = [
        _portable(group.ended[row_id], index)
        for index, group in enumerate(groups)
        for row_id in sorted(group.ended)
    ]
    by_rank = all_gather((own, session.stats if link.is_last else Stats()), link.ranks)
    every = sorted((x for episodes, _ in by_rank for x in episodes), key=lambda x: x.group)
    for episode in every:
        episode.example = replace(groups[episode.group].example, prompt=episode.example.prompt)
    episodes, errors = [x for x in every if x.sampled_count], [x.error for x in every if x.error]
    timeouts = [x.score.failure for x in episodes if x.score.failure and not x.error]
    if all(episode.score.failure for episode in episodes):
        cause, count = "a reward" if timeouts else "the environment", len(errors + timeouts)
        raise InputError(f"{cause} failed in all {count} samples: {(timeouts or errors)[0]}")
    rows = [replace(row, prompt_id=x.group) for x in episodes for row in x.rows]
    out = collect(rows, rows[0].form, session.model.policy.device)
    out.stats = stats_sum(stats for _, stats in by_rank)
    out.stats.seconds = max(stats.seconds for _, stats in by_rank)
    metrics = Metrics()
    if task.environments.has_turns:
        starts_later_turn = out.response_mask[:, 1:] & ~out.response_mask[:, :-1]
        metrics["turns"] = (len(out) + int(starts_later_turn.sum())) / len(episodes)
        metrics["environment_errors"] = len(errors)
    if task.environments.has_tools:
        calls = sum(row.tool_calls for row in rows)
        metrics["tool_calls"] = calls / len(episodes)
        metrics["tool_error_rate"] = sum(row.tool_errors for row in rows) / max(calls, 1)
    return Experience(episodes, out, version, errors + timeouts, metrics)


def _portable(episode: Episode, group: int) -> Episode:
    """Without the user's objects, for another rank. A reset may have changed the prompt."""
    rows, example = [row.copy() for row in episode.rows], Example(episode.example.prompt)
    for row in rows:
        row.replies = [reply._replace(messages=None) for reply in row.replies]
    return replace(
        episode, example=example, rows=rows, group=group, messages=Conversation(), environment=None
    )
