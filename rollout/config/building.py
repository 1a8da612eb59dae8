"""From a checked config to the objects of a run. A recipe asks for each, and puts them together."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from rollout.algorithms.algorithm import Algorithm
from rollout.algorithms.reference import Frozen, OtherModel, Reference
from rollout.api import Engine
from rollout.config import components, optimizer, output_dir
from rollout.config.devices import keep_freed_memory
from rollout.config.loader import Loader, load_tokenizer, seed_new_weights
from rollout.config.memory_plan import MemoryPlan, MemoryPlanner, fix_budgets
from rollout.config.parts import Part, Players, naming_part
from rollout.config.rewards import build_rewards, show_input
from rollout.config.run_config import GenerationConfig, RunConfig
from rollout.config.torchtune_keys import read_datasets
from rollout.config.train_config import TrainConfig
from rollout.config.training_folder import TrainingFolder
from rollout.data import chats
from rollout.data.dataset import Rows, read_examples
from rollout.data.examples import Example, match_columns
from rollout.data.image_columns import require_none_forgotten
from rollout.data.mix import Mix
from rollout.data.task import EvalOptions, Task, rows_also_held_out, split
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
from rollout.trainer.checkpoint import read_progress
from rollout.trainer.export import Exporter
from rollout.trainer.folder import RunFolder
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
        return load_tokenizer(self.cfg.tokenizer, getattr(self.cfg, "chat_template", None))

    @cached_property
    def run_tokenizer(self) -> Tokenizer:
        """Its template takes the run's date for today."""
        return wrap_tokenizer(chats.with_fixed_date(self.processor, self.cfg.date))

    @cached_property
    def engine_options(self) -> EngineOptions:
        """The config's, with any draft model loaded."""
        draft = self.cfg.models.get("engine.draft")
        return self.cfg.engine.options(self.loader.load(draft) if draft else self.cfg.engine.draft)

    def fitted_options(
        self, model: nn.Module, plan: MemoryPlan | None = None, largest_row: int = 0
    ) -> EngineOptions:
        """The same, with the run's budgets for defaults. Those become part of the config."""
        cfg, options = self.cfg, self.engine_options
        budgets = fix_budgets(cfg, self._session(model).model, self.link.ranks, plan)
        # Prompts that were checked before the other models were loaded must still fit.
        cache_tokens = max(budgets.max_cache_tokens or 0, largest_row) or None
        cfg.budgets = replace(budgets, max_cache_tokens=cache_tokens)
        cfg.saved_form["budgets"] = asdict(cfg.budgets)
        return replace(
            options,
            max_batch_size=options.max_batch_size or cfg.budgets.max_batch_size,
            max_cache_tokens=options.max_cache_tokens or cfg.budgets.max_cache_tokens,
        )

    def _session(self, model: nn.Module) -> Session:
        """One that is never run, to check prompts and to measure the model."""
        return Session(model, self.run_tokenizer, self.engine_options, link=self.link)


class GenerationBuilder(Builder):
    cfg: GenerationConfig

    def __init__(self, cfg: GenerationConfig, ranks: Ranks = ALONE) -> None:
        super().__init__(cfg, ranks)
        self._environments: list[tuple[Players, Environments]] = []

    def environments(self, part: Part) -> Environments:
        """Parts with the same players have the same."""
        cfg = self.cfg
        for players, built in self._environments:
            if players == part.players:
                return built
        built = part.players.build(self.run_tokenizer, cfg.sampling, cfg.tool_parser, cfg.episodes)
        self._environments.append((part.players, built))
        return built

    def examples(self, part: Part, key: str = "dataset.source") -> list[Example]:
        """Its dataset's rows. ``key`` is the one that has given the source."""
        dataset = part.dataset
        if isinstance(node := dataset.source, dict):
            components.check(key, node)
            rows: Any = components.build(key, node)
            if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
                raise InputError(f"{key} must return a list of rows, not a {type(rows).__name__}")
            dataset = replace(dataset, source=Rows(rows, components.name_of(node)))
        # Only these need the tokenizer loaded before the dataset is checked.
        may_lack = part.players.may_give_rewards and self.environments(part).may_lack_prompts
        return read_examples(dataset, may_lack_prompts=may_lack)

    def formatted(self, rows: list[Example], part: Part) -> list[Example]:
        """A dataset's rows, with all that the config adds to their prompts."""
        tokenizer, environments = self.run_tokenizer, self.environments(part)
        if tokenizer.processor is not None and not environments.has_turns:  # which may show them
            require_none_forgotten(rows)
        rows = chats.formatted(rows, part.dataset, part.sampling, tokenizer, environments)
        match_columns(rows, [environments.function] if environments.function else [])
        return chats.with_negatives(rows, self.cfg.negative_prompts, tokenizer, part.dataset.chat)

    def task(self, rows: list[Example], part: Part) -> Task:
        """``rows`` must be formatted."""
        examples = [replace(row, part=part.key) for row in rows]
        named: Any = {"key": part.key, "weight": part.weight, "passing": part.passing}
        return Task(examples, part.sampling, self.environments(part), **named)

    def rewards(self, tasks: Sequence[Task], loader: Loader | None = None) -> list[Reward]:
        """Those of all the config's parts and sets, of which ``tasks`` must be made."""
        cfg, loader = self.cfg, loader or self.loader
        environments = {task.key: task.environments for task in tasks}
        sources = {part.key: part.rewards for part in cfg.parts + cfg.sets}
        rewards = build_rewards(sources, environments, loader, self)
        for reader in loader.readers:
            reader.require_same_tokenizer(self.tokenizer)
        for task in tasks:
            own = [reward for reward in rewards if task.key in reward.parts]
            is_taught = task.environments.has_agent or "teacher_model" in cfg.models
            with naming_part(task.key):
                if cfg.trains and not (own or is_taught):
                    raise InputError("rewards is empty, and the environment has no get_reward")
                if own and any(example.is_chat for example in task.examples):
                    task.environments.parser.require_reads_reasoning()
                match_columns(task.examples, [reward.adapter for reward in own])
        for reward in rewards:
            show_input(reward, next(x for x in tasks if x.key in reward.parts).examples[0].prompt)
        return rewards


