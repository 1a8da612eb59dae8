"""Rollouts for a dataset of prompts, written to ``output_dir/rollouts.jsonl``.

tune run rollout/recipes/generate --config smollm2/generate n=4 dataset.source=prompts.csv
"""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from rollout.harness import cli, components
from rollout.harness.dataset import read_prompts
from rollout.harness.loading import Loader, check_model
from rollout.harness.report import Report
from rollout.harness.schema import GenerationConfig, in_config_terms
from rollout.harness.store import RolloutFile
from rollout.loop import Call
from rollout.models.tokenizers import adapt_tokenizer

# What may change when a run resumes. The rows already written are checked against the dataset.
FREE_KEYS = ("dataset.source", "dataset.limit", "device", "engine", "metric_logger")


@dataclass(kw_only=True)
class Config(GenerationConfig):
    recipe = "generate"

    model: dict[str, Any] = MISSING
    checkpointer: dict[str, Any] | None = None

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
    prompts = dataset.for_tokenizer(tokenizer, cfg.dataset.chat)
    model = Loader(cfg.device, cfg.dtype, cfg.folder).load("model", cfg.model, cfg.checkpointer)
    with in_config_terms(dataset):
        call = Call(model, tokenizer, cfg.engine_options(), prompts, None, cfg.options())

    with file.locked(), closing(Report(cfg.metric_logger, cfg, call.stats)) as report:
        if not file.count:
            cfg.save()
        summary = (
            f"{len(prompts)} prompts x {cfg.n} samples on {call.model.device}, {cfg.dtype}, "
            f"{call.layout} layout. Writing to {file.path}"
        )
        print(cli.printable(summary), flush=True)
        rows = call.finished_rows(progress=True, first_prompt=file.count // cfg.n)
        with closing(rows), in_config_terms(dataset):
            for record in file.append(rows):
                report.add(record, step=file.count)
        report.finish(file.path, step=file.count)


if __name__ == "__main__":
    cli.run(generate, Config)
