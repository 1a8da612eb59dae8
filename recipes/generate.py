"""Rollouts for a dataset of prompts, written to ``output_dir/rollouts.jsonl``.

rollout run generate --config smollm2/generate n=4 dataset.source=prompts.csv
rollout run --nproc_per_node 4 generate --config smollm2/generate pipeline_stages=2
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from omegaconf import MISSING

from rollout.app import cli
from rollout.app.config import saved
from rollout.app.config.budgets import fix_budgets
from rollout.app.config.generation import GenerationConfig
from rollout.app.config.keys import schema_defaults
from rollout.app.data.chats import PromptFormat, negative_prompts
from rollout.app.data.prompts import PromptSet, read_prompts
from rollout.app.data_parallel import Generation, Steps
from rollout.app.loading import Loader
from rollout.app.output.live import LivePrinter
from rollout.app.output.logger import Logger
from rollout.app.output.report import Report
from rollout.app.output.reward_inputs import show_reward_inputs
from rollout.app.output.rollout_file import RolloutFile, require_writable
from rollout.app.output.summary import BEST, write_best, write_summary
from rollout.app.output.terminal import say
from rollout.app.rewarding import Rewarder
from rollout.components.models import ModelSource
from rollout.distributed.groups import Group
from rollout.engine.live_model import LiveModel
from rollout.engine.progress import ProgressBar
from rollout.engine.row import Row
from rollout.errors import InputError
from rollout.rewards.building import build_rewards, check_rewards, reward_nodes
from rollout.schema import option
from rollout.train.pass_at_k import PASS_AT_HELP, PASS_THRESHOLD_HELP, PassRates, checked_pass_at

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
    "pass_threshold",
    "pass_at",
    "best_of_n",
    "best_min_reward",
)


@dataclass(kw_only=True)
class Config(GenerationConfig):
    recipe = "generate"

    model: dict[str, Any] = option(MISSING, help="The component that builds the model.")
    checkpointer: dict[str, Any] | None = option(None, help="It loads the model's weights.")
    stream: bool = option(False, help="Print the samples as they are written, in place of the bar.")

    rewards: Any = option(None, help="A list of components, each perhaps with a name and a weight.")
    pass_threshold: float = option(1.0, help=PASS_THRESHOLD_HELP)
    pass_at: Any = option(None, help=PASS_AT_HELP)
    best_of_n: bool = option(
        False, help="Write each prompt's best sample to best.jsonl, as a chat."
    )
    best_min_reward: float | None = option(None, help="Leave out a best sample with less reward.")

    def check(self) -> None:
        super().check()
        self.model_source().check()
        check_rewards(reward_nodes(self.rewards))
        self.pass_at = checked_pass_at("", self.pass_at, self.options().n)
        if (self.best_of_n or self.pass_at) and not self.rewards:
            raise InputError("best_of_n and pass_at need rewards")
        if self.best_min_reward is not None and not self.best_of_n:
            raise InputError("best_min_reward needs best_of_n=true")

    def model_source(self) -> ModelSource:
        return ModelSource("model", self.model, self.checkpointer)


def generate(cfg: Config, group: Group) -> None:
    """Generate rollouts with logprobs for a dataset of prompts."""
    dataset = read_prompts(cfg.dataset, with_columns=True)
    n = cfg.options().n
    if group.is_first:
        require_writable(cfg.folder, len(dataset.prompts) * n, resume=cfg.resume_from_checkpoint)
    prompt_format = cfg.prompt_format(tokenizer := cfg.build_tokenizer())
    dataset = prompt_format.apply(dataset)
    if not group.is_first:  # the first rank alone reads and writes output_dir
        with dataset.locating_errors():
            for _ in _load(cfg, dataset, prompt_format, group).steps(0, cfg.collective_timeout):
                pass
        return
    file = RolloutFile(cfg.folder, dataset, n, resume=cfg.resume_from_checkpoint)
    if file.count:
        defaults = schema_defaults(Config)
        saved.require_as_saved(cfg.saved_form, cfg.folder, free=FREE_KEYS, defaults=defaults)
    with ExitStack() as stack:
        loader, nodes = Loader(cfg.device, cfg.dtype, cfg.folder), reward_nodes(cfg.rewards)
        rewards = build_rewards(nodes, loader, prompt_format.interaction, stack)
        loader.require_readers_share(tokenizer)
        dataset.match_columns(rewards)
        show_reward_inputs(rewards, dataset.prompts[0])
        with dataset.locating_errors():
            generation = _load(cfg, dataset, prompt_format, group)
        rewarder = Rewarder(rewards, dataset, n, prompt_format.interaction.parser)
        _write(cfg, generation, rewarder, file, dataset, group)


def _write(
    cfg: Config,
    generation: Generation,
    rewarder: Rewarder,
    file: RolloutFile,
    dataset: PromptSet,
    group: Group,
) -> None:
    """The first rank's part: it rewards all the rows, and writes them."""
    n = cfg.options().n

    # A folder without a saved date is from a release that may have encoded its chats otherwise.
    if file.count and saved.saved_values(cfg.folder).get("chat_template_date"):
        file.require_same_tokens(generation.request.prompts)

    with file.locked(), closing(Logger(cfg.metric_logger, cfg.folder, cfg.saved_form)) as logger:
        if not file.count:
            saved.save(cfg.saved_form, cfg.folder)
        say(
            f"{len(dataset.prompts)} prompts x {n} samples on {generation.model.policy.device}, "
            f"{cfg.dtype}, {generation.model.layout} layout"
            f"{_describe_processes(group.size, cfg.pipeline_stages)}. Writing to {file.path}"
        )
        report, bar = Report(logger, generation.stats), ProgressBar(generation.stats)
        first_prompt = file.count // n
        if not cfg.stream:
            bar.expect(len(generation.request), done=first_prompt * n)
        display = LivePrinter(dataset.prompts, n, file.count) if cfg.stream else bar
        steps = generation.steps(first_prompt, cfg.collective_timeout)
        with closing(bar), closing(steps), dataset.locating_errors():
            for record in file.append(rewarder.rewarded(_finished(steps, display), first_prompt)):
                report.add(record, step=file.count)
        rates = PassRates(n, cfg.pass_threshold, cfg.pass_at)
        scores = write_summary(file.records(), rates, cfg.folder) if cfg.rewards else {}
        report.finish(file.path, file.count, scores, show_samples=not cfg.stream)
        if cfg.best_of_n:
            count = write_best(file.records(), dataset, cfg.best_min_reward, cfg.folder)
            say(f"Wrote the best samples of {count} prompts to {cfg.folder / BEST}")


