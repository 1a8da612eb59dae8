"""The folder of a training run."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from rollout.logger import Logger, TextFile

METRICS, EVALUATIONS, SAMPLES = "metrics.jsonl", "eval.jsonl", "samples.jsonl"
CHECKPOINTS, POLICY = "checkpoints", "policy"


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
