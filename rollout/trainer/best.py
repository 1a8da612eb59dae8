"""Which of a run's checkpoints is the best, by a metric of its evaluations."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from rollout.errors import InputError
from rollout.trainer.checkpoint import Checkpoints

_LOWER_IS_BETTER = ("kl", "teacher_kl")


def require_metric(evaluations: Sequence[dict[str, Any]], metric: str) -> None:
    """Refuse a metric that none of the evaluations so far has, if there are any."""
    names = dict.fromkeys(x for row in evaluations for x in row if isinstance(row[x], float))
    if evaluations and metric not in names:
        problem = f"an evaluation has no metric {metric}. It has {', '.join(names)}."
        raise InputError(f"keep_best: {problem}")


def best_step(
    evaluations: Sequence[dict[str, Any]], metric: str, among: Collection[int]
) -> int | None:
    """The step with the best evaluation. Of equal ones, the first."""
    rows = [row for row in evaluations if row["step"] in among and row.get(metric) is not None]
    sign = -1 if metric in _LOWER_IS_BETTER else 1
    return max(rows, key=lambda row: sign * row[metric])["step"] if rows else None


def best_checkpoint(
    evaluations: Sequence[dict[str, Any]], metric: str, checkpoints: Checkpoints
) -> Path | None:
    by_step = checkpoints.by_step()
    step = best_step(evaluations, metric, by_step)
    return None if step is None else by_step[step]
