"""The folder of a training run, and its JSONL files, whose rows are in the order of their steps."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Any

from rollout.files import json_lines, write_text, writing
from rollout.logger import Logger, TextFile

METRICS, EVALUATIONS, SAMPLES = "metrics.jsonl", "eval.jsonl", "samples.jsonl"
CHECKPOINTS, POLICY = "checkpoints", "policy"
VERSION = 1


class RunFolder:
    """Where a trainer writes. ``start`` is a checkpoint to go on from, of this run or another."""

    def __init__(self, path: Path, start: Path | None = None) -> None:
        self.path, self.start = path, start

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


def copy_rows(source: Path, target: Path, last_step: int) -> None:
    """Give a run that starts from another's checkpoint that run's rows up to ``last_step``."""
    lines = [line for line, _ in _read(source, last_step)]
    if lines:
        write_text(target, b"".join(lines).decode())


class History:
    """One such file. Opening it drops the rows after ``last_step``, which a resume makes again."""

    def __init__(self, path: Path, last_step: int) -> None:
        self.path, kept = path, list(_read(path, last_step))
        self.rows = [row for _, row in kept]
        if path.exists():
            os.truncate(path, sum(len(line) for line, _ in kept))

    def add(self, step: int, *values: dict[str, Any]) -> None:
        rows = [{"version": VERSION, "step": step, **each} for each in values]
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of its rows
        self.rows += rows


def _read(path: Path, last_step: int) -> Iterator[tuple[bytes, dict[str, Any]]]:
    return takewhile(lambda x: x[1]["step"] <= last_step, json_lines(path, VERSION, "step"))
