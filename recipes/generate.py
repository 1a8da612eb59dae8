"""Rollouts for a dataset of prompts, written to ``output_dir/rollouts.jsonl``.

rollout run generate --config smollm2/generate n=4 dataset.source=prompts.csv
rollout run --nproc_per_node 4 generate --config smollm2/generate pipeline_stages=2
"""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from rollout.config import cli, output_dir, saved
from rollout.config.building import GenerationBuilder
from rollout.config.components import Node
from rollout.config.keys import inline
from rollout.config.loader import Loader
from rollout.config.run_config import GenerationConfig
from rollout.data.examples import locating_errors
from rollout.data.task import Task
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import Ranks
from rollout.engine.request import Request
from rollout.engine.session import Session
from rollout.errors import InputError
from rollout.evaluation import PassOptions
from rollout.models.stages import Stage
from rollout.offline.generation import generate_on_ranks, play, sample
from rollout.offline.report import LivePrinter, Report
from rollout.offline.rewarding import BEST, rewarded, write_best, write_summary
from rollout.offline.rollout_file import RolloutFile, require_writable
from rollout.rewards.episodes import Episode
from rollout.schema import option
from rollout.terminal import ProgressBar, say

# What may change in a resume, beside ``saved.FREE_KEYS``.
FREE_KEYS = ("dataset.limit", "stream", "pass_threshold", "pass_at", "best_of_n", "best_min_reward")


@dataclass(kw_only=True)
class Config(GenerationConfig):
    recipe = "generate"

    model: Node = option(help="The component that builds the model.")
    checkpointer: Node | None = option(None, help="It loads the model's weights.")
    stream: bool = option(False, help="Print the samples as they are written, in place of the bar.")
    passing: PassOptions = inline()
    best_of_n: bool = option(
        False, help="Write each prompt's best sample to best.jsonl, as a chat."
    )
    best_min_reward: float | None = option(None, help="Leave out a best sample with less reward.")

    def check(self) -> None:
        super().check()
        self.passing.require_enough_samples(self.sampling.n)
        if (self.best_of_n or self.passing.pass_at) and not (self.rewards or self.agent):
            raise InputError("best_of_n and pass_at need rewards")
        if self.best_min_reward is not None and not self.best_of_n:
            raise InputError("best_min_reward needs best_of_n=true")


def generate(cfg: Config, ranks: Ranks) -> None:
    """Generate rollouts with logprobs for a dataset of prompts."""
    n, resume, (part,) = cfg.sampling.n, cfg.resume_from_checkpoint, cfg.parts
    with GenerationBuilder(cfg, ranks) as build:
        rows = build.examples(part)
        if ranks.is_first:  # it alone reads and writes output_dir, and has the rewards
            require_writable(cfg.folder, len(rows) * n, resume=resume)
        task = build.task(build.formatted(rows, part), part)
        if not ranks.is_first:
            for _ in _samples(cfg, *_open_session(cfg, build, task), build.link, task):
                pass
            return
        file = RolloutFile(cfg.folder, task.examples, n, resume=resume)
        if file.count:
            saved.require_as_saved(cfg, cfg.folder, FREE_KEYS)
        rewards = build.rewards([task], Loader(cfg.device, cfg.dtype, cfg.folder))
        session, request = _open_session(cfg, build, task)
        # A folder without a saved date is from a release that may have encoded its chats otherwise.
        has_date = file.count and saved.saved_values(cfg.folder).get("chat_template_date")
        if has_date and not cfg.agent:  # whose rows start from prompts of its own
            file.require_same_tokens(request.prompts)
        build.enter_context(file.locked())
        report = Report(build.enter_context(closing(output_dir.open_logger(cfg))), session.stats)
        if not file.count:
            saved.save(cfg.saved_form, cfg.folder)
        processes = f", {ranks.size} processes" * (ranks.size > 1)
        processes += f" in pipelines of {cfg.pipeline_stages}" * (cfg.pipeline_stages > 1)
        say(
            f"{len(task.examples)} prompts x {n} samples on {session.model.policy.device}, "
            f"{cfg.dtype}, {session.model.layout} layout{processes}. Writing to {file.path}"
        )
        with closing(_samples(cfg, session, request, build.link, task, file.count)) as samples:
            for record in file.append(rewarded(samples, task, rewards, file.count // n)):
                report.add(record, step=file.count)
        has_rewards = rewards or (cfg.agent and any(x["rewards"] for x in file.records()))
        scores = write_summary(file.records(), cfg.passing, n, cfg.folder) if has_rewards else {}
        report.finish(file.path, file.count, scores, show_samples=not cfg.stream)
        if cfg.best_of_n:
            count = write_best(file.records(), task.examples, cfg.best_min_reward, cfg.folder)
            say(f"Wrote the best samples of {count} prompts to {cfg.folder / BEST}")


def _open_session(cfg: Config, build: GenerationBuilder, task: Task) -> tuple[Session, Request]:
    """Load this rank's model, or its stage of it, and check every prompt against it."""
    torch.manual_seed(int(cfg.seed or 0) % 2**63)  # new weights must be alike on all ranks
    link = build.link
    stage = Stage(link.stage, link.stages) if link.stages > 1 else None
    model = build.loader.load(cfg.models["model"], stage=stage)
    options = build.fitted_options(model)
    kinds = dict.fromkeys(("is_open_ended", "keeps_histories"), bool(cfg.agent))
    session = Session(model, build.run_tokenizer, options, link=link, **kinds)
    return session, task.request(session.checker, task.examples)


def _samples(
    cfg: Config, session: Session, request: Request, link: StageLink, task: Task, done: int = 0
) -> Generator[Episode, None, None]:
    """The episodes from the prompt of row ``done`` on, as they end. The first rank has a bar."""
    n, is_live = request.n, cfg.stream and link.ranks.is_first
    printer, bar = LivePrinter(task.examples, n, done), ProgressBar(session.stats)
    if link.ranks.is_first and not is_live:
        bar.expect(len(request), done=done // n * n)
    player = partial(sample, session, task, with_events=is_live)
    if cfg.agent:
        at_once = cfg.engine.max_batch_size or cfg.budgets.max_batch_size or 1
        player = partial(play, session, task, at_once=at_once)
    updates = generate_on_ranks(
        player, session.stats, request, link, done // n, timeout=cfg.collective_timeout
    )
    with closing(bar), closing(updates), locating_errors(task.examples):
        for update in updates:
            if is_live:
                printer.update(update)
            bar.update(len(update.finished))
            yield from update.finished


if __name__ == "__main__":
    cli.run(generate, Config)
