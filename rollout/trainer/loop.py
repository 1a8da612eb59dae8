"""The training loop: steps, evaluations and checkpoints, until the run ends or is stopped."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from functools import partial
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
from rollout.trainer.evaluator import evaluate
from rollout.trainer.experience import describe, training_rewards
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
from rollout.trainer.optimizer_state import encode_optimizer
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
        mix, ranks = self._mix, self._ranks = collector.mix, collector.link.ranks
        self._examples = [example for part in collector.order.examples for example in part]
        self._learner, self._signals = Learner(algorithm, updater, options, ranks), Signals(ranks)
        self._checkpoints = Checkpoints(folder.path / CHECKPOINTS, ranks)
        require_equal("the dataset's tokens", (mix.fingerprint, fingerprint(mix.held_out)), ranks)
        self._first_weights = first_weights.checksums(algorithm, ranks)
        reference = algorithm.reference
        self._reference = reference.weights if reference and reference.is_in_checkpoints else {}
        # A checkpoint cannot hold the state of an environment, nor therefore its rows.
        self._can_save_rows = not mix.has_turns
        self.step = self._saved_step = self._updates_in_whole_steps = 0
        self._backlog, self._start = Backlog(), Progress(0, collector.seed, mix.fingerprint)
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
        if self._monitor is not None and options.keep_best and not self._folder.is_new_stage:
            # Before it deletes any checkpoint. A new stage checks its own first evaluation.
            require_metric(self._monitor.evaluations, options.keep_best)
        try:
            while self.step < self._steps and self._kl_past_limit() is None:
                is_first = self.step == (self._start.step if self._folder.is_new_stage else 0)
                if is_first or _is_due(self.step, options.eval.every_n_steps):
                    self._evaluate()
                follows_checkpoint = self.step == self._saved_step
                self._take_step()
                if follows_checkpoint:
                    self._trust_newest_checkpoint()
                if _is_due(self.step, options.save_every_n_steps):
                    self._save()
                after_step()
        except BaseException as error:  # such as a signal, or a reward that failed
            if self.step > self._start.step and self._can_save_after(error):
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
            defer_signals = partial(stack.enter_context, self._signals.deferred())
            learned = self._learner.learn(experience, rewards, seed, defer_signals, self.step)
            for name, value in learned.items():  # a reward and the loss may log the same name
                metrics[name.replace(LOGGED, f"{LOGGED}loss/") if name in metrics else name] = value
            if self.step == 0:  # refuse an optimizer whose state a checkpoint cannot hold
                encode_optimizer(self.updater, self._ranks)
            if self._monitor is not None:
                self._monitor.add_step(self.step + 1, experience, metrics)
            self.step, self._backlog = self.step + 1, backlog
            self._updates_in_whole_steps = self.updater.updates_begun

    def _evaluate(self) -> None:
        last = self._ask_monitor(lambda monitor: [{}, *monitor.evaluations][-1])
        if not self._mix.evaluations or (self._steps and last.get("step") == self.step):
            return
        position = self._position()
        evaluation = evaluate(self.collector, self._learner, position, self._seed_generators, last)
        self._ask_monitor(lambda monitor: monitor.add_evaluation(self.step, evaluation))
        if self._steps and self._ask_monitor(self._is_best_so_far):
            self._save()

    def _announce(self) -> None:
        mix, policy, ranks = self._mix, self.algorithm.policy, self._ranks.size
        if not self._steps:
            for task in mix.evaluations:
                samples = f"{len(task.examples)} prompts x {task.sampling.n} samples"
                say(f"Evaluating {samples}{f' of {task.name}' * bool(task.name)}")
            return
        if mix.left_out:
            say(f"Left {len(mix.left_out)} prompts out of training, as they are also held out")
        trained = sum(x.numel() for x in self.updater.weights.values())
        weight = next(policy.parameters())
        sharded = f", sharded over {ranks} processes" if ranks > 1 else ""
        if showing := sum(has_images(x.tokens) for x in self._examples):
            say(f"{showing} of the prompts to train on have images")
        say(
            f"{self._steps} steps of {self.collector.options.batch_size} prompts x "
            f"{mix.sampling.n} samples, from {len(self._examples)} prompts with "
            f"{len(mix.held_out)} more held out. Training {trained:,} weights on {weight.device}, "
            f"{str(weight.dtype).removeprefix('torch.')}{sharded}. Writing to {self._folder.path}"
        )
        for part in (part for part in mix.parts if part.name):
            share = part.weight / sum(each.weight for each in mix.parts)
            say(f"  {part.name}: {len(part.to_train_on())} prompts, {share:.0%} of the draws")

    def _finish(self, exporter: Exporter) -> None:
        """Export the policy, and say how the run has ended."""
        kl, path, options = self._kl_past_limit(), self._folder.path / POLICY, self._options
        longest = max((example.tokens for example in self._examples[:100]), key=len)
        real_text = [token for token in longest if not isinstance(token, ImageToken)]
        exporter.export(self.algorithm.policy, path, real_text, self._mix.stop_tokens, self._ranks)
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
        if is_own:
            self._require_same_data(progress, path)
            self._saved_step = progress.step
            # A checkpoint is saved only after updates have followed the one before it.
            self._usable = next(reversed(self._checkpoints.saved()[:-1]), None)
        progress.require_first_weights(self._first_weights, path)
        checkpoint.load(path, self.updater, keep_settings=not is_own)
        checkpoint.load_reference(path, self._reference)
        self.step, self._start = progress.step, progress
        for task in () if self._folder.is_new_stage else self._mix.tasks:
            if progress.agents_with_numbers.get(task.key) == task.agent_name:  # it may be another
                task.environments.parts_with_numbers.add(task.key)
        say(f"Resuming from {path}")
        if self._steps:
            self._resume_data(progress, checkpoint.read_unfinished(path))
        if progress.step >= self._steps > 0:
            say(f"It has done {progress.step} steps already. To train on, raise max_steps.")

    def _require_same_data(self, progress: Progress, path: Path) -> None:
        new_stage = f"give resume_from_checkpoint={path} and a new output_dir"
        if progress.prompts != self._mix.fingerprint:
            problem = f"the dataset's prompts are not those of {path}"
            if any(has_images(example.tokens) for example in self._examples):
                problem += ", or an image has changed"
            raise InputError(f"cannot resume: {problem}. For a new stage, {new_stage}.")
        if progress.left_out != self._mix.left_out:
            raise InputError(
                f"cannot resume: other prompts are now held out of training than in {path}. "
                f"Restore them, or {new_stage}."
            )

    def _resume_data(self, progress: Progress, unfinished: list[Any]) -> None:
        """A part with the checkpoint's prompts goes on where it was, and any other starts anew."""
        order, size, place = self.collector.order, self.collector.options.batch_size, progress.place
        if has_same_data := progress.prompts == self._mix.fingerprint:
            order.firsts = [part["first"] for part in progress.parts] or order.firsts
            if progress.left_out != self._mix.left_out:
                say("Other prompts are now held out of training, so the rest come in a new order")
        else:
            drawn = {part["prompts"]: part["drawn"] for part in progress.parts}
            order.firsts, place = [drawn.get(x, 0) for x in self._mix.fingerprints], 0
            say("The prompts or their mix have changed. New ones are drawn from their start.")
        if unfinished and (self._folder.is_new_stage or not has_same_data):
            say(f"The {len(unfinished)} groups that the stage before had in flight are dropped")
            unfinished = []
        elif unfinished and not self._can_save_rows:
            say(
                f"A checkpoint cannot hold an environment's state, so the {len(unfinished)} groups "
                "that were in flight start again"
            )
        place = progress.step * size if place is None else place
        form = Form(layout_with_sets(self._mix.sampling))
        self._backlog = Backlog.from_json(place, unfinished, form, with_rows=self._can_save_rows)

    def _trust_newest_checkpoint(self) -> None:
        """A finite update has followed it, or the run has ended well. Only now do older ones go."""
        self._checkpoints.prune(self._options.keep_checkpoints, self._best_checkpoint())
        self._usable = next(reversed(self._checkpoints.saved()), None)

    def _best_checkpoint(self) -> Path | None:
        """Every rank must ask."""
        if (metric := self._options.keep_best) is None:
            return None
        return self._ask_monitor(
            lambda monitor: best_checkpoint(monitor.evaluations, metric, self._checkpoints)
        )

    def _kl_past_limit(self) -> float | None:
        """The last step's KL, if that is above ``max_kl``. Every rank must ask."""
        if self._options.max_kl is None:
            return None
        rows = self._ask_monitor(lambda monitor: monitor.metrics[-1:])
        return rows[0]["kl"] if rows and (rows[0]["kl"] or 0) > self._options.max_kl else None

    def _is_best_so_far(self, monitor: Monitor) -> bool:
        metric, rows = self._options.keep_best, monitor.evaluations
        if metric is None:
            return False
        require_metric(rows, metric)
        return best_step(rows, metric, {*self._checkpoints.by_step(), self.step}) == self.step

    def _save(self) -> None:
        if self.step == self._saved_step:
            return
        with self._signals.deferred():
            self._saved_step = self.step  # a save that fails is not tried again
            unfinished = self._backlog.to_json(self._ranks, with_rows=self._can_save_rows)
            self._checkpoints.save(self._progress(), self.updater, unfinished, self._reference)

    def _progress(self) -> Progress:
        mix, order, place = self._mix, self.collector.order, self._backlog.place
        parts = zip(mix.fingerprints, order.firsts, order.drawn(place), strict=True)
        updates = self._options.updates_per_step(self.collector.options.batch_size * mix.sampling.n)
        with_numbers = [x for x in mix.tasks if x.key in x.environments.parts_with_numbers]
        return Progress(
            step=self.step,
            seed=self.collector.seed,
            prompts=mix.fingerprint,
            place=place,
            first_weights=self._first_weights,
            stop_tokens=mix.stop_tokens,
            left_out=mix.left_out,
            parts=[{"prompts": x, "first": first, "drawn": drawn} for x, first, drawn in parts],
            planned_updates=self._start.planned_updates_at(self.step, updates),
            agents_with_numbers={task.key: task.agent_name for task in with_numbers},
        )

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
        epoch = self._backlog.place / len(self._examples or self._mix.examples)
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
