"""A training run's folder: its JSONL files, in the order of steps, and its best checkpoint."""

import json
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Any

from rollout.errors import InputError
from rollout.files import json_lines, write_text, writing
from rollout.logger import Logger, TextFile
from rollout.trainer.checkpoint import Checkpoints

METRICS, EVALUATIONS, SAMPLES = "metrics.jsonl", "eval.jsonl", "samples.jsonl"
EVALUATED_SAMPLES = "eval_samples.jsonl"
CHECKPOINTS, POLICY, IMAGES = "checkpoints", "policy", "images"
VERSION = 1
_LOWER_IS_BETTER = ("kl", "teacher_kl")


class RunFolder:
    """Where a trainer writes. ``start`` is a checkpoint to go on from, of this run or another."""

    def __init__(self, path: Path, start: Path | None = None) -> None:
        self.path, self.start = path, start
        self.is_new_stage = False  # whether that is another's, which sampled or learned otherwise

    def open_logger(self) -> Logger:
        """The first rank calls this once the run is sure to start."""
        return Logger(TextFile(self.path / "logs"), self.path / "logs")

    def profiler(self) -> AbstractContextManager[Any]:
        """The context of the first rank's steps. If it gives an object, each calls its ``step``."""
        return nullcontext()


def count_rows(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.is_file() else 0


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [row for _, row in _read(path, sys.maxsize)]


def copy_history(source: Path, target: Path, last_step: int, last_evaluation: int) -> None:
    """Give a run that starts from another's checkpoint that run's rows so far, and their images."""
    ends = dict.fromkeys((METRICS, SAMPLES), last_step) | {EVALUATIONS: last_evaluation}
    for name, end in ends.items():
        lines = [line for line, _ in _read(source / name, end)]
        if lines or (target / name).exists():  # from a start that has failed
            write_text(target / name, b"".join(lines).decode())
    if (source / IMAGES).is_dir():
        shutil.copytree(source / IMAGES, target / IMAGES, dirs_exist_ok=True)


def drop_rows_after(path: Path, step: int) -> None:
    """A resume makes those again."""
    if path.exists():
        os.truncate(path, sum(len(line) for line, _ in _read(path, step)))


def add_rows(path: Path, step: int, *values: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the rows as they are written."""
    rows = [{"version": VERSION, "step": step, **each} for each in values]
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
        file.flush()
        os.fsync(file.fileno())  # a checkpoint must never be ahead of its rows
    return rows


def _read(path: Path, last_step: int) -> Iterator[tuple[bytes, dict[str, Any]]]:
    return takewhile(lambda x: x[1]["step"] <= last_step, json_lines(path, VERSION, "step"))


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
    sign = -1 if metric.rpartition("/")[2] in _LOWER_IS_BETTER else 1
    return max(rows, key=lambda row: sign * row[metric])["step"] if rows else None


def best_checkpoint(
    evaluations: Sequence[dict[str, Any]], metric: str, checkpoints: Checkpoints
) -> Path | None:
    by_step = checkpoints.by_step()
    step = best_step(evaluations, metric, by_step)
    return None if step is None else by_step[step]
