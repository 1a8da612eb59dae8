"""The config keys that say how to generate. Most of them come from the engine's own options."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from omegaconf import MISSING

from rollout import components
from rollout.app.config import devices
from rollout.app.config.base import RunConfig
from rollout.app.config.budgets import Budgets
from rollout.app.config.keys import option_values, with_keys_of
from rollout.app.data.chats import PromptFormat, with_fixed_date, with_template
from rollout.app.data.prompts import DatasetConfig
from rollout.components import COMPONENT
from rollout.components.models import ModelSource
from rollout.distributed.groups import Group
from rollout.distributed.watchdog import process_count
from rollout.engine.live_model import require_compilable
from rollout.engine.options import EngineOptions, Options
from rollout.environments.building import build_interaction, check_environment
from rollout.environments.toolbox import schemas_of
from rollout.errors import InputError
from rollout.kernels.reference.attention import require_masked_kernel
from rollout.models.stages import Stage
from rollout.models.tokenizers import wrap_tokenizer
from rollout.schema import option


@with_keys_of(EngineOptions)
@dataclass
class EngineConfig:
    """The section ``engine``."""

    draft: Any = option(None, help="For speculation: lookup, or the component of a smaller model.")
    draft_checkpointer: dict[str, Any] | None = option(None, help="It loads that model's weights.")

    def check(self) -> None:
        if source := self.draft_source():
            source.check()
        elif self.draft not in (None, "lookup"):
            raise InputError(
                'engine.draft must be a model or "lookup". Give a model as in '
                "engine.draft=rollout.hub.transformers_model engine.draft.name=NAME"
            )
        elif self.draft_checkpointer is not None:
            raise InputError("engine.draft_checkpointer needs a model as engine.draft")

    def draft_source(self) -> ModelSource | None:
        if not isinstance(self.draft, dict):
            return None
        checkpointer = self.draft_checkpointer
        return ModelSource("engine.draft", self.draft, checkpointer, "engine.draft_checkpointer")

    def options(self, default_batch_size: int | None = None) -> EngineOptions:
        """The engine's options, without any draft model, which is yet to be loaded."""
        values = option_values(self, EngineOptions)
        values["max_batch_size"] = values["max_batch_size"] or default_batch_size
        return EngineOptions(**values, draft=None if self.draft_source() else self.draft)


@with_keys_of(Options, only=("stop_tokens", "guidance_scale"))
@dataclass(kw_only=True)
class EngineRunConfig(RunConfig):
    """The keys of every recipe that runs the engine."""

    tokenizer: dict[str, Any] = option(MISSING, help="The component that builds the tokenizer.")
    negative_prompts: Any = option(
        None, help="For guidance: one text for all prompts, or in generate a list of one each."
    )
    engine: EngineConfig = field(default_factory=EngineConfig)
    budgets: Budgets = field(default_factory=Budgets)
    attention_backend: str = option("auto", help="Or math, flash, efficient or cudnn.")
    device: str = option("auto", help="auto is CUDA if there is one.")
    dtype: str = option("fp32", choices=tuple(devices.DTYPES), help="fp32, bf16 or fp16.")
    metric_logger: dict[str, Any] | None = option(
        None, help="One of torchtune's loggers. The default writes to output_dir/logs."
    )

    def check(self) -> None:
        super().check()
        options = self.options()
        self.engine.check()
        device = devices.choose_device(self.device)
        with self.context():
            require_compilable(self.engine.options(), device)
            require_masked_kernel(device, devices.DTYPES[self.dtype])
        if self.negative_prompts is not None and not options.is_guided:
            raise InputError("negative_prompts has no effect while guidance_scale is 1")
        if not isinstance(self.negative_prompts, str | list | None):
            raise InputError(
                "negative_prompts must be a text in quotes, or a list of one per prompt"
            )
        components.check("tokenizer", self.tokenizer)
        if self.metric_logger is not None:
            components.check("metric_logger", self.metric_logger, supplied=["log_dir"])

    def context(self) -> AbstractContextManager[None]:
        return devices.attention_backend(self.attention_backend)

    def options(self) -> Options:
        """The arguments of ``generate``, but for the environment and the negative prompts."""
        # An evaluation has no key for the length, because each of its tasks sets that.
        values: dict[str, Any] = {"max_new_tokens": 1} | option_values(self, Options)
        return Options(**values, seed=self.seed)

    def keep_budgets(self, budgets: Budgets) -> None:
        """Make them part of the config, and of the form in which it is saved."""
        self.budgets, self.saved_form["budgets"] = budgets, asdict(budgets)

    def require_one_negative_prompt(self) -> None:
        if isinstance(self.negative_prompts, list):
            raise InputError("negative_prompts must be one text here, which serves every prompt")


