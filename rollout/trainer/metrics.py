"""The metrics of a batch. docs/training.md says what each means."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import Tensor

from rollout.advantages import group_sizes
from rollout.algorithms.algorithm import LOGGED
from rollout.kernels.clock import work_clock
from rollout.losses import token_mean
from rollout.result import Rollouts
from rollout.rewards.episodes import Score
from rollout.trainer.experience import Experience, Metrics


def describe(experience: Experience) -> Metrics:
    """What can be said of a batch before any further forward."""
    out, scores = experience.out, [episode.score for episode in experience.episodes]
    given, lengths = _given(experience.totals), [x.sampled_count for x in experience.episodes]
    logged = defaultdict(list)
    for name, value in (entry for score in scores for entry in score.logged):
        logged[LOGGED + name].append(value)
    return {
        "reward": _mean(given),
        "reward_std": pstdev(given) if given else None,
        **{name: _mean(_given(values)) for name, values in (_parts(scores) | logged).items()},
        "unscored_samples": len(scores) - len(given),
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


def rewards_that_failing_cannot_raise(scores: Sequence[Score], earlier: Metrics) -> Metrics:
    """An evaluation's mean rewards. A failed episode counts as the lowest so far, or as 0.

    Args:
        earlier: The metrics of the evaluation before, which have the lowest rewards up to then.
    """
    metrics, failed = Metrics(), [score.failure is not None for score in scores]
    parts = {name: x for name, x in _parts(scores).items() if not name.endswith("/timed_out")}
    for name, values in {"reward": [score.total for score in scores], **parts}.items():
        whole = _given(x for x, has_failed in zip(values, failed, strict=True) if not has_failed)
        lowest = min(_given([0.0, earlier.get(f"lowest/{name}"), *whole]))
        metrics |= {name: _mean(whole + [lowest] * sum(failed)), f"lowest/{name}": lowest}
    return metrics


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


def _parts(scores: Sequence[Score]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for score in scores for name in score.parts)
    return {name: [score.parts.get(name) for score in scores] for name in names}


def _given(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


@contextmanager
def timed(phase: str, metrics: Metrics) -> Iterator[None]:
    """Add the block's duration to ``metrics``, as ``PHASE_seconds``."""
    start = work_clock()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    metrics[f"{phase}_seconds"] = work_clock() - start
