"""A step's episodes with their rewards, gathered from all ranks, and their metrics."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from statistics import fmean, pstdev

import torch
from torch import Tensor

from rollout.algorithms.algorithm import LOGGED
from rollout.data.examples import Example
from rollout.data.mix import Mix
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
    # For each part in the batch: its first error, if the share of its failures reaches the limit.
    failing_parts: Mapping[str, str | None] = field(default_factory=dict)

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
    groups: Sequence[Group],
    mix: Mix,
    options: CollectOptions,
    session: Session,
    link: StageLink,
    version: int,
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
    episodes = [episode for episode in every if episode.has_played]
    for task in mix.parts:
        fail_without_number([x for x in episodes if x.example.part == task.key], task.environments)
    failures = _failures(every)
    if len(failures) >= options.max_failed_share * len(every):
        raise _too_many_failures(every, mix, options)
    failing = {}
    for key in dict.fromkeys(episode.example.part for episode in every):
        found = _failures(of_part := [x for x in every if x.example.part == key])
        failing[key] = found[0] if len(found) >= options.max_failed_share * len(of_part) else None
    owned = [(i, row) for i, x in enumerate(episodes) for row in x.rows if row.completion]
    rows = [replace(row, prompt_id=episodes[index].group) for index, row in owned]
    out = collect(rows, rows[0].form, session.model.policy.device)
    out.episode_index = out.lengths.new_tensor([index for index, _ in owned])
    out.stats = stats_sum(stats for _, stats in by_rank)
    out.stats.seconds = max(stats.seconds for _, stats in by_rank)
    metrics = Metrics()
    if mix.has_turns:
        starts_later_turn = out.response_mask[:, 1:] & ~out.response_mask[:, :-1]
        metrics["turns"] = (len(out) + int(starts_later_turn.sum())) / len(episodes)
        errors = sum(bool(episode.error) for episode in every)
        metrics["agent_errors" if mix.has_agent else "environment_errors"] = errors
        metrics["rows_per_episode"] = len(rows) / len(episodes)
    if any(part.environments.has_tools for part in mix.parts):
        calls = sum(row.tool_calls for row in rows)
        metrics["tool_calls"] = calls / len(episodes)
        metrics["tool_error_rate"] = sum(row.tool_errors for row in rows) / max(calls, 1)
    is_reweighed = mix.sampling.reweighs and mix.sampling.temperature > 0
    return Experience(episodes, out, version, failures, metrics, is_reweighed, failing)


def _failures(episodes: Sequence[Episode]) -> list[str]:
    return list(filter(None, (x.error or x.score.failure or x.score.outage for x in episodes)))


def _too_many_failures(every: Sequence[Episode], mix: Mix, options: CollectOptions) -> InputError:
    failures, of_rewards = _failures(every), _failures([x for x in every if not x.error])
    cause = "a reward" if of_rewards else "the environment"
    cause = "the agent or a reward" if mix.has_agent else cause
    count = "all" if len(failures) == len(every) else f"{len(failures)} of"
    limit = "" if options.max_failed_share == 1 else ", which reaches max_failed_share"
    first = (of_rewards or failures)[0]
    return InputError(f"{cause} failed in {count} {len(every)} samples{limit}: {first}")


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


def describe(experience: Experience, *, is_one_set: bool = False) -> Metrics:
    """What can be said of a batch before any further forward. It tells its parts apart too."""
    out, episodes = experience.out, experience.episodes
    metrics = _describe_episodes(episodes, experience.totals) | {
        "failed_samples": len(experience.errors),
        "kl": None,
        "entropy": token_mean(out.entropy, out.response_mask).item(),
        "generated_tokens": out.stats.generated,
        **({"acceptance_rate": out.stats.acceptance_rate} if out.stats.drafted else {}),
        **experience.metrics,
    }
    logged = defaultdict(list)
    for name, value in (entry for episode in episodes for entry in episode.score.logged):
        logged[LOGGED + name].append(value)
    metrics |= {name: mean(values) for name, values in logged.items()}
    for prefix, own in slices([x.example for x in episodes], by_part=not is_one_set).items():
        found = _describe_episodes([episodes[i] for i in own], [experience.totals[i] for i in own])
        rows = torch.isin(out.episode_index, out.episode_index.new_tensor(own))
        entropy = token_mean(out.entropy[rows], out.response_mask[rows]).nan_to_num().item()
        found |= {"samples": len(own), "entropy": entropy}
        metrics |= {prefix + name: value for name, value in found.items()}
    return metrics


def slices(examples: Sequence[Example], *, by_part: bool = True) -> dict[str, list[int]]:
    """The indices of each part's and each ``data_source``'s, by the prefix of their metrics."""
    found = defaultdict(list)
    for index, example in enumerate(examples):
        prefix = ""
        for name in filter(None, (example.part_name * by_part, example.data_source)):
            found[prefix := f"{prefix}{name}/"].append(index)
    return found


def _describe_episodes(episodes: Sequence[Episode], totals: Sequence[float | None]) -> Metrics:
    rewards, lengths, parts = given(totals), [x.sampled_count for x in episodes], defaultdict(list)
    for name, value in (entry for episode in episodes for entry in episode.score.parts.items()):
        parts[name].append(value)
    return {
        "reward": mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        **{name: mean(values) for name, values in parts.items()},
        "unscored_samples": len(episodes) - len(rewards),
        "response_length": fmean(lengths),
        "max_response_length": max(lengths),
        "stop_rate": fmean(x.last_row.finish_reason == "stop" for x in episodes),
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


def shares_of_flat_groups(episodes: Sequence[Episode], rewards: Sequence[float]) -> Metrics:
    """The share of prompts whose samples all have the same reward, in all and in each slice."""
    metrics, every = Metrics(), {"": list(range(len(episodes)))}
    for prefix, own in (every | slices([episode.example for episode in episodes])).items():
        groups = groupby(own, key=lambda index: episodes[index].group)
        are_flat = [len({rewards[index] for index in group}) == 1 for _, group in groups]
        metrics[f"{prefix}frac_reward_zero_std"] = fmean(are_flat)
    return metrics


@contextmanager
def timed(phase: str, metrics: Metrics) -> Iterator[None]:
    """Add the block's duration to ``metrics``, as ``PHASE_seconds``."""
    start = work_clock()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    metrics[f"{phase}_seconds"] = work_clock() - start
