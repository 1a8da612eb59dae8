"""What a training run tells its files, its metric logger and the terminal."""

from statistics import fmean
from typing import Any

import torch
from torchtune import training
from tqdm import tqdm

from rollout.app.config.training import TrainConfig
from rollout.app.output.history import History
from rollout.app.output.logger import Logger
from rollout.app.output.plot import save_curves
from rollout.app.output.terminal import block, printable, prompt_text, say
from rollout.train.step import Experience, Metrics

LOGGED_SAMPLES, SHOWN_SAMPLES = 16, 3


class Monitor:
    def __init__(self, cfg: TrainConfig, step: int, device: torch.device) -> None:
        self.cfg, self.device = cfg, device
        self.metrics = History(cfg.folder / "metrics.jsonl", step)
        # With no checkpoint, even the evaluation at step 0 is made again.
        self.evaluations = History(cfg.folder / "eval.jsonl", step or -1)
        self.logger = Logger(cfg.metric_logger, cfg)
        self.bar = tqdm(total=max(cfg.steps, step), initial=step, unit="step")
        self.latest: list[dict[str, Any]] = []

    def add_step(self, step: int, metrics: Metrics, experience: Experience) -> None:
        seconds = sum(value or 0 for key, value in metrics.items() if key.endswith("_seconds"))
        stats = experience.out.stats
        metrics = metrics | {
            "seconds": seconds,
            "tokens_per_second": stats.generated / seconds,
            "generate_tokens_per_second": stats.generated / stats.seconds,
        }
        self.metrics.add(step, metrics)
        self._tell_of_errors(step, experience)
        if step == 1 and len(set(experience.rewards)) == 1 < len(experience.rewards):
            self.bar.write(f"Every sample got the reward {experience.rewards[0]}. Is that right?")
        self.latest = _table(experience)
        shown = {key: metrics[key] for key in ("reward", "kl", "response_length")}
        self.bar.set_postfix({k: v for k, v in shown.items() if v is not None}, refresh=False)
        self.bar.update()
        if step % self.cfg.log_every_n_steps == 0:
            if self.cfg.log_peak_memory_stats and self.device.type == "cuda":
                metrics |= training.get_memory_stats(self.device)
            self.logger.log(metrics, step)
        if step in (1, self.cfg.steps) or step % self.cfg.log_samples_every_n_steps == 0:
            self.logger.log_table("samples", self.latest, step)

    def add_evaluation(self, step: int, experience: Experience) -> None:
        metrics, samples = experience.metrics, _table(experience)
        self._tell_of_errors(step, experience)
        self.evaluations.add(step, {**metrics, "samples": samples})
        self.logger.log({f"eval/{key}": value for key, value in metrics.items()}, step)
        self.logger.log_table("eval/samples", samples, step)
        self.bar.write(f"Step {step}: held-out reward {metrics['reward']:.3f}")

    def finish(self) -> None:
        """Save the curves, and show what changed."""
        self.close()  # before the summary, which wandb's farewell would push off the screen
        save_curves(self.metrics.rows, self.evaluations.rows, self.cfg.folder / "curves.png")
        shown = {"Reply": self.latest}
        if rows := self.evaluations.rows:
            shown = {"Before": rows[0]["samples"], "After": rows[-1]["samples"]}
        for samples in list(zip(*shown.values(), strict=False))[:SHOWN_SAMPLES]:
            print("\n" + block("Prompt", samples[0]["prompt"]))
            for label, sample in zip(shown, samples, strict=True):
                print(block(label, sample["completion"]) + f"  [reward {sample['reward']:.2f}]")
        if rewards := [row["reward"] for row in self.metrics.rows]:
            print(
                f"\nThe mean reward was {rewards[0]:.3f} in the first step, and "
                f"{fmean(rewards[-5:]):.3f} over the last {len(rewards[-5:])}."
            )
        say(f"The curves are in {self.cfg.folder / 'curves.png'}")

    def close(self) -> None:
        self.bar.close()
        self.logger.close()

    def _tell_of_errors(self, step: int, experience: Experience) -> None:
        if errors := experience.errors:
            left_out = f"{len(errors)} samples are left out, as their environment failed"
            self.bar.write(printable(f"Step {step}: {left_out}. The first: {errors[0]:.300}"))


def _table(experience: Experience) -> list[dict[str, Any]]:
    """Rows from all over the batch."""
    stride = max(1, len(experience.samples) // LOGGED_SAMPLES)
    rows = zip(experience.samples, experience.rewards, experience.out.finish_reasons, strict=True)
    return [
        {
            "prompt": prompt_text(sample.example.prompt),
            "completion": sample.text,
            "reward": reward,
            "tokens": len(sample.tokens),
            "finish_reason": finish_reason,
        }
        for sample, reward, finish_reason in list(rows)[::stride][:LOGGED_SAMPLES]
    ]
