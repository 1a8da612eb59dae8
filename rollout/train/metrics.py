"""The metrics of a batch. docs/training.md says what each means."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, pstdev

import torch
from torch import Tensor

from rollout.advantages import group_sizes
from rollout.kernels.clock import work_clock
from rollout.losses import token_mean
from rollout.result import Rollouts
from rollout.train.data import Rewards

Metrics = dict[str, float | None]
LOGGED = "logged/"  # before a name that the user's code chose. It goes if the name is free


def reward_metrics(rewards: Rewards, totals: Sequence[float | None]) -> Metrics:
    given = _given(totals)
    metrics: Metrics = {"reward": _mean(given), "reward_std": pstdev(given) if given else None}
    metrics |= {name: _mean(_given(values)) for name, values in rewards.parts.items()}
    metrics |= {LOGGED + name: fmean(values) for name, values in rewards.logged.items()}
    return metrics | {"unscored_samples": len(totals) - len(given)}


def rewards_that_failing_cannot_raise(rewards: Rewards, earlier: Metrics) -> Metrics:
    """An evaluation's mean rewards. A failed sample counts as the lowest so far, or as 0.

    Args:
        earlier: The metrics of the evaluation before, which have the lowest rewards up to then.
    """
    metrics, failed = Metrics(), [x is not None for x in rewards.failures]
    parts = {name: x for name, x in rewards.parts.items() if not name.endswith("/timed_out")}
    for name, values in {"reward": rewards.totals, **parts}.items():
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


def sample_metrics(out: Rollouts) -> Metrics:
    lengths = out.response_mask.sum(1).tolist()
    metrics: Metrics = {
        "kl": None,
        "entropy": token_mean(out.entropy, out.response_mask).item(),
        "response_length": fmean(lengths),
        "max_response_length": max(lengths),
        "stop_rate": out.finish_reasons.count("stop") / len(out),
        "generated_tokens": out.stats.generated,
    }
    if out.stats.drafted:
        metrics["acceptance_rate"] = out.stats.acceptance_rate
    return metrics


def share_of_equal_groups(rewards: Tensor, prompt_index: Tensor) -> float:
    """The share of prompts whose samples all have the same reward."""
    groups = rewards.split(group_sizes(prompt_index))
    return fmean(bool((group == group[0]).all()) for group in groups)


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
