"""Rollouts for a dataset of prompts, written to ``output_dir/rollouts.jsonl``.

tune run rollout/recipes/generate --config smollm2/generate n=4 dataset.source=prompts.csv
tune run --nproc_per_node 4 rollout/recipes/generate --config smollm2/generate pipeline_stages=2
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from omegaconf import MISSING

from rollout import components
from rollout.app import cli
from rollout.app.config.generation import GenerationConfig, in_config_terms
from rollout.app.data.prompts import PromptSet, as_chat, read_prompts
from rollout.app.data_parallel import shared_steps
from rollout.app.loading import Loader, check_model
from rollout.app.output.live import printing
from rollout.app.output.report import Report
from rollout.app.output.rollout_file import RolloutFile
from rollout.app.output.terminal import say
from rollout.distributed import groups as ranks
from rollout.distributed.watchdog import process_count
from rollout.engine.loop import Call
from rollout.engine.options import integer
from rollout.engine.pipelining import StageCall, stage_of_rank
from rollout.environments import building as environments
from rollout.models.tokenizers import adapt_tokenizer

# What may change when a run resumes. The rows already written are checked against the dataset.
FREE_KEYS = (
    "dataset.source",
    "dataset.limit",
    "device",
    "engine",
    "attention_backend",
    "stream",
    "pipeline_stages",
    "environment_timeout",
    "metric_logger",
)


@dataclass(kw_only=True)
class Config(GenerationConfig):
    recipe = "generate"

    model: dict[str, Any] = MISSING
    checkpointer: dict[str, Any] | None = None
    stream: bool = False
    pipeline_stages: int = 1

    def check(self) -> None:
        super().check()
        check_model("model", self.model, self.checkpointer)
        stages = integer("pipeline_stages", self.pipeline_stages, 1)
        if process_count() % stages:
            raise ValueError(
                f"pipeline_stages ({stages}) must divide the number of processes "
                f"({process_count()}), which tune run --nproc_per_node sets"
            )
        for key in ("draft", "compile"):
            if stages > 1 and getattr(self.engine, key):
                raise ValueError(f"engine.{key} does not work with pipeline_stages")
        if stages > 1 and self.environment is not None:
            raise ValueError("environment does not work with pipeline_stages")


def generate(cfg: Config) -> None:
    """Generate rollouts with logprobs for a dataset of prompts."""
    dataset = read_prompts(cfg.dataset, with_columns=cfg.environment is not None)
    if ranks.rank() > 0:  # the first rank alone reads and writes output_dir
        call = make_call(cfg, dataset)
        with in_config_terms(dataset):
            for _ in shared_steps(call, 0, cfg.pipeline_stages, cfg.collective_timeout):
                pass
        return
    file = RolloutFile(cfg.folder, dataset.prompts, cfg.n, resume=cfg.resume_from_checkpoint)
    if file.count:
        cfg.require_as_saved(free=FREE_KEYS)
    call = make_call(cfg, dataset)

    with file.locked(), closing(Report(cfg.metric_logger, cfg, call.stats)) as report:
        if not file.count:
            cfg.save()
        processes = f", {ranks.count()} processes" * (ranks.count() > 1)
        processes += f" in pipelines of {cfg.pipeline_stages}" * (cfg.pipeline_stages > 1)
        say(
            f"{len(dataset.prompts)} prompts x {cfg.n} samples on {call.model.device}, "
            f"{cfg.dtype}, {call.modes.layout} layout{processes}. Writing to {file.path}"
        )
        first = file.count // cfg.n
        steps = shared_steps(call, first, cfg.pipeline_stages, cfg.collective_timeout)
        steps = call.watched(steps, progress=not cfg.stream, done=first * cfg.n)
        shown = printing(steps, call, dataset.prompts, file.count) if cfg.stream else steps
        with closing(steps), in_config_terms(dataset):
            for record in file.append(row for rows in shown for row in rows if row.finish_reason):
                report.add(record, step=file.count)
        report.finish(file.path, step=file.count, show_samples=not cfg.stream)


def make_call(cfg: Config, dataset: PromptSet) -> Call:
    """Load this rank's model, or its stage of it, and check every prompt against it."""
    tokenizer = adapt_tokenizer(components.build("tokenizer", cfg.tokenizer))
    prompts = as_chat(dataset.prompts, tokenizer, cfg.dataset.chat)
    negatives = cfg.negatives(len(prompts), tokenizer, cfg.dataset.chat)
    if negatives is not None and len(negatives) != len(prompts):
        raise ValueError(
            f"negative_prompts has {len(negatives)} entries for {len(prompts)} prompts"
        )
    replies = None
    if environment := environments.build(cfg.environment):
        dataset.fit_to([environment])
        replies = environment.for_rows(dataset.prompts, dataset.columns)
    stage = stage_of_rank(cfg.pipeline_stages) if cfg.pipeline_stages > 1 else None
    torch.manual_seed(int(cfg.seed or 0) % 2**63)  # so new adapters are alike on all ranks
    loader = Loader(cfg.device, cfg.dtype, cfg.folder)
    model = loader.load("model", cfg.model, cfg.checkpointer, stage=stage)
    engine = cfg.load_engine_options(loader)
    options = cfg.options(negative_prompts=negatives, environment=replies)
    kind: Callable[..., Call] = Call if stage is None else partial(StageCall, stage)
    with in_config_terms(dataset):
        return kind(model, tokenizer, engine, prompts, None, options)


if __name__ == "__main__":
    cli.run(generate, Config)
