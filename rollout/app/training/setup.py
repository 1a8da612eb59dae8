"""From a training config to a finished run.

Only this file and ``settings`` read the whole config. Each part gets only its own settings.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torchtune.training
from torch import nn

from rollout import components, hub
from rollout.app.config.keys import schema_defaults
from rollout.app.config.training import FREE_KEYS, NEW_FOLDER_KEYS, TrainConfig
from rollout.app.data.chats import negative_prompts
from rollout.app.data.prompts import PromptSet
from rollout.app.data.splits import read_splits, rows_also_held_out
from rollout.app.loading import Loader, seed_new_weights
from rollout.app.output import export, folder, history
from rollout.app.output.export import Exporter
from rollout.app.output.logger import Logger
from rollout.app.output.monitor import Monitor, MonitorSettings
from rollout.app.output.reward_inputs import show_reward_inputs
from rollout.app.output.sample_table import SampleTable
from rollout.app.output.terminal import say
from rollout.app.output.training_folder import EVALUATIONS, TrainingFolder
from rollout.app.training import policy
from rollout.app.training.frozen import FrozenWeights
from rollout.app.training.loop import Identity, TrainingLoop
from rollout.app.training.memory import fix_training_budgets, keep_freed_memory
from rollout.app.training.settings import (
    evaluation_settings,
    loop_settings,
    optimizer_settings,
    penalty,
    step_settings,
)
from rollout.app.training.signals import Signals
from rollout.distributed.groups import Group, run_on_first
from rollout.engine.budget import plan_budget
from rollout.engine.checker import RequestChecker
from rollout.engine.live_model import LiveModel
from rollout.errors import InputError
from rollout.fitting import Run
from rollout.models import make_shadow
from rollout.rewards.building import build_rewards
from rollout.rewards.calling import StepRewards
from rollout.train.algorithm import Algorithm
from rollout.train.balancing import with_balancing
from rollout.train.checkpoint import Checkpoints
from rollout.train.collector import Collector
from rollout.train.data import Example, fingerprint
from rollout.train.generation import GeneratorSettings
from rollout.train.passes import Passes, key_copy_cost
from rollout.train.scoring import score
from rollout.train.step import Scorer, Trainer

MakeAlgorithm = Callable[[nn.Module, Loader], Algorithm]  # from the policy, and a loader for more


def train(cfg: TrainConfig, make_algorithm: MakeAlgorithm, group: Group) -> Run:
    """Train the policy that ``cfg`` names, and export it. Every rank of ``group`` calls this."""
    output = TrainingFolder(
        path=cfg.folder,
        resumes=cfg.resume_from_checkpoint is True,
        origin=cfg.origin,
        config=cfg.saved_form,
        defaults=schema_defaults(type(cfg)),
        free_keys=FREE_KEYS,
        new_folder_keys=NEW_FOLDER_KEYS,
    )
    run_on_first(output.inspect, group)
    with ExitStack() as stack:
        setup = _Setup(cfg, group, stack)
        if group.is_first:
            stack.enter_context(folder.locked(output.path))
        signals = stack.enter_context(Signals(group).installed())
        last_checkpoint = run_on_first(output.claim, group)
        loop = setup.make_loop(make_algorithm, Checkpoints(output.checkpoints, group), signals)
        if last_checkpoint is not None:
            loop.resume(last_checkpoint)
        run_on_first(output.save_config, group)  # it now has the budgets
        setup.announce()
        monitor = None
        if group.is_first:
            monitor = stack.enter_context(closing(setup.make_monitor(loop.step)))
        with setup.profiling() as after_step:
            loop.run(monitor, after_step)
        if cfg.steps:
            _finish(cfg, setup, loop, monitor, output.policy, group)
        else:
            say(f"The evaluation is in {output.path / EVALUATIONS}")
        return Run(
            metrics=run_on_first(partial(history.read_rows, output.metrics), group),
            evaluations=run_on_first(partial(history.read_rows, output.path / EVALUATIONS), group),
            policy=setup.policy,
            output_dir=output.path,
            best_checkpoint=loop.best_checkpoint(),
        )


def _finish(
    cfg: TrainConfig,
    setup: "_Setup",
    loop: TrainingLoop,
    monitor: Monitor | None,
    export_path: Path,
    group: Group,
) -> None:
    """Export the policy, and say how the run has ended."""
    kl = loop.kl_past_limit()
    exporter = Exporter(
        setup.tokenizer,
        setup.checkpointer,
        loop.sample_tokens(),
        setup.stop_tokens,
        keeps_policy=cfg.has_caller,
        is_as_loaded=components.resolve("policy_model", cfg.policy_model) in hub.STAGE_LOADERS,
    )
    exporter.export(setup.policy, export_path, group)
    loop.trust_newest_checkpoint()
    if monitor is not None:
        monitor.finish()
    say(f"The policy is in {export_path}")
    if best := loop.best_checkpoint():
        say(f"The best checkpoint by {cfg.keep_best} is {best}. rollout export saves its policy.")
    if kl is not None:
        say(f"Stopped at step {loop.step}: its KL of {kl:.3g} is above max_kl={cfg.max_kl}")


class _Setup:
    """Builds a run's parts. Making it does the quick checks, and ``make_loop`` loads the models."""

    def __init__(self, cfg: TrainConfig, group: Group, stack: ExitStack) -> None:
        """Closing ``stack`` closes the environments, and ends the rewards' workers."""
        self._cfg, self._group, self._options, self._stack = cfg, group, cfg.options(), stack
        self._loader = Loader(cfg.device, cfg.dtype, cfg.folder, group)
        self._stage = cfg.stage_of(group)
        self._largest_row = 0  # in cached tokens, of the prompts that have been encoded
        self.stop_tokens: list[int] = []
        self._examples: list[Example] = []
        self._held_out: list[Example] = []
        self._frozen = FrozenWeights(self._loader, group)
        self._step_settings = step_settings(cfg)
        self._optimizer_settings = optimizer_settings(cfg)
        self._optimizer_settings.try_out(self._loader.device, group)
        self.tokenizer = cfg.build_tokenizer()
        prompt_format = cfg.prompt_format(self.tokenizer)
        self._wrapped_tokenizer = prompt_format.tokenizer
        self._interaction = prompt_format.interaction
        if self._interaction.factories is not None:
            stack.callback(self._interaction.factories.close_all)
        self._datasets = read_splits(cfg.dataset, cfg.eval, self.tokenizer, prompt_format)
        self._left_out = rows_also_held_out(*self._datasets, cfg.eval, self._interaction)
        if cfg.steps and len(self._left_out) == len(self._datasets[0].prompts):
            raise InputError(
                f"eval: all {len(self._left_out)} prompts to train on are also held out, which "
                "leaves none. To evaluate on prompts that are trained on, set "
                "eval.on_training_prompts=true."
            )
        if not self._datasets[1].prompts:
            self._do_without_held_out_prompts()

    @property
    def checkpointer(self) -> Any:
        """The policy's, which can also export it."""
        return self._loader.checkpointers.get("checkpointer")

    def make_loop(
        self, make_algorithm: MakeAlgorithm, checkpoints: Checkpoints, signals: Signals
    ) -> TrainingLoop:
        cfg, seed = self._cfg, int(self._cfg.seed or 0)
        if cfg.cudnn_deterministic_mode is not None:
            torchtune.training.set_seed(0, cfg.cudnn_deterministic_mode)
        seed_new_weights(seed)
        self._trainer = self._make_trainer(make_algorithm)
        self._stack.callback(self._trainer.updater.close)
        if self._loader.device.type == "cpu" and not cfg.has_caller:  # it cannot be undone
            keep_freed_memory()
        # The hash covers the rows that are left out too, as a new folder may hold out others.
        prompts, frozen = fingerprint(self._examples), self._frozen
        weights = frozen.checksums, frozen.reference_adapters
        identity = Identity(prompts, sorted(self._left_out), *weights, self.stop_tokens)
        if cfg.steps:
            self._examples = [x for i, x in enumerate(self._examples) if i not in self._left_out]
        data = self._examples, self._held_out, identity
        return TrainingLoop(self._trainer, *data, checkpoints, signals, loop_settings(cfg))

    def make_monitor(self, step: int) -> Monitor:
        cfg, device = self._cfg, self._loader.device
        settings = MonitorSettings(
            steps=cfg.steps,
            log_every=cfg.log_every_n_steps,
            log_samples_every=cfg.log_samples_every_n_steps,
            memory_device=device if cfg.log_peak_memory_stats and device.type == "cuda" else None,
            table=SampleTable(self._wrapped_tokenizer.decode_with_marks, self._reward_columns),
        )
        logger = Logger(cfg.metric_logger, cfg.folder, cfg.saved_form)
        return Monitor(cfg.folder, logger, settings, step)

    @contextmanager
    def profiling(self) -> Iterator[Callable[[], object]]:
        """Run torchtune's profiler if the config asks for it. Yields what to call after a step."""
        node = self._cfg.profiler_node()
        if not (node.get("enabled") and self._group.is_first):
            yield lambda: None
            return
        output_dir = str(self._cfg.folder / "profile")
        profiler, _ = components.build("profiler", node, output_dir=output_dir)
        with profiler:
            yield profiler.step

    def announce(self) -> None:
        cfg, ranks = self._cfg, self._group.size
        for notice in cfg.notices():
            say(notice)
        show_reward_inputs(self._rewards, self._examples[0].prompt)
        if cfg.steps == 0:
            say(f"Evaluating {len(self._held_out)} prompts x {cfg.eval.n} samples")
            return
        if not export.has_transformers_config(self.policy, self.checkpointer):
            say("The policy has no transformers config, so it will be saved in torchtune's format")
        if self._left_out:
            say(f"Left {len(self._left_out)} prompts out of training, as they are also held out")
        trained = sum(weight.numel() for weight in self._trainer.updater.weights.values())
        sharded = f", sharded over {ranks} processes" if ranks > 1 else ""
        say(
            f"{cfg.steps} steps of {cfg.batch_size} prompts x {self._options.n} samples, from "
            f"{len(self._examples)} prompts with {len(self._held_out)} more held out. Training "
            f"{trained:,} weights on {self._loader.device}, {cfg.dtype}{sharded}. Writing to "
            f"{cfg.folder}"
        )

    def _do_without_held_out_prompts(self) -> None:
        cfg, prompts = self._cfg, self._datasets[0]
        if cfg.steps == 0:
            say("No prompts are held out, so the evaluation uses the dataset's own")
            self._datasets = prompts, prompts[: cfg.eval.limit]
        elif cfg.keep_best:
            raise InputError(
                "keep_best needs prompts to evaluate on: set eval.holdout or eval.source"
            )

    def _make_trainer(self, make_algorithm: MakeAlgorithm) -> Trainer:
        cfg, loader = self._cfg, self._loader
        environment = self._interaction.environment
        rewards = build_rewards(cfg.reward_nodes(), loader, self._interaction, self._stack)
        if not (rewards or cfg.teacher_source()):
            raise InputError("rewards is empty, and the environment has no get_reward")
        self._rewards = rewards
        if rewards and self._datasets[0].has_chats:
            self._interaction.parser.require_reads_reasoning()
        for dataset in self._datasets:
            dataset.match_columns([*rewards, environment] if environment else rewards)
        self._reward_columns = [path for reward in rewards for path in reward.paths()]
        algorithm = self._load_models(make_algorithm)
        reference = self._load_reference() if cfg.kl_coeff else None
        source = cfg.teacher_source()
        teacher = None if source is None else self._frozen.load_teacher(source)
        self._require_readers_fit()
        self._fix_budgets(algorithm)
        collector = Collector(
            settings=self._generator_settings(),
            start_rewards=partial(StepRewards, rewards),
            penalty=penalty(cfg),
        )
        passes = Passes(
            group=self._group,
            tokens=cfg.max_tokens_per_pass or cfg.budgets.max_tokens_per_pass or sys.maxsize,
            forward_rows=cfg.forward_batch_size,
            accumulation=cfg.gradient_accumulation_steps,
            key_copy_cost=key_copy_cost(
                self.policy, loader.device, is_checkpointed=cfg.enable_activation_checkpointing
            ),
            pads_rows=make_shadow(self.policy).scores_padded_rows,
        )
        return Trainer(
            algorithm=with_balancing(algorithm, passes),
            collector=collector,
            policy=partial(
                score, self.policy, batch_invariant=self._engine_options.batch_invariant
            ),
            reference=reference,
            teacher=teacher,
            updater=self._optimizer_settings.make_updater(algorithm.models),
            settings=self._step_settings,
            evaluation=evaluation_settings(cfg),
            passes=passes,
            group=self._group,
        )

    def _generator_settings(self) -> GeneratorSettings:
        cfg, negatives = self._cfg, self._negatives(1)
        engine_options = cfg.budgets.as_defaults_of(self._engine_options)
        if cfg.partial_rollouts and self._engine_options.max_batch_size is None:
            # Rows that run ahead of those in the queue would sample tokens that are taken back.
            rows = cfg.groups_at_once * self._options.n
            engine_options.max_batch_size = max(engine_options.max_batch_size or 0, rows)
        most_open = cfg.max_environments or engine_options.max_batch_size
        return GeneratorSettings(
            policy=self.policy,
            tokenizer=self._wrapped_tokenizer,
            engine_options=engine_options,
            options=self._options,
            negative_prompt=negatives[0] if negatives else None,
            interaction=self._interaction,
            largest_row=self._largest_row,
            max_environments=most_open if self._interaction.factories else None,
            group=self._group,
            stages=cfg.pipeline_stages,
        )

    def _fix_budgets(self, algorithm: Algorithm) -> None:
        cfg = self._cfg
        budgets = fix_training_budgets(
            cfg.budgets,
            LiveModel(self.policy, self._engine_options, self._stage),
            algorithm.models,
            self._group,
            is_guided=self._options.is_guided,
            is_checkpointed=cfg.enable_activation_checkpointing,
            fp32_copies=cfg.fp32_master_weights,
        )
        # The prompts were checked before the other models were loaded, so they must still fit.
        cache_tokens = max(budgets.max_cache_tokens or 0, self._largest_row)
        cfg.keep_budgets(replace(budgets, max_cache_tokens=cache_tokens))

    def _load_models(self, make_algorithm: MakeAlgorithm) -> Algorithm:
        """Load the policy, encode the prompts for it, and load the algorithm's other models."""
        cfg, loader = self._cfg, self._loader
        model = loader.load(cfg.policy_source().without_output_dir(), to_shard=True)
        self.policy = policy.with_adapters(model, cfg.lora)
        engine_options = cfg.engine.options(default_batch_size=cfg.forward_batch_size)
        self._engine_options = loader.with_draft(engine_options, cfg.engine.draft_source())
        # Prompts are checked as early as can be. A model to shard has no device until it is.
        if self._group.size == 1:
            self._examples, self._held_out = map(self._encode, self._datasets)
        algorithm = make_algorithm(self.policy, loader)
        for name, trained in algorithm.models.items():
            if cfg.enable_activation_checkpointing:
                policy.checkpoint_activations(trained)
            self._frozen.note_base_of(name, loader.shard(trained))
        if self._group.size > 1:
            self._examples, self._held_out = map(self._encode, self._datasets)
        return algorithm

    def _load_reference(self) -> Scorer:
        source, is_invariant = self._cfg.reference_source(), self._engine_options.batch_invariant
        if source is None or source.has_same_files_as(self._cfg.policy_source()):
            return self._frozen.copy_reference(self.policy, batch_invariant=is_invariant)
        return self._frozen.load_reference(source, batch_invariant=is_invariant)

    def _encode(self, dataset: PromptSet) -> list[Example]:
        """Encode the prompts, and check each against the model as the engine will."""
        model = LiveModel(self.policy, self._engine_options, self._stage)
        budget = plan_budget(model, self._engine_options)
        checker = RequestChecker(model.policy, self._wrapped_tokenizer, budget, model.layout)
        options = replace(
            self._options,
            negative_prompts=self._negatives(len(dataset.inputs)),
            chat_template_kwargs=dataset.template_kwargs,
            environment=self._interaction.for_rows([], []),  # it is not called
        )
        with dataset.locating_errors():
            request = checker.check(dataset.inputs, options)
        self._largest_row = max(self._largest_row, request.largest_row())
        self.stop_tokens = sorted({*self.stop_tokens, *request.settings.sampling.stop_tokens})
        rows, advice = self._cfg.samples_per_step, "Lower batch_size, n or max_generated_tokens."
        if dataset is self._datasets[1]:
            rows, advice = len(dataset.inputs) * self._cfg.eval.n, "Lower eval.limit or eval.n."
        checker.require_result_fits(request, rows, [advice])
        return [
            Example(
                dataset.prompts[i],
                ids.tolist(),
                dataset.columns[i],
                dataset.where(i),
                dataset.template_kwargs[i],
                dataset.inputs[i],
            )
            for i, ids in enumerate(request.prompts)
        ]

    def _negatives(self, count: int) -> list[Any] | None:
        chat = getattr(self._cfg.dataset, "chat", False)
        return negative_prompts(self._cfg.negative_prompts, count, self._wrapped_tokenizer, chat)

    def _require_readers_fit(self) -> None:
        shadow = make_shadow(self.policy)
        vocab_size = min(max(self._wrapped_tokenizer.decodable_ids()) + 1, shadow.vocab_size)
        longest_prompt = max(len(example.tokens) for example in self._examples + self._held_out)
        length = min(longest_prompt + self._cfg.max_new_tokens, shadow.context)
        self._loader.require_readers_fit(vocab_size, length)
        self._loader.require_readers_share(self.tokenizer)
