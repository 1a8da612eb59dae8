"""What a training run tells its files, its metric logger and the terminal."""

import logging
import shlex
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

from rollout.algorithms.algorithm import LOGGED
from rollout.errors import literal, printable
from rollout.evaluation import Metrics
from rollout.files import writing
from rollout.terminal import labelled, say
from rollout.trainer import diagnosis
from rollout.trainer.collector import Collector
from rollout.trainer.evaluator import Evaluation
from rollout.trainer.experience import Experience
from rollout.trainer.folder import (
    EVALUATED_SAMPLES,
    EVALUATIONS,
    METRICS,
    SAMPLES,
    RunFolder,
    add_rows,
    drop_rows_after,
    read_rows,
)
from rollout.trainer.options import TrainOptions
from rollout.trainer.plot import save_curves
from rollout.trainer.sample_table import Table, sample_table, with_all_columns, with_images_saved

SHOWN_SAMPLES = 3
_PHASES = ("generate", "reward", "score", "update")


class Monitor:
    """It goes on after ``step``, and drops whatever its files hold of later steps."""

    def __init__(
        self, run: RunFolder, collector: Collector, options: TrainOptions, step: int
    ) -> None:
        self._folder = folder = run.path
        self._logger = run.open_logger()
        self._options, self._steps = options, options.max_steps or 0
        self._table = partial(
            sample_table,
            decode=collector.mix.parts[0].environments.parser.tokenizer.decode_with_marks,
            reward_columns=[path for x in collector.rewards for path in x.adapter.paths()],
        )
        drop_rows_after(folder / METRICS, step)
        drop_rows_after(folder / SAMPLES, step)
        # With no checkpoint, even the evaluation at step 0 is made again.
        drop_rows_after(folder / EVALUATIONS, step if step else -1)
        self.metrics, self.evaluations = (read_rows(folder / x) for x in (METRICS, EVALUATIONS))
        evaluated = self.evaluations[-1]["step"] if self.evaluations else -1
        drop_rows_after(folder / EVALUATED_SAMPLES, evaluated)
        if missing := sorted(set(range(1, step + 1)) - {row["step"] for row in self.metrics}):
            logging.getLogger(__name__).warning(
                f"{folder / METRICS} lacks {_describe_steps(missing)}, which the checkpoint has "
                "done. The run goes on, and the file keeps that gap."
            )
        self._bar = tqdm(total=max(self._steps, step), initial=step, unit="step")
        self._latest_samples: Table = []
        self._said: set[str] = set()  # the kinds of findings

    def add_step(self, step: int, experience: Experience, metrics: Metrics) -> None:
        options, stats = self._options, experience.out.stats
        seconds = sum(metrics[f"{phase}_seconds"] or 0 for phase in _PHASES)
        metrics = metrics | {
            "seconds": seconds,
            "tokens_per_second": stats.generated / seconds,
            "generate_tokens_per_second": stats.generated / stats.seconds,
        }
        metrics = _with_short_names(metrics)
        self.metrics += add_rows(self._folder / METRICS, step, metrics)
        self._show_step(step, experience, metrics)
        if step % options.log_every_n_steps == 0:
            if options.log_peak_memory_stats and experience.out.tokens.is_cuda:
                metrics |= _memory_peaks()
            self._logger.log(metrics, step)
        self._latest_samples = self._table(experience)
        if step in (1, self._steps) or step % options.log_samples_every_n_steps == 0:
            saved = with_images_saved(self._latest_samples, self._folder)
            self._log_table("samples", saved, step)
            add_rows(self._folder / SAMPLES, step, *saved)
            if step != self._steps:  # the run's summary shows those of its end
                sample = self._latest_samples[0]
                prompt = labelled("Prompt", sample["prompt"])
                self._bar.write(f"Step {step}\n{prompt}\n{_shown_reply('Reply', sample)}")

    def add_evaluation(self, step: int, evaluation: Evaluation) -> None:
        metrics, sets = _with_short_names(evaluation.metrics), evaluation.sets
        every = [row for x in sets.values() for row in self._table(x, is_whole=True)]
        add_rows(self._folder / EVALUATED_SAMPLES, step, *with_images_saved(every, self._folder))
        some = with_all_columns([row for x in sets.values() for row in self._table(x)])
        saved = with_images_saved(some, self._folder)
        self.evaluations += add_rows(
            self._folder / EVALUATIONS, step, {**metrics, "samples": saved}
        )
        self._logger.log({f"eval/{key}": value for key, value in metrics.items()}, step)
        self._log_table("eval/samples", saved, step)
        for prefix, experience in sets.items():
            self._show_errors(step, experience.errors)
            scores = _scores(metrics, experience, prefix)
            self._bar.write(printable(f"Step {step}: held-out {scores}"))

    def finish(self) -> None:
        """Save the curves, and show what has changed."""
        self.close()  # before the summary, which wandb's last lines would push off the screen
        with writing(self._folder / "curves.png"):
            save_curves(self.metrics, self.evaluations, self._folder / "curves.png")
        tables = {"Reply": self._latest_samples}
        if rows := self.evaluations:
            tables = {"Before": rows[0]["samples"], "After": rows[-1]["samples"]}
        firsts = {label: {x["prompt"]: x for x in reversed(rows)} for label, rows in tables.items()}
        prompts = dict.fromkeys(sample["prompt"] for sample in [*tables.values()][-1])
        for prompt in list(prompts)[:SHOWN_SAMPLES]:
            print("\n" + labelled("Prompt", prompt))
            for label in (label for label in firsts if prompt in firsts[label]):
                print(_shown_reply(label, firsts[label][prompt]))
        print()
        for key, name in (("reward", "mean reward"), ("teacher_kl", "KL from the teacher")):
            if any(values := [row[key] for row in self.metrics if row.get(key) is not None]):
                last = values[1:][-5:]
                later = f", and {fmean(last):.3f} over the last {len(last)}" if last else ""
                print(f"The {name} was {values[0]:.3f} in the first step{later}.")
        if count := sum(map(diagnosis.has_no_signal, self.metrics)):
            print(f"{count} of the {len(self.metrics)} steps had no signal to learn from.")
        say(f"The curves are in {self._folder / 'curves.png'}")
        say(f"To see them with the samples: rollout report {shlex.quote(str(self._folder))}")

    def close(self) -> None:
        self._bar.close()
        self._logger.close()

    def _show_step(self, step: int, experience: Experience, metrics: Metrics) -> None:
        self._show_errors(step, experience.errors)
        for kind, text in diagnosis.findings(self.metrics):
            if kind not in self._said:
                self._said.add(kind)
                self._bar.write(printable(text))
        keys = ("reward", "kl", "teacher_kl", "response_length", "dropped_groups")
        shown = [key for key in keys if metrics.get(key) is not None]
        self._bar.set_postfix({key: metrics[key] for key in shown}, refresh=False)
        self._bar.update()

    def _log_table(self, name: str, table: Table, step: int) -> None:
        """A dataset's whole rows may be large, and stay on this machine."""
        rows = [{key: x for key, x in sample.items() if key != "row"} for sample in table]
        self._logger.log_table(name, rows, step, self._folder)

    def _show_errors(self, step: int, errors: list[str]) -> None:
        if errors:
            count = f"{len(errors)} samples failed"
            self._bar.write(printable(f"Step {step}: {count}. The first: {errors[0]:.300}"))


