"""Rollouts for a dataset of prompts, written to ``output_dir/rollouts.jsonl``.

tune run rollout/recipes/generate --config smollm2/generate n=4 dataset.source=prompts.csv
"""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from rollout.harness import cli, components
from rollout.harness.dataset import as_chat, read_prompts
from rollout.harness.live import printing
from rollout.harness.loading import Loader, check_model
from rollout.harness.report import Report
from rollout.harness.schema import GenerationConfig, in_config_terms
from rollout.harness.store import RolloutFile
from rollout.loop import Call
from rollout.models.tokenizers import adapt_tokenizer

# What may change when a run resumes. The rows already written are checked against the dataset.
FREE_KEYS = (
    "dataset.source",
    "dataset.limit",
    "device",
    "engine",
    "attention_backend",
    "stream",
    "metric_logger",
)


@dataclass(kw_only=True)
class Config(GenerationConfig):
    recipe = "generate"

    model: dict[str, Any] = MISSING
    checkpointer: dict[str, Any] | None = None
    stream: bool = False

    def check(self) -> None:
        super().check()
        check_model("model", self.model, self.checkpointer)


def generate(cfg: Config) -> None:
    """Generate rollouts with logprobs for a dataset of prompts."""
    dataset = read_prompts(cfg.dataset)
    file = RolloutFile(cfg.folder, dataset.prompts, cfg.n, resume=cfg.resume_from_checkpoint)
    if file.count:
        cfg.require_as_saved(free=FREE_KEYS)

    tokenizer = adapt_tokenizer(components.build("tokenizer", cfg.tokenizer))
    prompts = as_chat(dataset.prompts, tokenizer, cfg.dataset.chat)
    negatives = cfg.negatives(len(prompts), tokenizer, cfg.dataset.chat)
    if negatives is not None and len(negatives) != len(prompts):
        raise ValueError(
            f"negative_prompts has {len(negatives)} entries for {len(prompts)} prompts"
        )
    loader = Loader(cfg.device, cfg.dtype, cfg.folder)
    model, engine = (
        loader.load("model", cfg.model, cfg.checkpointer),
        cfg.load_engine_options(loader),
    )
    with in_config_terms(dataset):
        call = Call(
            model, tokenizer, engine, prompts, None, cfg.options(negative_prompts=negatives)
        )

    with file.locked(), closing(Report(cfg.metric_logger, cfg, call.stats)) as report:
        if not file.count:
            cfg.save()
        summary = (
            f"{len(prompts)} prompts x {cfg.n} samples on {call.model.device}, {cfg.dtype}, "
            f"{call.modes.layout} layout. Writing to {file.path}"
        )
        print(cli.printable(summary), flush=True)
        steps = call.watched_steps(progress=not cfg.stream, first_prompt=file.count // cfg.n)
        shown = printing(steps, call, dataset.prompts, file.count) if cfg.stream else steps
        with closing(steps), in_config_terms(dataset):
            for record in file.append(row for rows in shown for row in rows if row.finish_reason):
                report.add(record, step=file.count)
        report.finish(file.path, step=file.count, show_samples=not cfg.stream)


if __name__ == "__main__":
    cli.run(generate, Config)
