"""From a checked config to the objects of a run. A recipe asks for each, and puts them together."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from torch import nn

from rollout import hub
from rollout.algorithms.algorithm import Algorithm
from rollout.algorithms.reference import Frozen, Reference, Teacher
from rollout.api import Engine
from rollout.config import components, optimizer, output_dir
from rollout.config.budgets import TrainingNeeds, fix_budgets
from rollout.config.devices import keep_freed_memory
from rollout.config.functions import build_player
from rollout.config.loader import Loader, seed_new_weights
from rollout.config.memory_plan import MemoryPlanner
from rollout.config.rewards import build_rewards, show_reward_inputs
from rollout.config.run_config import GenerationConfig, RunConfig
from rollout.config.tokenizer import build_tokenizer
from rollout.config.torchtune_keys import read_datasets
from rollout.config.train_config import TrainConfig
from rollout.config.training_folder import TrainingFolder
from rollout.data import chats
from rollout.data.dataset import DatasetOptions, Rows, read_examples
from rollout.data.examples import Example, match_columns
from rollout.data.image_columns import require_none_forgotten
from rollout.data.task import Task, rows_also_held_out, split
from rollout.distributed.pipeline import StageLink
from rollout.distributed.ranks import ALONE, Ranks, run_on_first
from rollout.engine.options import EngineOptions
from rollout.engine.session import Session
from rollout.environments.per_sample import Environments
from rollout.errors import InputError
from rollout.models import library_of, make_shadow
from rollout.models.images import images_in
from rollout.models.processing import text_tokenizer
from rollout.models.tokenizers import Tokenizer, wrap_tokenizer
from rollout.rewards.calling import Reward
from rollout.terminal import say
from rollout.trainer.export import Exporter
from rollout.trainer.lora import with_adapters
from rollout.trainer.updater import Updater


class Builder(ExitStack):
    """Leaving its ``with`` block closes what it has built. Every rank must make the same calls."""

    def __init__(self, cfg: RunConfig, ranks: Ranks = ALONE) -> None:
        super().__init__()
        self.cfg, self.link = cfg, StageLink(ranks, getattr(cfg, "pipeline_stages", 1))
        self.loader = Loader(cfg.device, cfg.dtype, cfg.folder, ranks, trains=cfg.trains)

    @cached_property
    def tokenizer(self) -> Any:
        """Of text alone."""
        return text_tokenizer(self.processor)

    @cached_property
    def processor(self) -> Any:
        """What the key ``tokenizer`` builds, which may be a plain tokenizer."""
        return build_tokenizer(self.cfg.tokenizer, getattr(self.cfg, "chat_template", None))

    @cached_property
    def engine_options(self) -> EngineOptions:
        """The config's, with any draft model loaded."""
        draft = self.cfg.models.get("engine.draft")
        return self.cfg.engine.options(self.loader.load(draft) if draft else self.cfg.engine.draft)

    def fitted_options(
        self, model: nn.Module, needs: TrainingNeeds, largest_row: int = 0, rows: int | None = None
    ) -> EngineOptions:
        """The same, with the run's budgets for defaults. Those become part of the config."""
        cfg, options = self.cfg, self.engine_options
        live = Session(model, self.processor, options, link=self.link).model
        rows = rows or options.max_batch_size
        budgets = fix_budgets(
            cfg.budgets, live, self.link.ranks, needs, rows=rows, is_guided=cfg.is_guided
        )
        # Prompts that were checked before the other models were loaded must still fit.
        cache_tokens = max(budgets.max_cache_tokens or 0, largest_row) or None
        cfg.budgets = replace(budgets, max_cache_tokens=cache_tokens)
        cfg.saved_form["budgets"] = asdict(cfg.budgets)
        return replace(
            options,
            max_batch_size=options.max_batch_size or cfg.budgets.max_batch_size,
            max_cache_tokens=options.max_cache_tokens or cfg.budgets.max_cache_tokens,
        )


