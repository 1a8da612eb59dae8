"""The training loop: steps, evaluations and checkpoints, until the run ends or is stopped."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import set_seed

from rollout.app.output.monitor import Monitor
from rollout.app.output.terminal import say
from rollout.app.training.best import best_checkpoint, best_step, require_metric
from rollout.app.training.signals import Signals, Stopped
from rollout.components.deadlines import with_last_resort
from rollout.distributed.groups import require_equal, run_on_first
from rollout.errors import Diverged, InputError, NonFiniteLogits
from rollout.train import checkpoint
from rollout.train.backlog import Backlog
from rollout.train.checkpoint import Checkpoints, Progress
from rollout.train.data import Example, Position, derive_seed, example_at, fingerprint
from rollout.train.step import Trainer


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    steps: int
    seed: int
    shuffle: bool
    evaluate_every: int | None
    save_every: int | None
    keep_checkpoints: int
    best_metric: str | None  # of the evaluations. The checkpoint that is best by it is kept too
    max_kl: float | None


@dataclass(frozen=True)
class Identity:
    """What a checkpoint records of the run, beside its state."""

    prompts: str  # their fingerprint
    left_out: list[int]  # those of them that are not trained on, as they are also held out
    first_weights: dict[str, str]  # checksums of the weights that it depends on and does not hold
    reference_adapters: Mapping[str, Tensor]  # the first values of the policy's, which it holds
    stop_tokens: list[int]


class TrainingLoop:
    """Every rank runs it. The first alone has a monitor and writes files."""

    def __init__(
        self,
        trainer: Trainer,
        examples: list[Example],
        held_out: list[Example],
        identity: Identity,
        checkpoints: Checkpoints,
        signals: Signals,
        settings: LoopSettings,
    ) -> None:
        self._trainer, self._examples, self._held_out = trainer, examples, held_out
        self._checkpoints, self._signals, self._settings = checkpoints, signals, settings
        self._group, self._identity = trainer.group, identity
        both = identity.prompts, fingerprint(held_out)
        require_equal("the dataset's tokens", both, self._group)
        self.step = self._saved_step = 0
        self._backlog, self._updates_in_whole_steps = Backlog(), 0
        # A checkpoint cannot hold the state of an environment, nor therefore its rows.
        self._can_save_rows = not trainer.collector.settings.interaction.has_turns
        self._usable: Path | None = None  # the newest checkpoint that a finite update has followed
        self._monitor: Monitor | None = None

    def resume(self, path: Path) -> None:
        """Go on from a checkpoint of this run, or start from one of another."""
        is_own = path.parent == self._checkpoints.folder
        if not path.exists():
            raise InputError(f"cannot resume: every machine must be able to read {path}")
        progress = checkpoint.read_progress(path)
        if progress.prompts != self._identity.prompts:
            raise InputError(f"cannot resume: the dataset's prompts are not those of {path}")
        if self._settings.steps and progress.left_out != self._identity.left_out:
            if is_own:
                raise InputError(
                    f"cannot resume: other prompts are now held out of training than in {path}. "
                    f"Restore them, or give resume_from_checkpoint={path} and a new output_dir."
                )
            say("Other prompts are now held out of training, so the rest come in a new order")
        progress.require_first_weights(self._identity.first_weights, path)
        checkpoint.load(path, self._trainer.updater, keep_settings=not is_own)
        checkpoint.load_reference(path, self._identity.reference_adapters)
        self.step = progress.step
        place = progress.place or progress.step * self._trainer.settings.rules.batch_size
        unfinished = checkpoint.read_unfinished(path)
        self._backlog = Backlog.from_json(place, unfinished, with_rows=self._can_save_rows)
        if is_own:
            self._saved_step = progress.step
            # A checkpoint is saved only after updates have followed the one before it.
            self._usable = next(reversed(self._checkpoints.saved()[:-1]), None)
        say(f"Resuming from {path}")
        if self._backlog.groups and not self._can_save_rows:
            say(
                f"A checkpoint cannot hold an environment's state, so the "
                f"{len(self._backlog.groups)} groups that were in flight start again"
            )
        if progress.step >= self._settings.steps > 0:
            say(f"It has done {progress.step} steps already. To train on, raise max_steps.")

    def run(self, monitor: Monitor | None, after_step: Callable[[], object]) -> None:
        with with_last_resort(self._save_and_exit):
            self._run(monitor, after_step)

    def _run(self, monitor: Monitor | None, after_step: Callable[[], object]) -> None:
        settings, self._monitor = self._settings, monitor
        if monitor is not None and settings.best_metric:  # before any checkpoint is deleted by it
            require_metric(monitor.evaluations.rows, settings.best_metric)
        try:
            while self.step < settings.steps and self.kl_past_limit() is None:
                if self.step == 0 or _is_due(self.step, settings.evaluate_every):
                    self._evaluate()
                follows_checkpoint = self.step == self._saved_step
                self._take_step()
                if follows_checkpoint:
                    self.trust_newest_checkpoint()
                if _is_due(self.step, settings.save_every):
                    self._save()
                after_step()
        except BaseException as error:  # such as a signal, or a reward that failed
            if self._can_save_after(error):
                self._save()
            if isinstance(error, Diverged) and self._usable is not None:
                error.parts.append(
                    f"\nThe last checkpoint that proved usable is {self._usable}. To go on from "
                    f"it, add resume_from_checkpoint={self._usable} with a new output_dir and a "
                    "lower optimizer.lr."
                )
            raise
        self._save()
        self._evaluate()

    def trust_newest_checkpoint(self) -> None:
        """A finite update has followed it, or the run has ended well. Only now do older ones go."""
        self._checkpoints.prune(self._settings.keep_checkpoints, self.best_checkpoint())
        self._usable = next(reversed(self._checkpoints.saved()), None)

    def best_checkpoint(self) -> Path | None:
        """Every rank must ask."""
        if (metric := self._settings.best_metric) is None:
            return None
        return self._ask_monitor(
            lambda monitor: best_checkpoint(monitor.evaluations.rows, metric, self._checkpoints)
        )

    def sample_tokens(self) -> list[int]:
        """Some real text, as token ids."""
        return max(self._examples[:100], key=lambda example: len(example.tokens)).tokens

    def kl_past_limit(self) -> float | None:
        """The last step's KL, if that is above ``max_kl``. Every rank must ask."""
        if self._settings.max_kl is None:
            return None
        rows = self._ask_monitor(lambda monitor: monitor.metrics.rows[-1:])
        return rows[0]["kl"] if rows and (rows[0]["kl"] or 0) > self._settings.max_kl else None

    def _take_step(self) -> None:
        settings, updater = self._settings, self._trainer.updater
        seed = self._seed_generators("step", self.step)
        order_seed = settings.seed if settings.shuffle else None
        with ExitStack() as stack:  # once weights change, a signal waits until the step is recorded
            experience, metrics, backlog = self._trainer.step(
                partial(example_at, self._examples, order_seed),
                self._backlog,
                seed,
                self._position(),
                before_update=lambda: stack.enter_context(self._signals.deferred()),
            )
            if self.step == 0:
                self._checkpoints.require_can_hold(updater)
            if self._monitor is not None:
                self._monitor.add_step(self.step + 1, experience, metrics)
            self.step, self._updates_in_whole_steps = self.step + 1, updater.updates_begun
            self._backlog = backlog

    def _evaluate(self) -> None:
        """Evaluate with the same random numbers each time, so that only the policy differs."""
        done = self._ask_monitor(lambda monitor: [row["step"] for row in monitor.evaluations.rows])
        only_evaluates = self._settings.steps == 0
        if self._held_out and (only_evaluates or self.step not in done):
            seed = self._seed_generators("evaluate")
            earlier = self._ask_monitor(lambda monitor: ([{}, *monitor.evaluations.rows])[-1])
            results = self._trainer.evaluate(self._held_out, seed, self._position(), earlier)
            self._ask_monitor(lambda monitor: monitor.add_evaluation(self.step, *results))
            if not only_evaluates and self._ask_monitor(self._is_best_so_far):
                self._save()

    def _is_best_so_far(self, monitor: Monitor) -> bool:
        metric, rows = self._settings.best_metric, monitor.evaluations.rows
        if metric is None:
            return False
        require_metric(rows, metric)
        return best_step(rows, metric, {*self._checkpoints.by_step(), self.step}) == self.step

    def _save(self) -> None:
        if self.step == self._saved_step:
            return
        with self._signals.deferred():
            self._saved_step = self.step  # a save that fails is not tried again
            identity = self._identity
            progress = Progress(
                step=self.step,
                seed=self._settings.seed,
                prompts=identity.prompts,
                place=self._backlog.place,
                first_weights=identity.first_weights,
                stop_tokens=identity.stop_tokens,
                left_out=identity.left_out,
            )
            unfinished = self._backlog.to_json(self._group, with_rows=self._can_save_rows)
            self._checkpoints.save(
                progress, self._trainer.updater, unfinished, identity.reference_adapters
            )

    def _save_and_exit(self) -> None:
        """Another thread calls this, while the main one is stuck in a reward or an environment."""
        try:
            if self._group.size == 1:
                self._save()
        finally:
            message = "error: a reward or an environment is past its time limit, and cannot be "
            print(message + "interrupted. For a reward, set workers.", file=sys.stderr, flush=True)
            os._exit(1)

    def _position(self) -> Position:
        epoch = self._backlog.place / len(self._examples)
        return Position(self.step, self._settings.steps, epoch)

    def _can_save_after(self, error: BaseException) -> bool:
        """Saving needs every rank, and the weights of a whole step that still give logits."""
        if isinstance(error, NonFiniteLogits):
            return False
        has_all_ranks = self._group.size == 1 or (isinstance(error, Stopped) and error.on_all_ranks)
        return has_all_ranks and self._trainer.updater.updates_begun == self._updates_in_whole_steps

    def _seed_generators(self, *purpose: str | int) -> int:
        """Seed the global generators, from which rewards may draw, and return the step's seed."""
        seed = derive_seed(self._settings.seed, *purpose)
        set_seed((seed + self._group.rank) % 2**32)
        return seed

    def _ask_monitor(self, question: Callable[[Any], Any]) -> Any:
        """The first rank's answer, on every rank."""
        return run_on_first(lambda: question(self._monitor), self._group)


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