class TrainBuilder(GenerationBuilder):
    """Making one does the checks that need no data and no model."""

    cfg: TrainConfig

    def __init__(self, cfg: TrainConfig, ranks: Ranks) -> None:
        super().__init__(cfg, ranks)
        run_on_first(TrainingFolder(cfg).inspect, ranks)
        self._state_share = optimizer.try_out(cfg, self.loader.device, ranks)

    def mix(self) -> Mix:
        cfg, options = self.cfg, self.cfg.training.eval
        parts, evaluations = [], []
        for part in cfg.parts:
            # A set of its name takes the place of a part's own held-out rows.
            has_set = any(x.key == f"eval.{part.key}" for x in cfg.sets)
            with naming_part(part.key):
                rows, held_out = split(
                    partial(self._read, part), EvalOptions() if has_set else options
                )
            parts.append(self.task(rows, part))
            evaluations += [self.task(held_out, part.evaluated(options))] if held_out else []
        for part in cfg.sets:
            with naming_part(part.key):
                evaluations.append(self.task(self._read(part), part))
        if not options.on_training_prompts:
            parts = [replace(x, left_out=rows_also_held_out(x, evaluations)) for x in parts]
        for task in parts if cfg.training.max_steps else ():
            if len(task.left_out) == len(task.examples):
                raise InputError(
                    f"{task.key or 'eval'}: all {len(task.examples)} prompts to train on are also "
                    "held out, which leaves none. To evaluate on such prompts, set "
                    "eval.on_training_prompts=true."
                )
        if not (evaluations or cfg.training.max_steps):
            say("No prompts are held out, so the evaluation uses the dataset's own")
            pairs = zip(parts, cfg.parts, strict=True)
            evaluations = [
                self.task(x.examples[: options.limit], y.evaluated(options)) for x, y in pairs
            ]
        if cfg.training.keep_best and not evaluations:
            raise InputError(
                "keep_best needs prompts to evaluate on: set eval.holdout or eval.source"
            )
        return Mix(parts, evaluations)

    def folder(self) -> TrainingFolder:
        """It claims ``output_dir``, and seeds the generators for the models that follow."""
        cfg, ranks, folder = self.cfg, self.link.ranks, TrainingFolder(self.cfg)
        if ranks.is_first:
            self.enter_context(output_dir.locked(folder.path))
        folder.start, folder.is_new_stage = run_on_first(folder.claim, ranks)
        for notice in cfg.notices():
            say(notice)
        cfg.torchtune.set_cudnn_mode()
        seed_new_weights(cfg.seed or 0)
        return folder

    def policy(self, mix: Mix) -> tuple[nn.Module, Mix]:
        """With the mix, encoded for it, so that a bad prompt does not wait for other models."""
        cfg, loader = self.cfg, self.loader
        source = cfg.models["policy_model"]
        for key in {"reference", "teacher_model"} & cfg.models.keys():
            cfg.models[key] = cfg.models[key].apart_from(source)
        policy = loader.load(source, to_shard=True)
        if cfg.training.train_vision_tower and self.run_tokenizer.processor is None:
            raise InputError("train_vision_tower needs a processor: see rollout.hub.processor")
        policy = with_adapters(policy, cfg.lora, cfg.training.train_vision_tower)
        policy = self.trained(policy)
        mix = mix.encoded(self._session(policy).checker, cfg.collecting.batch_size)
        self._plan({"policy": policy}, mix, holds_reference=False)
        return policy, mix

    def trained(self, model: nn.Module) -> nn.Module:
        """Ready a model for gradients. A value head has no layers to checkpoint."""
        if self.cfg.training.enable_activation_checkpointing and not isinstance(model, nn.Linear):
            library_of(model).training.checkpoint_activations(model)
        return self.loader.shard(model)

    def reference(self, policy: nn.Module) -> Frozen | None:
        cfg, source = self.cfg, self.cfg.other_reference
        if not cfg.has_reference:
            return None
        if source is None:
            return Reference(policy, batch_invariant=cfg.engine.batch_invariant)
        if cfg.reference_model:
            return self.frozen("reference")
        model = self.loader.shard(self.loader.load(source, to_shard=True).requires_grad_(False))
        reference = Frozen(model, batch_invariant=cfg.engine.batch_invariant)
        # A builder's adapters are random, and have no effect.
        reference.weights = {k: x for k, x in reference.weights.items() if ".lora_" not in k}
        return reference

    def frozen(self, key: str) -> Frozen | None:
        """A teacher or a reference of its own, if the config has one."""
        if (source := self.cfg.models.get(key)) is None:
            return None
        model = self.loader.load_reader(source, scalar=False, to_shard=True)
        return OtherModel(self.loader.shard(model))

    def engine(self, algorithm: Algorithm, mix: Mix) -> Engine:
        """Call it once every model is loaded. It divides up the memory that they leave."""
        cfg, shadow, training = self.cfg, make_shadow(algorithm.policy), self.cfg.training
        vocab_size = min(max(self.run_tokenizer.decodable_ids()) + 1, shadow.vocab_size)
        longest = max(task.longest_row for task in mix.tasks)
        fullest = max(mix.examples + mix.held_out, key=lambda x: len(images_in(x.tokens)))
        for reader in self.loader.readers:
            reader.require_sees(fullest)
            reader.require_fits(vocab_size, min(longest, shadow.context))
            reader.require_same_tokenizer(self.tokenizer)
        plan = self._plan(algorithm.models, mix, holds_reference=True)
        options = self.fitted_options(algorithm.policy, plan, mix.largest_row)
        if training.max_tokens_per_pass is None:
            training.max_tokens_per_pass = cfg.budgets.max_tokens_per_pass
        options.max_batch_size = max(options.max_batch_size or 0, cfg.rows_at_once or 0) or None
        tokens = options.max_cache_tokens or 0, training.max_tokens_per_pass or 0
        say(str(replace(plan, cache_tokens=tokens[0], pass_tokens=tokens[1])))
        if self.loader.device.type == "cpu" and not cfg.has_caller:  # it cannot be undone
            keep_freed_memory()
        return Engine(algorithm.policy, tokenizer=self.run_tokenizer, **vars(options))

    def optimizer(self, algorithm: Algorithm, folder: RunFolder, **by_model: Any) -> Updater:
        progress = read_progress(folder.start) if folder.start else None
        updater = optimizer.build_updater(self.cfg, algorithm.models, progress, **by_model)
        return self.enter_context(closing(updater))

    def exporter(self, policy: nn.Module) -> Exporter:
        cfg, checkpointer = self.cfg, self.loader.checkpointers.get("checkpointer")
        if not library_of(policy).export.has_transformers_config(policy, checkpointer):
            say("The policy has no transformers config, so it will be saved in torchtune's format")
        is_as_loaded = cfg.models["policy_model"].is_whole_checkpoint
        return Exporter(self.processor, checkpointer, cfg.has_caller, is_as_loaded)

    def _plan(self, models: dict[str, nn.Module], mix: Mix, *, holds_reference: bool) -> MemoryPlan:
        """It refuses a run that cannot fit."""
        live = self._session(models["policy"]).model
        planner = MemoryPlanner(
            self.cfg, mix, self.link, models, live, self._state_share, holds_reference
        )
        planner.require_fit()
        return planner.plan

    def _read(self, part: Part, **changes: Any) -> list[Example]:
        """Its formatted rows, from any other ``source`` or ``split``."""
        if self.cfg.dataset_nodes and not part.key:
            if part.players.may_give_rewards:
                key = "agent" if part.players.agent else "environment_factory"
                raise InputError(f"{key} needs dataset.source, and no torchtune dataset")
            rows = read_datasets(self.cfg.dataset_nodes, self.tokenizer, **changes)
            return self.formatted(rows, part)
        part = replace(part, dataset=part.dataset.elsewhere(**changes)) if changes else part
        rows = self.examples(part, "eval.source" if "source" in changes else "dataset.source")
        for row in () if part.dataset.prefill else rows:
            if not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant":
                raise InputError(
                    f"{row.where}: the chat ends with the assistant's answer, which the policy "
                    "would see. Move it to another column. If the policy is to continue it, set "
                    "dataset.prefill=true."
                )
        return self.formatted(rows, part)