def _memory_peaks() -> Metrics:
    """In GiB since the last call, under torchtune's names."""
    stats = torch.cuda.memory_stats()
    torch.cuda.reset_peak_memory_stats()
    kinds = {"active": "active", "alloc": "allocated", "reserved": "reserved"}
    return {f"peak_memory_{k}": stats[f"{x}_bytes.all.peak"] / 2**30 for k, x in kinds.items()}


def _shown_reply(label: str, sample: dict[str, Any]) -> str:
    reward = "no reward" if sample["reward"] is None else f"reward {sample['reward']:.2f}"
    notes = ["cut off"] * (sample.get("finish_reason") == "length")
    notes += [f"answer {literal(sample['answer']):.40}"] if sample.get("answer") is not None else []
    return labelled(label, sample["completion"]) + f"  [{', '.join([reward, *notes])}]"


def _scores(metrics: Metrics, experience: Experience, prefix: str) -> str:
    """An evaluation's reward and its parts, pass@k, and the KL from the teacher."""
    parts = [
        f"reward/{x}"
        for x in dict.fromkeys(x for each in experience.episodes for x in each.score.by_name)
    ]
    names = ["reward", *parts] if parts else []
    if len(experience.episodes) > len(experience.out.prompt_index.unique()):
        own = (name.removeprefix(prefix) for name in metrics if name.startswith(prefix))
        names += [name for name in own if name.startswith("pass@") and "/" not in name]
    shown = [prefix + x for x in (*names, "teacher_kl") if metrics.get(prefix + x) is not None]
    return ", ".join(f"{name} {metrics[name]:.3f}" for name in shown)


def _with_short_names(metrics: Metrics) -> Metrics:
    """A metric from the user's code keeps its prefix only if its own name is taken."""
    taken = {*metrics, "version", "step", "samples"}
    short_names = {name: name.replace(LOGGED, "", 1) for name in metrics}
    return {name if short in taken else short: metrics[name] for name, short in short_names.items()}


def _describe_steps(steps: list[int]) -> str:
    """Such as "steps 2 to 4, 7"."""
    runs = []
    for _, pairs in groupby(enumerate(steps), key=lambda pair: pair[1] - pair[0]):
        run = [step for _, step in pairs]
        runs.append(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]))
    return f"{'steps' if len(steps) > 1 else 'step'} {', '.join(runs)}"
