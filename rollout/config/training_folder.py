"""The ``output_dir`` of a training run, and the checkpoint that the run starts from."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rollout.config import components, output_dir, saved
from rollout.config.train_config import TrainConfig
from rollout.errors import InputError
from rollout.files import writing
from rollout.logger import Logger
from rollout.terminal import say
from rollout.trainer import checkpoint
from rollout.trainer.checkpoint import Checkpoints
from rollout.trainer.folder import (
    CHECKPOINTS,
    EVALUATIONS,
    METRICS,
    POLICY,
    RunFolder,
    copy_history,
    count_rows,
)

_ORIGIN_KEY = "resume_from_checkpoint"  # the saved config keeps a path there
# What may also change when a training run resumes.
_FREE_KEYS = (
    "max_steps", "num_steps", "max_kl", "keep_best", "rewards", "max_failed_share",
    "environment", "environment_factory", "agent", "tools", "tool_parser", "max_environments",
    "dynamic_sampling_tries", "forward_batch_size", "gradient_accumulation_steps",
    "max_tokens_per_pass", "enable_activation_checkpointing", "save_every_n_steps",
    "keep_checkpoints", "eval.every_n_steps", "log_every_n_steps", "log_samples_every_n_steps",
    "log_peak_memory_stats", "profiler",
)  # fmt: skip
# All else may change when a new folder starts from another run's checkpoint.
_KEYS_OF_THE_MODELS = (
    "policy_model", "checkpointer", "reference_model", "ref_policy_checkpointer", "value_model",
    "value_checkpointer", "reward_and_value_model", "teacher_model", "teacher_checkpointer", "lora",
    "train_vision_tower", "tokenizer", "dtype", "seed",
)  # fmt: skip
# If only these do, it is no new stage: groups in flight go on, and the last evaluation still holds.
_KEYS_WITHIN_A_STAGE = {
    "optimizer", "lr_scheduler", "value_lr", "clip_grad_norm", "fp32_master_weights",
    *saved.FREE_KEYS, *_FREE_KEYS,
} - {"dataset.source", "rewards"}  # fmt: skip


class TrainingFolder(RunFolder):
    """The folder of a run that has a config, with which it is compared before it resumes."""

    def __init__(self, cfg: TrainConfig) -> None:
        super().__init__(cfg.folder)
        self._cfg, self.resumes = cfg, cfg.resume_from_checkpoint is True
        self.metrics, self.checkpoints, self.policy = (
            self.path / x for x in (METRICS, CHECKPOINTS, POLICY)
        )

    def open_logger(self) -> Logger:
        self.save_config()  # it now has the budgets, and any resume has accepted it
        return output_dir.open_logger(self._cfg)

    def profiler(self) -> AbstractContextManager[Any]:
        if not (node := self._cfg.torchtune.profiler) or not node.get("enabled"):
            return super().profiler()
        return components.build("profiler", node, output_dir=str(self.path / "profile"))[0]

    def inspect(self) -> Path | None:
        """Refuse a folder that this run must not write to. Returns the checkpoint to start from."""
        if self._has_only_evaluated():
            raise InputError(
                f"output_dir: {self.path / EVALUATIONS} already holds results, of a run that only "
                "evaluated. Choose another output_dir."
            )
        output_dir.require_usable(self.metrics, self.checkpoints, self.policy, resume=self.resumes)
        if found := Checkpoints(self.checkpoints).saved():
            checkpoint.read_progress(found[-1])
            saved.require_as_saved(self._cfg, self.path, _FREE_KEYS)
            return found[-1]
        origin = self._origin()
        first_step = 0 if origin is None else checkpoint.read_progress(origin).step
        steps = count_rows(self.metrics)
        self._require_nothing_to_lose(steps - first_step)
        if steps > first_step:
            saved.require_as_saved(self._cfg, self.path, _FREE_KEYS)
        if origin is not None:
            self._changes_from(origin)
        return origin

    def claim(self) -> tuple[Path | None, bool]:
        """``inspect`` again, under the folder's lock, and mark a new folder as this run's.

        Returns ``start`` and ``is_new_stage``.
        """
        start, is_new_stage = self.inspect(), False
        if start is not None:
            checkpoint.verify(start)
        if start is None or start.parent != self.checkpoints:
            with writing(self.metrics):
                self.metrics.write_bytes(b"")
            self.save_config()
            if start is not None:
                is_new_stage = self._say_changes(start)
                step = checkpoint.read_progress(start).step
                # A new stage evaluates at its start, perhaps on other prompts or at other lengths.
                copy_history(checkpoint.run_folder(start), self.path, step, step - is_new_stage)
            if self.resumes:
                say("The run ended before its first checkpoint, so it starts again")
        return start, is_new_stage

    def _say_changes(self, origin: Path) -> bool:
        """Returns whether the run may sample otherwise than the one that it starts from."""
        if changes := self._changes_from(origin):
            say("Compared with the checkpoint's run:")
            say("\n".join(f"  {key} is {text}" for key, text in changes.items()))
        return not all(saved.is_among(key, _KEYS_WITHIN_A_STAGE) for key in changes)

    def save_config(self) -> None:
        origin = saved.escape(str(path)) if (path := self._origin()) else False
        saved.save(self._cfg.saved_form | {_ORIGIN_KEY: origin}, self.path)

    def _has_only_evaluated(self) -> bool:
        """Then its evaluation is a result. A run that failed in its first step has left none."""
        has_evaluated = count_rows(self.path / EVALUATIONS) > 0
        return has_evaluated and saved.saved_values(self.path).get("max_steps") == 0

    def _origin(self) -> Path | None:
        """The other run's checkpoint from which this folder's run starts, or once started."""
        path = self._cfg.resume_from_checkpoint
        if self.resumes:
            path = saved.saved_values(self.path).get(_ORIGIN_KEY)
        return Path(path) if isinstance(path, str) else None

    def _require_nothing_to_lose(self, steps: int) -> None:
        """With no checkpoint, the run starts again. That is wrong if it must have saved one."""
        save_every = saved.saved_values(self.path).get("save_every_n_steps") if steps > 0 else None
        was_due = isinstance(save_every, int) and steps > save_every
        if was_due or any(self.policy.glob("*")):
            raise InputError(
                f"cannot resume: there is no checkpoint in {self.checkpoints}, and starting again "
                "would replace the results beside it. Choose another output_dir."
            )

    def _changes_from(self, origin: Path) -> dict[str, str]:
        """A checkpoint that was moved out of its run's folder has no config to compare with."""
        source = checkpoint.run_folder(origin)
        if not (source / saved.FILE_NAME).exists():
            return {}
        changes = saved.changes(self._cfg, source)
        if "optimizer._component_" in changes:
            before = saved.saved_values(source)["optimizer._component_"]
            raise InputError(
                f"cannot resume: {origin} holds the state of {before}. The optimizer's settings "
                "may change, but not its class."
            )
        for key, text in changes.items():
            if saved.is_among(key, _KEYS_OF_THE_MODELS):
                raise InputError(
                    f"cannot resume: {key} is {text}. A run from a checkpoint keeps its models."
                )
        return changes
