"""The training loop: steps, evaluations and checkpoints, until the run ends or is stopped."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import set_seed

from rollout.algorithms.algorithm import LOGGED, Algorithm
from rollout.data.examples import derive_seed, fingerprint
from rollout.distributed.ranks import require_equal, run_on_first
from rollout.engine.sampling_mask import layout_with_sets
from rollout.engine.snapshot import Form
from rollout.errors import Diverged, InputError, NonFiniteLogits
from rollout.fitting import Run
from rollout.models.images import ImageToken, has_images
from rollout.models.transformers.vision import frozen_towers
from rollout.rewards.calling import Position
from rollout.terminal import say
from rollout.trainer import checkpoint, first_weights
from rollout.trainer.backlog import Backlog
from rollout.trainer.checkpoint import Checkpoints, Progress
from rollout.trainer.collector import Collector
from rollout.trainer.experience import describe, timed, training_rewards
from rollout.trainer.export import Exporter
from rollout.trainer.folder import (
    CHECKPOINTS,
    EVALUATIONS,
    METRICS,
    POLICY,
    RunFolder,
    best_checkpoint,
    best_step,
    read_rows,
    require_metric,
)
from rollout.trainer.learner import Learner
from rollout.trainer.monitor import Monitor
from rollout.trainer.options import TrainOptions
from rollout.trainer.signals import Signals, Stopped
from rollout.trainer.updater import Updater
from rollout.usercode.deadlines import with_last_resort


class Trainer:
    """Every rank makes one and runs it. The first alone has a monitor, and writes files."""

    def __init__(
        self,
        algorithm: Algorithm,
        collector: Collector,
        updater: Updater,
        options: TrainOptions,
        folder: RunFolder,
    ) -> None:
        self.algorithm, self.collector, self.updater = algorithm, collector, updater
        self._options, self._steps, self._folder = options, options.max_steps or 0, folder
        task, ranks = self._task, self._ranks = collector.task, collector.link.ranks
        self._learner, self._signals = Learner(algorithm, updater, options, ranks), Signals(ranks)
        self._checkpoints = Checkpoints(folder.path / CHECKPOINTS, ranks)
        # The hash covers the rows that are left out too, as a new folder may hold out others.
        self._prompts = fingerprint(task.examples)
        require_equal("the dataset's tokens", (self._prompts, fingerprint(task.held_out)), ranks)
        self._first_weights = first_weights.checksums(algorithm, ranks)
        reference = algorithm.reference
        self._reference = reference.weights if reference and reference.is_in_checkpoints else {}
        # A checkpoint cannot hold the state of an environment, nor therefore its rows.
        self._can_save_rows = not task.environments.has_turns
        self.step = self._saved_step = self._updates_in_whole_steps = 0
        self._backlog = Backlog()
        self._usable: Path | None = None  # the newest checkpoint that a finite update has followed
        self._monitor: Monitor | None = None

    def run(self, exporter: Exporter) -> Run:
        """Train from the folder's ``start``, and export the policy."""
        path = self._folder.path
        with ExitStack() as stack, self._signals.installed(), with_last_resort(self._save_and_exit):
            stack.callback(self.collector.close)
            if not self._options.train_vision_tower:
                stack.enter_context(frozen_towers())
            if self._folder.start is not None:
                self._resume(self._folder.start)
            self._announce()
            if self._ranks.is_first:
                self._monitor = Monitor(self._folder, self.collector, self._options, self.step)
                stack.enter_context(closing(self._monitor))
            with self._folder.profiler() if self._ranks.is_first else nullcontext() as profiler:
                self._train(after_step=getattr(profiler, "step", lambda: None))
            if self._steps:
                self._finish(exporter)
            else:
                say(f"The evaluation is in {path / EVALUATIONS}")
            return Run(
                metrics=self._ask_monitor(lambda _: read_rows(path / METRICS)),
                evaluations=self._ask_monitor(lambda _: read_rows(path / EVALUATIONS)),
                policy=self.algorithm.policy,
                output_dir=path,
                best_checkpoint=self._best_checkpoint(),
            )

    def _train(self, after_step: Callable[[], object]) -> None:
        options = self._options
        if self._monitor is not None and options.keep_best:  # before it deletes any checkpoint
            require_metric(self._monitor.evaluations.rows, options.keep_best)
        try:
            while self.step < self._steps and self._kl_past_limit() is None:
                if self.step == 0 or _is_due(self.step, options.eval.every_n_steps):
                    self._evaluate()
                follows_checkpoint = self.step == self._saved_step
                self._take_step()
                if follows_checkpoint:
                    self._trust_newest_checkpoint()
                if _is_due(self.step, options.save_every_n_steps):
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

    def _take_step(self) -> None:
        """Generate, reward, score, update."""
        seed, collector = self._seed_generators("step", self.step), self.collector
        experience, backlog = collector.collect(self._backlog, seed, self._position())
        rewards = training_rewards(experience.episodes, collector.options)
        metrics = describe(experience)
        with ExitStack() as stack:  # once weights change, a signal waits until the step is recorded
            learned = self._learner.learn(
                experience, rewards, seed, lambda: stack.enter_context(self._signals.deferred())
            )
            for name, value in learned.items():  # a reward and the loss may log the same name
                metrics[name.replace(LOGGED, f"{LOGGED}loss/") if name in metrics else name] = value
            if self.step == 0:
                self._checkpoints.require_can_hold(self.updater)
            if self._monitor is not None:
                self._monitor.add_step(self.step + 1, experience, metrics)
            self.step, self._backlog = self.step + 1, backlog
            self._updates_in_whole_steps = self.updater.updates_begun

    def _evaluate(self) -> None:
        """Evaluate with the same random numbers each time, so that only the policy differs."""
        options, task = self._options.eval, self._task
        done = self._ask_monitor(lambda monitor: [row["step"] for row in monitor.evaluations.rows])
        if not task.held_out or (self._steps and self.step in done):
            return
        seed = self._seed_generators("evaluate")
        sampling = replace(task.sampling, n=options.n)
        if options.temperature is not None:
            sampling.temperature = options.temperature
        experience = self.collector.evaluate(sampling, seed, self._position())
        metrics = describe(experience)
        with timed("score", metrics):
            metrics |= self._learner.divergences(experience.out)
        if self.collector.rewards or task.environments.has_agent:
            earlier = self._ask_monitor(lambda monitor: [{}, *monitor.evaluations.rows][-1])
            scores = [(episode.group, episode.score) for episode in experience.episodes]
            metrics |= options.summary(scores, len(task.held_out), options.n, earlier)
        self._ask_monitor(lambda monitor: monitor.add_evaluation(self.step, experience, metrics))
        if self._steps and self._ask_monitor(self._is_best_so_far):
            self._save()

    def _announce(self) -> None:
        task, policy, ranks = self._task, self.algorithm.policy, self._ranks.size
        if not self._steps:
            say(f"Evaluating {len(task.held_out)} prompts x {self._options.eval.n} samples")
            return
        if task.left_out:
            say(f"Left {len(task.left_out)} prompts out of training, as they are also held out")
        trained = sum(x.numel() for x in self.updater.weights.values())
        weight = next(policy.parameters())
        sharded = f", sharded over {ranks} processes" if ranks > 1 else ""
        if showing := sum(has_images(x.tokens) for x in self.collector.examples):
            say(f"{showing} of the prompts to train on have images")
        say(
            f"{self._steps} steps of {self.collector.options.batch_size} prompts x "
            f"{task.sampling.n} samples, from {len(self.collector.examples)} prompts with "
            f"{len(task.held_out)} more held out. Training {trained:,} weights on {weight.device}, "
            f"{str(weight.dtype).removeprefix('torch.')}{sharded}. Writing to {self._folder.path}"
        )

    def _finish(self, exporter: Exporter) -> None:
        """Export the policy, and say how the run has ended."""
        kl, path, options = self._kl_past_limit(), self._folder.path / POLICY, self._options
        longest = max((example.tokens for example in self.collector.examples[:100]), key=len)
        real_text = [token for token in longest if not isinstance(token, ImageToken)]
        exporter.export(self.algorithm.policy, path, real_text, self._task.stop_tokens, self._ranks)
        self._trust_newest_checkpoint()
        if self._monitor is not None:
            self._monitor.finish()
        say(f"The policy is in {path}")
        if best := self._best_checkpoint():
            say(f"The best checkpoint by {options.keep_best} is {best}, for rollout export")
        if kl is not None:
            say(f"Stopped at step {self.step}: its KL of {kl:.3g} is above max_kl={options.max_kl}")

    def _resume(self, path: Path) -> None:
        """Go on from a checkpoint of this run, or start from one of another."""
        is_own = path.parent == self._checkpoints.folder
        if not path.exists():
            raise InputError(f"cannot resume: every machine must be able to read {path}")
        progress = checkpoint.read_progress(path)
        if progress.prompts != self._prompts:
            problem = f"the dataset's prompts are not those of {path}"
            has_any = any(has_images(x.tokens) for x in self._task.examples)
            raise InputError(f"cannot resume: {problem}{', or an image has changed' * has_any}")
        if self._steps and progress.left_out != self._task.left_out:
            if is_own:
                raise InputError(
                    f"cannot resume: other prompts are now held out of training than in {path}. "
                    f"Restore them, or give resume_from_checkpoint={path} and a new output_dir."
                )
            say("Other prompts are now held out of training, so the rest come in a new order")
        progress.require_first_weights(self._first_weights, path)
        checkpoint.load(path, self.updater, keep_settings=not is_own)
        checkpoint.load_reference(path, self._reference)
        self.step = progress.step
        place = progress.place or progress.step * self.collector.options.batch_size
        saved, form = checkpoint.read_unfinished(path), Form(layout_with_sets(self._task.sampling))
        self._backlog = Backlog.from_json(place, saved, form, with_rows=self._can_save_rows)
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
        if progress.step >= self._steps > 0:
            say(f"It has done {progress.step} steps already. To train on, raise max_steps.")

    def _trust_newest_checkpoint(self) -> None:
        """A finite update has followed it, or the run has ended well. Only now do older ones go."""
        self._checkpoints.prune(self._options.keep_checkpoints, self._best_checkpoint())
        self._usable = next(reversed(self._checkpoints.saved()), None)

    def _best_checkpoint(self) -> Path | None:
        """Every rank must ask."""
        if (metric := self._options.keep_best) is None:
            return None
        return self._ask_monitor(
            lambda monitor: best_checkpoint(monitor.evaluations.rows, metric, self._checkpoints)
        )

    def _kl_past_limit(self) -> float | None:
        """The last step's KL, if that is above ``max_kl``. Every rank must ask."""
        if self._options.max_kl is None:
            return None
        rows = self._ask_monitor(lambda monitor: monitor.metrics.rows[-1:])
        return rows[0]["kl"] if rows and (rows[0]["kl"] or 0) > self._options.max_kl else None

    def _is_best_so_far(self, monitor: Monitor) -> bool:
        metric, rows = self._options.keep_best, monitor.evaluations.rows
        if metric is None:
            return False
        require_metric(rows, metric)
        return best_step(rows, metric, {*self._checkpoints.by_step(), self.step}) == self.step

    def _save(self) -> None:
        if self.step == self._saved_step:
            return
        with self._signals.deferred():
            self._saved_step = self.step  # a save that fails is not tried again
            progress = Progress(
                step=self.step,
                seed=self.collector.seed,
                prompts=self._prompts,
                place=self._backlog.place,
                first_weights=self._first_weights,
                stop_tokens=self._task.stop_tokens,
                left_out=self._task.left_out,
            )
            unfinished = self._backlog.to_json(self._ranks, with_rows=self._can_save_rows)
            self._checkpoints.save(progress, self.updater, unfinished, self._reference)

    def _save_and_exit(self) -> None:
        """Another thread calls this, while the main one is stuck in a reward or an environment."""
        try:
            if self._ranks.size == 1:
                self._save()
        finally:
            message = "error: a reward or an environment is past its time limit, and cannot be "
            print(message + "interrupted. For a reward, set workers.", file=sys.stderr, flush=True)
            os._exit(1)

    def _position(self) -> Position:
        epoch = self._backlog.place / len(self.collector.examples or self._task.examples)
        return Position(self.step, self._steps, epoch)

    def _can_save_after(self, error: BaseException) -> bool:
        """Saving needs every rank, and the weights of a whole step that still give logits."""
        if isinstance(error, NonFiniteLogits):
            return False
        has_all_ranks = self._ranks.size == 1 or (isinstance(error, Stopped) and error.on_all_ranks)
        return has_all_ranks and self.updater.updates_begun == self._updates_in_whole_steps

    def _seed_generators(self, *purpose: str | int) -> int:
        """Seed the global generators, from which rewards may draw, and return the step's seed."""
        seed = derive_seed(self.collector.seed, *purpose)
        set_seed((seed + self._ranks.rank) % 2**32)
        return seed

    def _ask_monitor(self, question: Callable[[Any], Any]) -> Any:
        """The first rank's answer, on every rank."""
        return run_on_first(lambda: question(self._monitor), self._ranks)


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