@with_keys_of(Options)
@dataclass(kw_only=True)
class GenerationConfig(EngineRunConfig):
    """The keys of the recipes that sample completions for a dataset."""

    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    environment: dict[str, Any] | None = option(
        None, help="The component that answers the policy between its turns."
    )
    tools: Any = option(
        None, help="A list of Python functions by their dotted names, or of schemas."
    )
    tool_parser: dict[str, Any] | None = option(
        None, help="A function from a turn's text to its calls. By default, the template's format."
    )
    logits_processors: Any = option(
        None, help="A list of components: functions, or classes to build."
    )
    pipeline_stages: int = option(
        1, at_least=1, help="To generate, split the model over so many processes."
    )
    chat_template: str | None = option(
        None, help="A Jinja file, or a template itself, to use in place of the tokenizer's."
    )
    chat_template_date: str | None = option(
        None, help="The date that a chat template takes for today. By default, the run's first day."
    )

    def check(self) -> None:
        super().check()
        options = self.options()
        if isinstance(options.chat_template_kwargs, list):
            raise InputError(
                "chat_template_kwargs holds other keys, as in "
                "chat_template_kwargs.enable_thinking=false"
            )
        self._date()
        if self.environment is not None:
            check_environment(self.environment)
        schemas_of(self._tools)  # which refuses a tool that has none
        has_tools = any(map(callable, self._tools)) or self.environment_factories()
        has_turns = self.environment or has_tools
        if (options.max_turns or options.environment_timeout) and not has_turns:
            raise InputError("max_turns and environment_timeout have no effect with no environment")
        if self.tool_parser is not None and not has_tools:
            raise InputError("tool_parser has no effect with no function in tools")
        self._check_stages()

    def options(self) -> Options:
        return replace(super().options(), logits_processors=self._logits_processors or None)

    def environment_factories(self) -> dict[Any, Callable[[], Any]]:
        """By name, in a recipe that has them."""
        return {}

    def stage_of(self, group: Group) -> Stage | None:
        """This rank's pipeline stage, if the model is split."""
        stages = self.pipeline_stages
        return Stage(group.rank % stages, stages) if stages > 1 else None

    def build_tokenizer(self) -> Any:
        """The tokenizer, with the config's chat template."""
        return with_template(components.build("tokenizer", self.tokenizer), self.chat_template)

    def prompt_format(self, tokenizer: Any) -> PromptFormat:
        """It builds the environments, and gives the tokenizer's template the run's date."""
        options, has_own_keys = self.options(), isinstance(self.dataset, DatasetConfig)
        wrapped = wrap_tokenizer(with_fixed_date(tokenizer, self._date()))
        parser = None
        if self.tool_parser:
            parser = components.function_or_instance("tool_parser", self.tool_parser)
        return PromptFormat(
            tokenizer=wrapped,
            interaction=build_interaction(
                self.environment,
                self._tools,
                self.environment_factories(),
                wrapped,
                parser,
                options.max_tool_result_chars,
                options.reply_seconds,
            ),
            dataset=self.dataset if has_own_keys else DatasetConfig(),
            template_kwargs=options.chat_template_kwargs or {},
            special_tokens_as_text=options.special_tokens_as_text,
        )

    @cached_property
    def _logits_processors(self) -> list[Any]:
        entries = components.list_by_key("logits_processors", self.logits_processors)
        return [components.function_or_instance(key, node) for key, node in entries.items()]

    @cached_property
    def _tools(self) -> list[Any]:
        """Each is a function or a schema."""
        tools = []
        for key, node in components.list_by_key("tools", self.tools).items():
            is_schema = isinstance(node, dict) and COMPONENT not in node
            tools.append(node if is_schema else components.function(key, node))
        return tools

    def _check_stages(self) -> None:
        if process_count() % self.pipeline_stages:
            raise InputError(
                f"pipeline_stages ({self.pipeline_stages}) must divide the number of processes "
                f"({process_count()}), which tune run --nproc_per_node sets"
            )
        modes = {"engine.draft": self.engine.draft, "engine.compile": self.engine.options().compile}
        for key, value in modes.items():
            if value and self.pipeline_stages > 1:
                raise InputError(f"{key} does not work with pipeline_stages")

    def _date(self) -> datetime:
        try:
            return datetime.fromisoformat(str(self.chat_template_date))
        except ValueError:
            problem = f"must be a date such as 2026-01-31, not {self.chat_template_date!r}"
            raise InputError(f"chat_template_date {problem}") from None
