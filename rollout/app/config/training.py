"""The config keys that the training recipes share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, make_dataclass
from typing import Any, Self, cast

from omegaconf import MISSING

from rollout import components
from rollout.app.config.generation import GenerationConfig
from rollout.app.config.trees import Tree
from rollout.app.data.prompts import DatasetConfig
from rollout.app.data.splits import EvalConfig
from rollout.app.training.policy import LoraConfig
from rollout.components import COMPONENT, Node
from rollout.components.models import ModelSource
from rollout.errors import InputError, OptionError
from rollout.rewards.building import check_rewards, reward_nodes
from rollout.schema import option

# What may change when a run resumes. The prompts themselves are checked against the checkpoint.
FREE_KEYS = (
    "max_steps", "num_steps", "max_kl", "rewards", "dataset.source", "device", "engine",
    "forward_batch_size", "gradient_accumulation_steps", "enable_activation_checkpointing",
    "save_every_n_steps", "keep_checkpoints", "eval.every_n_steps", "metric_logger", "profiler",
    "log_every_n_steps", "log_samples_every_n_steps", "log_peak_memory_stats", "attention_backend",
    "environment", "environment_timeout", "max_tokens_per_pass", "keep_best",
    "pipeline_stages", "dynamic_sampling_tries", "environment_factory", "tools", "tool_parser",
    "max_environments",
)  # fmt: skip
# What may also change when a new folder starts from another run's checkpoint.
NEW_FOLDER_KEYS = (
    "optimizer", "lr_scheduler", "value_lr", "clip_grad_norm", "fp32_master_weights", "eval",
)  # fmt: skip
_NO_EFFECT = "A key of torchtune's, with no effect here."
KL_HELP = "The weight of the KL from the reference. At 0, no reference is loaded."


def _check_cudnn_mode(name: str, value: Any) -> Any:
    if value not in (0, 1, 2, "default", "warn", "error"):
        raise OptionError(name, f"must be default, warn or error, or 0, 1 or 2, not {value!r}")
    return value


def _check_best_metric(name: str, value: Any) -> str | None:
    if isinstance(value, bool):
        return "reward" if value else None
    if not isinstance(value, str):
        raise OptionError(name, f"must be a metric's name, such as reward, not {value!r}")
    return value


@dataclass(kw_only=True)
class TrainConfig(GenerationConfig):
    can_start_from_checkpoint = True

    policy_model: dict[str, Any] = option(MISSING, help="The component that builds the policy.")
    checkpointer: dict[str, Any] | None = option(None, help="It loads the policy's weights.")
    ref_policy_checkpointer: dict[str, Any] | None = option(
        None, help="It loads the reference's weights, if they are not the policy's first ones."
    )
    lora: LoraConfig = field(default_factory=LoraConfig)

    rewards: Any = option(None, help="A list of components, each perhaps with a name and a weight.")
    penalise_no_eos: bool = option(False, help="A sample that never stops gets reward_penalty.")
    min_response_length: int | None = option(
        None, at_least=0, help="A sample with fewer tokens gets reward_penalty."
    )
    reward_penalty: float = option(-1.0, help="It replaces the reward of a penalised sample.")
    kl_coeff: float = option(0.0, at_least=0, help=KL_HELP)
    max_kl: float | None = option(None, above=0, help="The run ends after a step with more KL.")

    environment_factory: dict[str, Any] | None = option(
        None, help="A class with reset, of which each sample gets an object. Or several, by name."
    )
    max_environments: int | None = option(
        None,
        at_least=1,
        help="The most of those objects that a process has open. By default, the rows that run.",
    )

    dynamic_sampling: bool = option(
        False, help="Replace each group whose rewards are all equal with a new prompt."
    )
    dynamic_sampling_tries: int = option(
        10, at_least=1, help="A step gives up after so many times batch_size prompts."
    )
    partial_rollouts: bool = option(
        False, help="Update as soon as enough groups have ended. The others go on afterwards."
    )
    groups_in_flight: int | None = option(
        None, at_least=2, help="How many groups then decode at once. By default, 2 * batch_size."
    )
    max_staleness: int = option(
        4, at_least=1, help="The most steps between sampling a token and training on it."
    )

    max_steps: int | None = option(
        None, at_least=0, help="The run's length in steps. 0 only evaluates."
    )
    num_steps: int | None = option(None, at_least=1, help="The run's length in samples.")
    batch_size: int = option(MISSING, at_least=1, help="Prompts per step.")
    shuffle: bool = option(True, help="Give each epoch an order of its own.")
    ppo_epochs: int = option(1, at_least=1, help="Passes over a step's samples.")
    ppo_batch_size: int | None = option(
        None, at_least=1, help="Samples per update. By default, all."
    )
    max_tokens_per_pass: int | None = option(
        None,
        at_least=1,
        help="The most tokens in one forward of scoring or of an update. By default, what fits.",
    )
    gradient_accumulation_steps: int = option(
        1, at_least=1, help="The fewest backward passes per update."
    )
    forward_batch_size: int | None = option(
        None, at_least=1, help="Samples at once in generation, and in an evaluation's forwards."
    )

    optimizer: dict[str, Any] = option(MISSING, help="The optimizer's component.")
    lr_scheduler: dict[str, Any] | None = option(None, help="A component, stepped at each update.")
    clip_grad_norm: float | None = option(
        None, above=0, also=(math.inf,), help="The largest norm of all the gradients together."
    )
    fp32_master_weights: bool = option(
        True, help="In bf16, add the updates up in fp32 copies, or most are rounded away."
    )
    enable_activation_checkpointing: bool = option(False, help="Save memory in the backward pass.")
    cudnn_deterministic_mode: Any = option(None, check=_check_cudnn_mode, help="As in torchtune.")

    eval: EvalConfig = field(default_factory=EvalConfig)
    save_every_n_steps: int | None = option(100, at_least=1, help="Steps between checkpoints.")
    keep_checkpoints: int = option(2, at_least=1, help="How many of the newest to keep.")
    keep_best: Any = option(
        None,
        check=_check_best_metric,
        help="Also keep the checkpoint whose evaluation is best by this metric. true is reward.",
    )
    log_every_n_steps: int = option(1, at_least=1, help="Steps between the logger's metrics.")
    log_samples_every_n_steps: int = option(10, at_least=1, help="Steps between tables of samples.")
    log_peak_memory_stats: bool = option(False, help="Also log torchtune's figures for a GPU.")
    profiler: dict[str, Any] | None = option(None, help="As in torchtune.")

    optimizer_in_bwd: bool | None = option(None, help=_NO_EFFECT)
    enable_kv_cache: bool | None = option(None, help=_NO_EFFECT)
    compile: bool | None = option(None, help=_NO_EFFECT)

    @classmethod
    def for_tree(cls, tree: Tree) -> type[Self]:
        """``dataset`` has other keys when it is a torchtune component, or a list of them."""
        dataset = tree.get("dataset")
        if isinstance(dataset, list) or (isinstance(dataset, dict) and COMPONENT in dataset):
            fields = [("dataset", Any, field(default=MISSING))]
            schema = make_dataclass(cls.__name__, fields, bases=(cls,), kw_only=True)
            return cast(type[Self], schema)
        return cls

    def check(self) -> None:
        super().check()
        self.require_one_negative_prompt()
        self.lora.check()
        self.eval.check()
        self._check_combinations()
        self._check_components()
        self._check_collecting()
        if self.keep_best == "reward" and not self._may_have_rewards:
            self.keep_best = "teacher_kl"
        self.saved_form["keep_best"] = self.keep_best  # ``rollout export`` reads the metric there

    def policy_source(self) -> ModelSource:
        return ModelSource("policy_model", self.policy_model, self.checkpointer)

    def reference_source(self) -> ModelSource | None:
        """The reference, if the config gives it a checkpointer of its own."""
        if (checkpointer := self.ref_policy_checkpointer) is None:
            return None
        key = "ref_policy_checkpointer"
        return ModelSource("policy_model", self.policy_model, checkpointer, key)

    def teacher_source(self) -> ModelSource | None:
        """The model to distil, in a recipe that can."""
        return None

    def reward_nodes(self) -> dict[str, Any]:
        """The rewards, by the keys that errors give them."""
        return reward_nodes(self.rewards)

    def environment_factories(self) -> dict[Any, Callable[[], Any]]:
        key, node = "environment_factory", self.environment_factory
        if not node or COMPONENT in node:
            return {None: components.function(key, node)} if node else {}
        return {name: components.function(f"{key}.{name}", each) for name, each in node.items()}

    def profiler_node(self) -> Node:
        return {COMPONENT: "torchtune.training.setup_torch_profiler", **(self.profiler or {})}

    def group_options(self) -> dict[str, Node]:
        """For each trained model, the optimizer's arguments that apply to it alone."""
        return {}

    def keys_without_effect(self) -> list[str]:
        keys = ("optimizer_in_bwd", "enable_kv_cache", "compile")
        unused = [key for key in keys if getattr(self, key) is not None]
        settings = {
            "dynamic_sampling_tries": self.dynamic_sampling,
            "groups_in_flight": self.partial_rollouts,
            "max_staleness": self.partial_rollouts,
            "max_environments": bool(self.environment_factory),
        }
        is_default = {key: getattr(self, key) == getattr(TrainConfig, key) for key in settings}
        return unused + [key for key, is_on in settings.items() if not (is_on or is_default[key])]

    def notices(self) -> list[str]:
        """What a run says about its config when it starts."""
        ignored = self.keys_without_effect()
        return [f"These keys have no effect here: {', '.join(ignored)}"] if ignored else []

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.options().n

    @property
    def max_new_tokens(self) -> int:
        return cast(int, self.options().max_new_tokens)

    @property
    def groups_at_once(self) -> int:
        if not self.partial_rollouts:
            return self.batch_size
        return self.groups_in_flight or 2 * self.batch_size

    @property
    def _may_have_rewards(self) -> bool:
        return bool(self.reward_nodes() or self.environment_factory)

    @property
    def steps(self) -> int:
        """The run's length, which is the shorter of ``max_steps`` and ``num_steps``."""
        limits = [] if self.max_steps is None else [self.max_steps]
        if self.num_steps is not None:
            limits.append(self.num_steps // self.samples_per_step)
        return min(limits)

    def _check_combinations(self) -> None:
        options = self.options()
        if options.temperature == 0:
            raise InputError("temperature must be above 0 in training, or all samples are alike")
        if self.dtype == "fp16":
            raise InputError("dtype: fp16 gradients underflow, so train in bf16 or fp32")
        if self.max_kl is not None and not self.kl_coeff:
            raise InputError(
                "max_kl needs a reference, which is loaded only if kl_coeff is above 0"
            )
        if (self.min_response_length or 0) > self.max_new_tokens:
            raise InputError(
                f"min_response_length ({self.min_response_length}) is above max_generated_tokens "
                f"({options.max_new_tokens}), so every sample would get the penalty"
            )
        if self.max_steps is None and self.num_steps is None:
            raise InputError(
                "set max_steps, which counts steps, or num_steps, which counts samples"
            )
        if self.max_steps == 0 and self.resume_from_checkpoint is True:
            raise InputError(
                "max_steps=0 only evaluates, so it does not go on with a run. Give it a new "
                f"output_dir, and resume_from_checkpoint={self.folder}"
            )
        if self.steps == 0 and self.max_steps != 0:
            raise InputError(
                f"num_steps counts samples, and {self.num_steps} is less than the "
                f"{self.samples_per_step} of one step. max_steps counts steps."
            )

    def _check_collecting(self) -> None:
        if self.environment and self.environment_factory:
            raise InputError("set environment or environment_factory, and not both")
        if self.dynamic_sampling and not (self.options().n > 1 and self._may_have_rewards):
            raise InputError(
                "dynamic_sampling compares a prompt's samples, so it needs rewards, and n above 1"
            )
        needed = self.options().n * (self.groups_at_once if self.partial_rollouts else 1)
        if self.max_environments and self.max_environments < max(needed, self.eval.n):
            raise InputError(
                f"max_environments must be at least {max(needed, self.eval.n)}: a prompt's samples "
                "are open together, and with partial_rollouts all the groups in flight are"
            )
        most = (self.max_staleness + 1) * self.batch_size
        if self.partial_rollouts and not self.batch_size < self.groups_at_once <= most:
            raise InputError(
                f"groups_in_flight must be above batch_size ({self.batch_size}), and at most the "
                f"{most} groups that can be trained on within max_staleness ({self.max_staleness})"
            )

    def _check_components(self) -> None:
        if not isinstance(self.dataset, DatasetConfig):
            for key, node in components.by_key("dataset", self.dataset).items():
                components.check(key, node, supplied=["tokenizer"])
        self.policy_source().check()
        for source in filter(None, (self.reference_source(), self.teacher_source())):
            source.check()
        if not (self._may_have_rewards or self.teacher_source()):
            example = "rewards=[{_component_: my.function}]"
            raise InputError(f"rewards is empty. Give one, as in {example}")
        check_rewards(self.reward_nodes())
        components.check("optimizer", self.optimizer, supplied=["params"])
        components.require_numbers("optimizer", self.optimizer)
        if self.lr_scheduler is not None:
            supplied = ["optimizer", "num_training_steps"]
            components.check("lr_scheduler", self.lr_scheduler, supplied=supplied)
        if self.profiler is not None:
            components.check("profiler", self.profiler_node())