def _load(cfg: Config, dataset: PromptSet, prompt_format: PromptFormat, group: Group) -> Generation:
    """Load this rank's model, or its stage of it, and check every prompt against it."""
    prompts, tokenizer = dataset.inputs, prompt_format.tokenizer
    interaction = prompt_format.interaction
    negatives = negative_prompts(cfg.negative_prompts, len(prompts), tokenizer, cfg.dataset.chat)
    options = replace(
        cfg.options(), negative_prompts=negatives, chat_template_kwargs=dataset.template_kwargs
    )
    if interaction.environment is not None:
        dataset.match_columns([interaction.environment])
    options.environment = interaction.for_rows(dataset.prompts, dataset.columns)
    torch.manual_seed(int(cfg.seed or 0) % 2**63)  # new weights must be alike on all ranks
    loader = Loader(cfg.device, cfg.dtype, cfg.folder, group)
    model = loader.load(cfg.model_source(), stage=cfg.stage_of(group))
    engine_options = loader.with_draft(cfg.engine.options(), cfg.engine.draft_source())
    live_model = LiveModel(model, engine_options)
    cfg.keep_budgets(fix_budgets(cfg.budgets, live_model, group, is_guided=options.is_guided))
    engine_options = cfg.budgets.as_defaults_of(engine_options)
    return Generation(
        model, tokenizer, engine_options, prompts, options, group, cfg.pipeline_stages
    )


def _finished(steps: Steps, display: LivePrinter | ProgressBar) -> Iterator[Row]:
    for rows in steps:
        display.update(rows)
        yield from (row for row in rows if row.finish_reason)


def _describe_processes(count: int, stages: int) -> str:
    if stages > 1:
        return f", {count} processes in pipelines of {stages}"
    return f", {count} processes" if count > 1 else ""


if __name__ == "__main__":
    cli.run(generate, Config)
