"""A step's episodes with their rewards, gathered from all ranks, and their metrics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, pstdev

import torch
from torch import Tensor

from rollout.advantages import group_sizes
from rollout.algorithms.algorithm import LOGGED
from rollout.data.examples import Example
from rollout.data.task import Task
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import all_gather
from rollout.engine.session import Session
from rollout.engine.snapshot import Snapshot, collect
from rollout.errors import InputError
from rollout.evaluation import Metrics, given, mean
from rollout.kernels.device import work_clock
from rollout.losses import token_mean
from rollout.result import Rollouts, Stats, stats_sum
from rollout.rewards.calling import fail_without_number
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
    is_reweighed: bool = False  # whether penalties, processors or guidance drew the tokens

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
    episodes, errors = [x for x in every if x.has_played], [x.error for x in every if x.error]
    fail_without_number(episodes, task.environments)
    has_agent = task.environments.has_agent
    timeouts = [x.score.failure for x in episodes if x.score.failure and not x.error]
    if all(episode.score.failure for episode in episodes):
        cause, count = "a reward" if timeouts else "the environment", len(errors + timeouts)
        cause = "the agent or a reward" if has_agent else cause
        raise InputError(f"{cause} failed in all {count} samples: {(timeouts or errors)[0]}")
    owned = [(i, row) for i, x in enumerate(episodes) for row in x.rows if row.completion]
    rows = [replace(row, prompt_id=episodes[index].group) for index, row in owned]
    out = collect(rows, rows[0].form, session.model.policy.device)
    out.episode_index = out.lengths.new_tensor([index for index, _ in owned])
    out.stats = stats_sum(stats for _, stats in by_rank)
    out.stats.seconds = max(stats.seconds for _, stats in by_rank)
    metrics = Metrics()
    if task.environments.has_turns:
        starts_later_turn = out.response_mask[:, 1:] & ~out.response_mask[:, :-1]
        metrics["turns"] = (len(out) + int(starts_later_turn.sum())) / len(episodes)
        metrics["agent_errors" if has_agent else "environment_errors"] = len(errors)
        metrics["rows_per_episode"] = len(rows) / len(episodes)
    if task.environments.has_tools:
        calls = sum(row.tool_calls for row in rows)
        metrics["tool_calls"] = calls / len(episodes)
        metrics["tool_error_rate"] = sum(row.tool_errors for row in rows) / max(calls, 1)
    is_reweighed = task.sampling.reweighs and task.sampling.temperature > 0
    return Experience(episodes, out, version, errors + timeouts, metrics, is_reweighed)


def _portable(episode: Episode, group: int) -> Episode:
    """Without the user's objects, for another rank. A reset may have changed the prompt."""

    def plain(row: Snapshot) -> Snapshot:
        replies = [reply._replace(messages=None) for reply in row.replies]
        return replace(row.copy(), replies=replies, chat=None, earlier=[])

    return replace(
        episode,
        example=Example(episode.example.prompt),
        rows=list(map(plain, episode.rows)),
        joined=episode.joined and plain(episode.joined),
        group=group,
        messages=Conversation(),
        environment=None,
        result=None,
    )


def describe(experience: Experience) -> Metrics:
    """What can be said of a batch before any further forward."""
    out, scores = experience.out, [episode.score for episode in experience.episodes]
    rewards, lengths = given(experience.totals), [x.sampled_count for x in experience.episodes]
    parts = defaultdict(list)
    for name, value in (entry for score in scores for entry in score.parts.items()):
        parts[name].append(value)
    for name, value in (entry for score in scores for entry in score.logged):
        parts[LOGGED + name].append(value)
    return {
        "reward": mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        **{name: mean(values) for name, values in parts.items()},
        "unscored_samples": len(scores) - len(rewards),
        "failed_samples": len(experience.errors),
        "kl": None,
        "entropy": token_mean(out.entropy, out.response_mask).item(),
        "response_length": fmean(lengths),
        "max_response_length": max(lengths),
        "stop_rate": fmean(x.last_row.finish_reason == "stop" for x in experience.episodes),
        "generated_tokens": out.stats.generated,
        **({"acceptance_rate": out.stats.acceptance_rate} if out.stats.drafted else {}),
        **experience.metrics,
    }


def divergences(
    out: Rollouts, logprobs: Tensor, reference: Tensor | None, teacher: Tensor | None
) -> Metrics:
    """All three logprobs must come from the same passes, or their rounding would count as KL."""
    metrics = Metrics()
    if reference is not None:
        metrics["kl"] = (logprobs - reference).sum().item() / len(out.episode_index.unique())
    if teacher is not None:
        metrics["teacher_kl"] = token_mean(logprobs - teacher, out.response_mask).item()
    return metrics


def share_of_equal_groups(rewards: Tensor, groups: Tensor) -> float:
    """The share of prompts whose samples all have the same reward."""
    return fmean(bool((x == x[0]).all()) for x in rewards.split(group_sizes(groups)))


@contextmanager
def timed(phase: str, metrics: Metrics) -> Iterator[None]:
    """Add the block's duration to ``metrics``, as ``PHASE_seconds``."""
    start = work_clock()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    metrics[f"{phase}_seconds"] = work_clock() - start
