"""What a training run tells its files, its metric logger and the terminal."""

import logging
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torchtune import training
from tqdm import tqdm

from rollout.app.output.history import History
from rollout.app.output.logger import Logger
from rollout.app.output.plot import save_curves
from rollout.app.output.sample_table import SampleTable
from rollout.app.output.terminal import labelled, say
from rollout.app.output.training_folder import EVALUATIONS, METRICS, SAMPLES
from rollout.errors import printable
from rollout.train.atomic import writing
from rollout.train.experience import Experience
from rollout.train.metrics import LOGGED, Metrics

SHOWN_SAMPLES = 3
_PHASES = ("generate", "reward", "score", "update")


@dataclass(frozen=True, kw_only=True)
class MonitorSettings:
    steps: int  # in the whole run
    log_every: int
    log_samples_every: int
    memory_device: torch.device | None  # the GPU whose peak memory is logged
    table: SampleTable


class Monitor:
    """It goes on after ``step``, and drops whatever its files hold of later steps."""

    def __init__(self, folder: Path, logger: Logger, settings: MonitorSettings, step: int) -> None:
        self._folder, self._logger, self._settings = folder, logger, settings
        self.metrics = History(folder / METRICS, last_step=step)
        self._samples = History(folder / SAMPLES, last_step=step)
        # With no checkpoint, even the evaluation at step 0 is made again.
        self.evaluations = History(folder / EVALUATIONS, last_step=step if step else -1)
        if missing := sorted(set(range(1, step + 1)) - {row["step"] for row in self.metrics.rows}):
            logging.getLogger(__name__).warning(
                f"{self.metrics.path} lacks {_describe_steps(missing)}, which the checkpoint has "
                "done. The run goes on, and the file keeps that gap."
            )
        self._bar = tqdm(total=max(settings.steps, step), initial=step, unit="step")
        self._latest_samples: list[dict[str, Any]] = []

    def add_step(self, step: int, experience: Experience, metrics: Metrics) -> None:
        settings, stats = self._settings, experience.out.stats
        seconds = sum(metrics[f"{phase}_seconds"] or 0 for phase in _PHASES)
        metrics = metrics | {
            "seconds": seconds,
            "tokens_per_second": stats.generated / seconds,
            "generate_tokens_per_second": stats.generated / stats.seconds,
        }
        metrics = _with_short_names(metrics)
        self.metrics.add(step, metrics)
        self._show_step(step, experience, metrics)
        if step % settings.log_every == 0:
            if settings.memory_device is not None:
                metrics |= training.get_memory_stats(settings.memory_device)
            self._logger.log(metrics, step)
        self._latest_samples = settings.table.rows(experience)
        if step in (1, settings.steps) or step % settings.log_samples_every == 0:
            self._logger.log_table("samples", self._latest_samples, step)
            self._samples.add(step, *self._latest_samples)
            if step != settings.steps:  # the run's summary shows those of its end
                sample = self._latest_samples[0]
                prompt = labelled("Prompt", sample["prompt"])
                self._bar.write(f"Step {step}\n{prompt}\n{_shown_reply('Reply', sample)}")

    def add_evaluation(self, step: int, experience: Experience, metrics: Metrics) -> None:
        samples, metrics = self._settings.table.rows(experience), _with_short_names(metrics)
        self._show_errors(step, experience.errors)
        self.evaluations.add(step, {**metrics, "samples": samples})
        self._logger.log({f"eval/{key}": value for key, value in metrics.items()}, step)
        self._logger.log_table("eval/samples", samples, step)
        self._bar.write(printable(f"Step {step}: held-out {_scores(metrics, experience)}"))

    def finish(self) -> None:
        """Save the curves, and show what has changed."""
        self.close()  # before the summary, which wandb's last lines would push off the screen
        with writing(self._folder / "curves.png"):
            save_curves(self.metrics.rows, self.evaluations.rows, self._folder / "curves.png")
        tables = {"Reply": self._latest_samples}
        if rows := self.evaluations.rows:
            tables = {"Before": rows[0]["samples"], "After": rows[-1]["samples"]}
        for samples in list(zip(*tables.values(), strict=False))[:SHOWN_SAMPLES]:
            print("\n" + labelled("Prompt", samples[0]["prompt"]))
            for label, sample in zip(tables, samples, strict=True):
                print(_shown_reply(label, sample))
        print()
        for key, name in (("reward", "mean reward"), ("teacher_kl", "KL from the teacher")):
            if any(values := [row[key] for row in self.metrics.rows if row.get(key) is not None]):
                print(
                    f"The {name} was {values[0]:.3f} in the first step, and "
                    f"{fmean(values[-5:]):.3f} over the last {len(values[-5:])}."
                )
        say(f"The curves are in {self._folder / 'curves.png'}")

    def close(self) -> None:
        self._bar.close()
        self._logger.close()

    def _show_step(self, step: int, experience: Experience, metrics: Metrics) -> None:
        self._show_errors(step, experience.errors)
        rewards = experience.totals
        if step == 1 and experience.rewards.names and len(rewards) > 1 and len(set(rewards)) == 1:
            self._bar.write(f"Every sample got the reward {rewards[0]}. Is that right?")
        if not any(experience.advantages or ()):
            cause = "every advantage is 0, or its sample is masked"
            if metrics["reward"] is None:
                cause = "no reward gave any sample a score"
            elif metrics.get("frac_reward_zero_std") == 1:
                cause = "in every group, all the samples got the same reward"
            self._bar.write(f"Step {step} has no signal to learn from: {cause}")
        keys = ("reward", "kl", "teacher_kl", "response_length", "dropped_groups")
        shown = [key for key in keys if metrics.get(key) is not None]
        self._bar.set_postfix({key: metrics[key] for key in shown}, refresh=False)
        self._bar.update()

    def _show_errors(self, step: int, errors: list[str]) -> None:
        if errors:
            count = f"{len(errors)} samples failed"
            self._bar.write(printable(f"Step {step}: {count}. The first: {errors[0]:.300}"))


def _shown_reply(label: str, sample: dict[str, Any]) -> str:
    reward = "no reward" if sample["reward"] is None else f"reward {sample['reward']:.2f}"
    return labelled(label, sample["completion"]) + f"  [{reward}]"


def _scores(metrics: Metrics, experience: Experience) -> str:
    """An evaluation's reward and its parts, pass@k, and the KL from the teacher."""
    parts = [f"reward/{name}" for name in experience.rewards.names]
    names = ["reward", *parts] if parts else []
    if len(experience.out) > len(experience.out.prompt_index.unique()):
        names += [name for name in metrics if name.startswith("pass@") and "/" not in name]
    shown = [name for name in (*names, "teacher_kl") if metrics.get(name) is not None]
    return ", ".join(f"{name} {metrics[name]:.3f}" for name in shown)


def _with_short_names(metrics: Metrics) -> Metrics:
    """A metric from the user's code keeps its prefix only if its own name is taken."""
    taken = {*metrics, "version", "step", "samples"}
    short_names = {name: name.removeprefix(LOGGED) for name in metrics}
    return {name if short in taken else short: metrics[name] for name, short in short_names.items()}


def _describe_steps(steps: list[int]) -> str:
    """Such as "steps 2 to 4, 7"."""
    runs = []
    for _, pairs in groupby(enumerate(steps), key=lambda pair: pair[1] - pair[0]):
        run = [step for _, step in pairs]
        runs.append(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]))
    return f"{'steps' if len(steps) > 1 else 'step'} {', '.join(runs)}"