class GenerationBuilder(Builder):
    cfg: GenerationConfig

    @cached_property
    def run_tokenizer(self) -> Tokenizer:
        """Its template takes the run's date for today."""
        return wrap_tokenizer(chats.with_fixed_date(self.processor, self.cfg.date))

    @cached_property
    def environments(self) -> Environments:
        cfg, parser = self.cfg, self.cfg.tool_parser
        return Environments(
            self.run_tokenizer,
            cfg.sampling,
            tools=cfg.tools,
            tool_parser=components.function_or_instance("tool_parser", parser) if parser else None,
            function=build_player("environment", cfg.environment),
            agent=build_player("agent", cfg.agent),
            episode_options=cfg.episodes,
            factories=cfg.environment_factories(),
        )

    def examples(self, dataset: DatasetOptions, key: str = "dataset.source") -> list[Example]:
        """Its rows. ``key`` is the one that has given its source."""
        if isinstance(node := dataset.source, dict):
            components.check(key, node)
            rows: Any = components.build(key, node)
            if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
                raise InputError(f"{key} must return a list of rows, not a {type(rows).__name__}")
            dataset = replace(dataset, source=Rows(rows, components.name_of(node)))
        has_player = bool(self.cfg.agent or self.cfg.environment_factories())
        may_lack_prompts = has_player and self.environments.may_lack_prompts  # loads the tokenizer
        return read_examples(dataset, may_lack_prompts=may_lack_prompts)

    def formatted(self, rows: list[Example], dataset: DatasetOptions) -> list[Example]:
        """A dataset's rows, with all that the config adds to their prompts."""
        cfg, tokenizer, environments = self.cfg, self.run_tokenizer, self.environments
        if tokenizer.processor is not None and not environments.has_turns:  # which may show them
            require_none_forgotten(rows)
        rows = chats.formatted(rows, dataset, cfg.sampling, tokenizer, environments)
        match_columns(rows, [environments.function] if environments.function else [])
        return chats.with_negatives(rows, cfg.negative_prompts, tokenizer, dataset.chat)

    def rewards(self, task: Task, loader: Loader | None = None) -> list[Reward]:
        loader = loader or self.loader
        rewards = build_rewards(self.cfg.rewards, loader, task.environments, self)
        if self.cfg.trains and not (
            rewards or self.cfg.agent or "teacher_model" in self.cfg.models
        ):
            raise InputError("rewards is empty, and the environment has no get_reward")
        for reader in loader.readers:
            reader.require_same_tokenizer(self.tokenizer)
        if rewards and any(example.is_chat for example in task.examples):
            task.environments.parser.require_reads_reasoning()
        match_columns([*task.examples, *task.held_out], [reward.adapter for reward in rewards])
        show_reward_inputs(rewards, task.examples[0].prompt)
        return rewards


