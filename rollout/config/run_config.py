"""The config keys of every recipe, and those of the recipes that sample for a dataset."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

from rollout.config import components, devices, functions
from rollout.config.components import COMPONENT, Node
from rollout.config.keys import inline
from rollout.config.loader import ModelSource
from rollout.config.parts import PLAYER_KEYS, Part, Players
from rollout.config.rewards import EXAMPLE_REWARD, reward_sources
from rollout.config.trees import Tree
from rollout.data.dataset import DatasetOptions
from rollout.distributed.watchdog import RANK_TIMEOUT, process_count
from rollout.engine.live_model import require_compilable
from rollout.engine.options import EngineOptions, Options
from rollout.environments.per_sample import EpisodeOptions
from rollout.errors import InputError
from rollout.kernels.reference.attention import require_masked_kernel
from rollout.schema import Checked, option


@dataclass(kw_only=True)
class EngineConfig(EngineOptions):
    """The section ``engine``, in which a draft model is a component."""

    draft: Any = option(None, help="For speculation: lookup, or the component of a smaller model.")
    draft_checkpointer: Node | None = option(None, help="It loads that model's weights.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.draft, dict) and self.draft not in (None, "lookup"):
            raise InputError(
                'engine.draft must be a model or "lookup". Give a model as in '
                "engine.draft=rollout.hub.transformers_model engine.draft.name=NAME"
            )

    def options(self, draft: Any) -> EngineOptions:
        values = {field.name: getattr(self, field.name) for field in fields(EngineOptions)}
        return EngineOptions(**values | {"draft": draft})


@dataclass
class Budgets(Checked):
    """The section ``budgets``: the limits that a run works out from memory, once.

    They decide which rows share a forward, and so the rounding. A GPU's free memory differs from
    run to run, so they are saved with the config, for a rerun or a resume to use again.
    """

    made_for: str | None = option(
        None, help="The device and the model that these suit. For others, they are made again."
    )
    max_batch_size: int | None = option(None, at_least=1, help="The default of the engine's key.")
    max_cache_tokens: int | None = option(None, at_least=1, help="The default of the engine's key.")
    max_tokens_per_pass: int | None = option(None, at_least=1, help="The default of that key.")


@dataclass(kw_only=True)
class RunConfig(Checked):
    """A recipe's schema is a subclass, which adds keys and extends ``check``."""

    recipe: ClassVar[str]
    trains: ClassVar[bool] = False
    # Each key that names a model, with that of its checkpointer.
    model_keys: ClassVar[dict[str, str]] = {"model": "checkpointer"}

    output_dir: str | None = option(None, help="By default, a new dated folder under outputs/.")
    resume_from_checkpoint: Any = option(
        False,
        help="true goes on with the run in output_dir, and auto does so if there is one. In "
        "training, the path of a checkpoint starts a new output_dir from it.",
    )
    seed: int | None = option(None, help="By default, one is drawn and saved.")
    rank_timeout: float = option(
        RANK_TIMEOUT, at_least=1, at_most=1e6, help="Seconds until a silent rank ends the job."
    )
    collective_timeout: float = option(
        1800, at_least=1, at_most=1e6, help="Seconds that a rank waits for the others."
    )
    tokenizer: Node = option(help="The component that builds the tokenizer.")
    negative_prompts: Any = option(
        None, help="For guidance: one text for all prompts, or in generate a list of one each."
    )
    engine: EngineConfig
    budgets: Budgets
    attention_backend: str = option("auto", help="Or math, flash, efficient or cudnn.")
    device: str = option("auto", help="auto is CUDA if there is one.")
    dtype: str = option("fp32", choices=tuple(devices.DTYPES), help="fp32, bf16 or fp16.")
    metric_logger: Node | None = option(
        None, help="One of torchtune's loggers. By default, a text file in output_dir/logs."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.models: dict[str, ModelSource] = {}  # by their keys. ``check`` finds them
        self.first_rewards: dict[str, Node] = {}  # those that other keys than ``rewards`` give
        self.dataset_nodes: dict[str, Node] = {}  # if ``dataset`` names torchtune's components
        self.saved_form: Tree = {}  # what goes into config.yaml
        self.date = datetime.now()  # which a chat template takes for today
        self.has_caller = False  # whether ``rollout.fit`` runs it, and hands the policy back

    @classmethod
    def defaults_for(cls, written: Any) -> Tree:
        """The defaults that follow from the values in ``written``, and replace the schema's."""
        return {}

    @classmethod
    def implied_keys(cls, written: Tree) -> Tree:
        """Each key that ``defaults_for`` can set, with its default beside those values."""
        return {}

    def check(self) -> None:
        """Raise for any value that is wrong whatever the model, and work out what follows."""
        device = devices.choose_device(self.device)
        with self.context():
            require_compilable(self.engine, device)
            require_masked_kernel(device, devices.DTYPES[self.dtype])
        if self.negative_prompts is not None and not self.is_guided:
            raise InputError("negative_prompts has no effect while guidance_scale is 1")
        if isinstance(self.negative_prompts, list) and self.recipe != "generate":
            raise InputError("negative_prompts must be one text here, which serves every prompt")
        if not isinstance(self.negative_prompts, str | list | None):
            raise InputError(
                "negative_prompts must be a text in quotes, or a list of one per prompt"
            )
        components.check("tokenizer", self.tokenizer)
        components.check("metric_logger", self.logger_node, supplied=["log_dir"])
        for key, other in (self.model_keys | {"engine.draft": "engine.draft_checkpointer"}).items():
            node, checkpointer = attrgetter(key, other)(self)
            if node not in (None, "lookup"):
                self.models.setdefault(key, ModelSource(key, node, checkpointer, other))
            elif checkpointer is not None and key not in self.models:
                raise InputError(f"{other} needs a model as {key}")
        for source in self.models.values():
            source.check()

    def context(self) -> AbstractContextManager[None]:
        """The context that the recipe runs in."""
        return devices.attention_backend(self.attention_backend)

    @property
    def is_guided(self) -> bool:
        raise NotImplementedError

    @property
    def rows_at_once(self) -> int | None:
        """Those that generate side by side, if the config decides that and not the memory."""
        return self.engine.max_batch_size

    @property
    def folder(self) -> Path:
        return Path(str(self.output_dir)).expanduser()

    @property
    def logger_node(self) -> Node:
        node = self.metric_logger or {}
        return {COMPONENT: "rollout.logger.TextFile"} | node if isinstance(node, dict) else node


@dataclass(kw_only=True)
class GenerationConfig(RunConfig):
    sampling: Options = inline()
    dataset: DatasetOptions
    rewards: Any = option(None, help="A list of components, each perhaps with a name and a weight.")
    environment: Node | None = option(
        None, help="The component that answers the policy between its turns."
    )
    agent: Node | None = option(
        None, help="The component that plays each episode, by calling the policy over HTTP."
    )
    episodes: EpisodeOptions = inline()
    tools: Any = option(
        None, help="A list of Python functions by their dotted names, or of schemas."
    )
    tool_parser: Node | None = option(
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
        sampling, self.date = self.sampling, _as_date(self.chat_template_date)
        if isinstance(sampling.chat_template_kwargs, list):
            raise InputError(
                "chat_template_kwargs holds other keys, as in "
                "chat_template_kwargs.enable_thinking=false"
            )
        nodes = components.list_by_key("logits_processors", self.logits_processors)
        processors = [functions.function_or_instance(key, node) for key, node in nodes.items()]
        sampling.seed, sampling.logits_processors = self.seed, processors or None
        players = Players(**{key: getattr(self, key, None) for key in PLAYER_KEYS})
        listed = components.list_by_key("rewards", self.rewards, EXAMPLE_REWARD)
        rewards = reward_sources(self.first_rewards | listed)
        plain = Part(dataset=self.dataset, players=players, sampling=sampling, rewards=rewards)
        self.parts, self.sets = self.read_parts(plain)
        self._check_players([part.players for part in self.parts + self.sets])
        if process_count() % self.pipeline_stages:
            raise InputError(
                f"pipeline_stages ({self.pipeline_stages}) must divide the number of processes "
                f"({process_count()}), which tune run --nproc_per_node sets"
            )
        for key in ("draft", "compile"):
            if getattr(self.engine, key) and self.pipeline_stages > 1:
                raise InputError(f"engine.{key} does not work with pipeline_stages")

    def read_parts(self, plain: Part) -> tuple[list[Part], list[Part]]:
        """Those to sample for, and the sets to evaluate on. ``plain`` has the run's own keys."""
        return [plain], []

    def _check_players(self, players: list[Players]) -> None:
        sampling, has_agent = self.sampling, any(x.agent for x in players)
        has_tools = any(x.has_tools for x in players)
        has_turns = has_tools or any(x.environment for x in players)
        if (sampling.max_turns or sampling.environment_timeout) and not (has_turns or has_agent):
            raise InputError("max_turns and environment_timeout have no effect with no environment")
        if self.tool_parser is not None and not (has_tools or has_agent):
            raise InputError("tool_parser has no effect with no function in tools")
        if self.episodes != EpisodeOptions() and not has_agent:
            raise InputError("episode_tokens and episode_timeout have no effect with no agent")
        problem = "cannot be used with agent, which runs its own conversation"
        if has_agent and sampling.environment_timeout and not has_turns:
            raise InputError(f"environment_timeout {problem}")
        if has_agent and self.negative_prompts:
            raise InputError(f"negative_prompts {problem}")
        if has_agent and self.pipeline_stages > 1:  # all would have to get each call in one step
            raise InputError("agent does not work with pipeline_stages")

    @property
    def is_guided(self) -> bool:
        return self.sampling.is_guided


def _as_date(text: str | None) -> datetime:
    try:
        return datetime.fromisoformat(str(text))
    except ValueError:
        problem = f"must be a date such as 2026-01-31, not {text!r}"
        raise InputError(f"chat_template_date {problem}") from None
