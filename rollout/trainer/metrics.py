"""The metrics of a batch. docs/training.md says what each means."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean, pstdev

import torch
from torch import Tensor

from rollout.advantages import group_sizes
from rollout.algorithms.algorithm import LOGGED
from rollout.evaluation import Metrics, given, mean
from rollout.kernels.device import work_clock
from rollout.losses import token_mean
from rollout.result import Rollouts
from rollout.trainer.experience import Experience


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
        metrics["kl"] = (logprobs - reference).sum(1).mean().item()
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