class TrainBuilder(GenerationBuilder):
    """Making one does the checks that need no data and no model."""

    cfg: TrainConfig

    def __init__(self, cfg: TrainConfig, ranks: Ranks) -> None:
        super().__init__(cfg, ranks)
        run_on_first(TrainingFolder(cfg).inspect, ranks)
        self._state_share = optimizer.try_out(cfg, self.loader.device, ranks)

    def task(self) -> Task:
        cfg, options = self.cfg, self.cfg.training
        examples, held_out = split(self._read, options.eval)
        left_out = []
        if not options.eval.on_training_prompts:
            left_out = rows_also_held_out(examples, held_out, self.environments)
        if options.max_steps and len(left_out) == len(examples):
            raise InputError(
                f"eval: all {len(examples)} prompts to train on are also held out, which leaves "
                "none. To evaluate on such prompts, set eval.on_training_prompts=true."
            )
        if not (held_out or options.max_steps):
            say("No prompts are held out, so the evaluation uses the dataset's own")
            held_out = examples[: options.eval.limit]
        if options.keep_best and not held_out:
            raise InputError(
                "keep_best needs prompts to evaluate on: set eval.holdout or eval.source"
            )
        return Task(examples, cfg.sampling, self.environments, held_out, left_out)

    def folder(self) -> TrainingFolder:
        """It claims ``output_dir``, and seeds the generators for the models that follow."""
        cfg, ranks, folder = self.cfg, self.link.ranks, TrainingFolder(self.cfg)
        if ranks.is_first:
            self.enter_context(output_dir.locked(folder.path))
        folder.start = run_on_first(folder.claim, ranks)
        for notice in cfg.notices():
            say(notice)
        cfg.torchtune.set_cudnn_mode()
        seed_new_weights(cfg.seed or 0)
        return folder

    def policy(self, task: Task) -> tuple[nn.Module, Task]:
        """With the task, encoded for it, so that a bad prompt does not wait for other models."""
        cfg, loader = self.cfg, self.loader
        policy = loader.load(cfg.models["policy_model"], to_shard=True)
        if cfg.training.train_vision_tower and self.run_tokenizer.processor is None:
            raise InputError("train_vision_tower needs a processor: see rollout.hub.processor")
        policy = with_adapters(policy, cfg.lora, cfg.training.train_vision_tower)
        options, policy = self.engine_options, self.trained(policy)
        checker = Session(policy, self.run_tokenizer, options, link=self.link).checker
        rows = cfg.collecting.batch_size * cfg.sampling.n, len(task.held_out) * cfg.training.eval.n
        task = task.encoded(checker, *rows)
        self._planner({"policy": policy}, task, holds_reference=False).require_fit()
        return policy, task

    def trained(self, model: nn.Module) -> nn.Module:
        """Ready a model for gradients. A value head has no layers to checkpoint."""
        if self.cfg.training.enable_activation_checkpointing and not isinstance(model, nn.Linear):
            library_of(model).training.checkpoint_activations(model)
        return self.loader.shard(model)

    def reference(self, policy: nn.Module) -> Frozen | None:
        cfg, source = self.cfg, self.cfg.models.get("reference")
        if not cfg.has_reference:
            return None
        if source is None or source.has_same_files_as(cfg.models["policy_model"]):
            return Reference(policy, batch_invariant=cfg.engine.batch_invariant)
        model = self.loader.shard(self.loader.load(source, to_shard=True).requires_grad_(False))
        reference = Frozen(model, batch_invariant=cfg.engine.batch_invariant)
        # A builder's adapters are random, and have no effect.
        reference.weights = {k: x for k, x in reference.weights.items() if ".lora_" not in k}
        return reference

    def teacher(self) -> Frozen | None:
        if (source := self.cfg.models.get("teacher_model")) is None:
            return None
        model = self.loader.load_reader(source, scalar=False, to_shard=True)
        return Teacher(self.loader.shard(model))

    def engine(self, algorithm: Algorithm, task: Task) -> Engine:
        """Call it once every model is loaded. It divides up the memory that they leave."""
        cfg, shadow, training = self.cfg, make_shadow(algorithm.policy), self.cfg.training
        vocab_size = min(max(self.run_tokenizer.decodable_ids()) + 1, shadow.vocab_size)
        longest = max(len(x.tokens) for x in task.examples + task.held_out) + cfg.max_new_tokens
        fullest = max(task.examples + task.held_out, key=lambda x: len(images_in(x.tokens)))
        for reader in self.loader.readers:
            reader.require_sees(fullest)
            reader.require_fits(vocab_size, min(longest, shadow.context))
            reader.require_same_tokenizer(self.tokenizer)
        planner = self._planner(algorithm.models, task, holds_reference=True)
        planner.require_fit()
        plan, rows = planner.plan, self._rows_at_once
        needs = TrainingNeeds(plan.copies + plan.optimizer, plan.gradients, planner.most_per_token)
        options = self.fitted_options(algorithm.policy, needs, task.largest_row, rows)
        if training.max_tokens_per_pass is None:
            training.max_tokens_per_pass = cfg.budgets.max_tokens_per_pass
        options.max_batch_size = max(options.max_batch_size or 0, rows or 0) or None
        tokens = options.max_cache_tokens or 0, training.max_tokens_per_pass or 0
        say(str(replace(plan, cache_tokens=tokens[0], pass_tokens=tokens[1])))
        if self.loader.device.type == "cpu" and not cfg.has_caller:  # it cannot be undone
            keep_freed_memory()
        return Engine(algorithm.policy, tokenizer=self.run_tokenizer, **vars(options))

    def optimizer(self, algorithm: Algorithm, **by_model: Any) -> Updater:
        updater = optimizer.build_updater(self.cfg, algorithm.models, **by_model)
        return self.enter_context(closing(updater))

    def exporter(self, policy: nn.Module) -> Exporter:
        cfg, checkpointer = self.cfg, self.loader.checkpointers.get("checkpointer")
        if not library_of(policy).export.has_transformers_config(policy, checkpointer):
            say("The policy has no transformers config, so it will be saved in torchtune's format")
        is_as_loaded = components.resolve("policy_model", cfg.policy_model) in hub.STAGE_LOADERS
        return Exporter(self.processor, checkpointer, cfg.has_caller, is_as_loaded)

    @property
    def _rows_at_once(self) -> int | None:
        """Those that generate side by side, if the config decides that and not the memory."""
        cfg = self.cfg
        if cfg.collecting.partial_rollouts and cfg.engine.max_batch_size is None:
            # Rows that run ahead of those in the queue would sample tokens that are taken back.
            return cfg.collecting.groups_at_once * cfg.sampling.n
        return cfg.engine.max_batch_size

    def _planner(self, models: dict[str, nn.Module], task: Task, **state: bool) -> MemoryPlanner:
        live = Session(
            models["policy"], self.run_tokenizer, self.engine_options, link=self.link
        ).model
        known: Any = {"state_share": self._state_share, "rows_at_once": self._rows_at_once, **state}
        return MemoryPlanner(self.cfg, task, self.link, models, live, **known)

    def _read(self, **changes: Any) -> list[Example]:
        cfg = self.cfg
        if cfg.dataset_nodes:
            if cfg.environment_factory or cfg.agent:
                key = "agent" if cfg.agent else "environment_factory"
                raise InputError(f"{key} needs dataset.source, and no torchtune dataset")
            rows = read_datasets(cfg.dataset_nodes, self.tokenizer, **changes)
            return self.formatted(rows, cfg.dataset)
        dataset = cfg.dataset.elsewhere(**changes) if changes else cfg.dataset
        rows = self.examples(dataset, "eval.source" if "source" in changes else "dataset.source")
        for row in () if dataset.prefill else rows:
            if not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant":
                raise InputError(
                    f"{row.where}: the chat ends with the assistant's answer, which the policy "
                    "would see. Move it to another column. If the policy is to continue it, set "
                    "dataset.prefill=true."
                )
        return self.formatted(rows, dataset)
