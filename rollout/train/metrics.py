"""The metrics of a batch. docs/training.md says what each means."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

from rollout.losses import token_mean
from rollout.result import Rollouts

Metrics = dict[str, float | None]


def batch_metrics(
    out: Rollouts, rewards: dict[str, list[float]], reference: Tensor | None
) -> Metrics:
    metrics: Metrics = {name: fmean(values) for name, values in rewards.items()}
    metrics |= {
        "kl": None if reference is None else (out.logprobs - reference).sum(1).mean().item(),
        "entropy": token_mean(out.entropy, out.response_mask).item(),
        "response_length": fmean(out.response_mask.sum(1).tolist()),
        "stop_rate": out.finish_reasons.count("stop") / len(out),
        "generated_tokens": out.stats.generated,
    }
    if out.stats.drafted:
        metrics["acceptance_rate"] = out.stats.acceptance_rate
    return metrics


def mean_turns(out: Rollouts) -> float:
    starts_later_turn = out.response_mask[:, 1:] & ~out.response_mask[:, :-1]
    return 1 + int(starts_later_turn.sum()) / len(out)


@contextmanager
def timed(phase: str, metrics: Metrics) -> Iterator[None]:
    """Add the block's duration to ``metrics``, as ``PHASE_seconds``."""
    start = time.perf_counter()
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    metrics[f"{phase}_seconds"] = time.perf_counter() - start
