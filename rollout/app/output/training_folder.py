"""The ``output_dir`` of a training run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rollout.app.config import saved
from rollout.app.config.trees import Tree
from rollout.app.output import folder
from rollout.app.output.history import count_rows
from rollout.app.output.terminal import say
from rollout.errors import InputError
from rollout.train import checkpoint
from rollout.train.checkpoint import Checkpoints


@dataclass(frozen=True, kw_only=True)
class TrainingFolder:
    path: Path
    resumes: bool
    config: Tree  # in the form in which it is saved
    free_keys: Sequence[str]  # those that may differ from the saved config's
    save_every: int | None

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def policy(self) -> Path:
        return self.path / "policy"

    def inspect(self) -> Path | None:
        """Refuse a folder that this run must not write to. Returns the checkpoint to resume."""
        folder.require_usable(self.metrics, self.checkpoints, self.policy, resume=self.resumes)
        found, steps = Checkpoints(self.checkpoints).saved(), count_rows(self.metrics)
        was_due = self.save_every is not None and steps > self.save_every
        if found:
            checkpoint.read_progress(found[-1])
        elif was_due or any(self.policy.glob("*")):
            raise InputError(
                f"cannot resume: there is no checkpoint in {self.checkpoints}, and starting again "
                "would replace the results beside it. Choose another output_dir."
            )
        if found or steps:
            saved.require_as_saved(self.config, self.path, free=self.free_keys)
        return found[-1] if found else None

    def claim(self) -> Path | None:
        """``inspect`` again, under the folder's lock, and mark a new folder as this run's."""
        last_checkpoint = self.inspect()
        if last_checkpoint is None:
            self.metrics.touch()
            self.save_config()
            if self.resumes:
                say("The run ended before its first checkpoint, so it starts again")
        return last_checkpoint

    def save_config(self) -> None:
        saved.save(self.config, self.path)
