"""The config keys that the training recipes share. docs/training.md describes each."""

import math
from dataclasses import dataclass, field, make_dataclass, replace
from typing import Any, Self, cast

from omegaconf import MISSING

from rollout import components
from rollout.app.config.generation import GenerationConfig
from rollout.app.data.prompts import DatasetConfig
from rollout.app.loading import check_model
from rollout.components import COMPONENT, Node
from rollout.engine.options import EngineOptions
from rollout.rewards import building as rewarding
from rollout.train.step import Settings

_AT_LEAST_ONE = (
    "max_steps", "num_steps", "batch_size", "ppo_epochs", "ppo_batch_size", "forward_batch_size",
    "gradient_accumulation_steps", "save_every_n_steps", "keep_checkpoints", "log_every_n_steps",
    "log_samples_every_n_steps", "eval.every_n_steps", "eval.limit", "lora.rank",
)  # fmt: skip
# What may change when a run resumes. The prompts themselves are checked against the checkpoint.
FREE_KEYS = (
    "max_steps", "num_steps", "max_kl", "rewards", "dataset.source", "device", "engine",
    "forward_batch_size", "gradient_accumulation_steps", "enable_activation_checkpointing",
    "save_every_n_steps", "keep_checkpoints", "eval.every_n_steps", "metric_logger", "profiler",
    "log_every_n_steps", "log_samples_every_n_steps", "log_peak_memory_stats", "attention_backend",
    "environment", "environment_timeout",
)  # fmt: skip


@dataclass
class LoraConfig:
    rank: int | None = None
    alpha: float | None = None  # twice the rank
    modules: Any = None  # every linear layer but the output


@dataclass
class EvalConfig:
    holdout: float = 0  # a number of prompts, or below 1 a share of them
    source: str | None = None
    split: str | None = None
    limit: int | None = None
    every_n_steps: int | None = None


@dataclass(kw_only=True)
class TrainConfig(GenerationConfig):
    policy_model: dict[str, Any] = MISSING
    checkpointer: dict[str, Any] | None = None
    ref_policy_checkpointer: dict[str, Any] | None = None
    lora: LoraConfig = field(default_factory=LoraConfig)

    rewards: Any = None
    penalise_no_eos: bool = False
    min_response_length: int | None = None
    reward_penalty: float = -1.0
    kl_coeff: float = 0.0
    max_kl: float | None = None

    max_steps: int | None = None
    num_steps: int | None = None  # samples
    batch_size: int = MISSING  # prompts
    shuffle: bool = True
    ppo_epochs: int = 1
    ppo_batch_size: int | None = None
    gradient_accumulation_steps: int = 1
    forward_batch_size: int | None = None

    optimizer: dict[str, Any] = MISSING
    lr_scheduler: dict[str, Any] | None = None
    clip_grad_norm: float | None = None
    fp32_master_weights: bool = False
    enable_activation_checkpointing: bool = False
    cudnn_deterministic_mode: Any = None

    eval: EvalConfig = field(default_factory=EvalConfig)
    save_every_n_steps: int | None = 100
    keep_checkpoints: int = 2
    log_every_n_steps: int = 1
    log_samples_every_n_steps: int = 10
    log_peak_memory_stats: bool = False
    profiler: dict[str, Any] | None = None

    # torchtune's, with no effect here.
    optimizer_in_bwd: bool | None = None
    enable_kv_cache: bool | None = None
    compile: bool | None = None

    @classmethod
    def for_tree(cls, tree: Node) -> type[Self]:
        """``dataset`` has other keys when it is a torchtune component, or a list of them."""
        dataset = tree.get("dataset")
        if isinstance(dataset, list) or (isinstance(dataset, dict) and COMPONENT in dataset):
            fields = [("dataset", Any, field(default=MISSING))]
            return cast(
                type[Self], make_dataclass(cls.__name__, fields, bases=(cls,), kw_only=True)
            )
        return cls

    def check(self) -> None:
        self._check_numbers()
        super().check()
        if isinstance(self.negative_prompts, list):
            raise ValueError("negative_prompts must be one text here, which serves every prompt")
        if self.dtype == "fp16":
            raise ValueError("dtype: fp16 gradients underflow, so train in bf16 or fp32")
        if self.max_kl is not None and not self.kl_coeff:
            raise ValueError(
                "max_kl needs a reference, which is loaded only if kl_coeff is above 0"
            )
        if self.lora.rank is None and (self.lora.alpha is not None or self.lora.modules):
            raise ValueError("lora.rank is missing")
        if isinstance(self.lora.modules, str):
            self.lora.modules = self.lora.modules.split(",")
        if not isinstance(self.lora.modules, list | None):
            raise ValueError("lora.modules must be a list of names, as in [q_proj, v_proj]")
        check_model("policy_model", self.policy_model, self.checkpointer)
        if self.ref_policy_checkpointer is not None:
            checkpointer = self.ref_policy_checkpointer
            check_model("policy_model", self.policy_model, checkpointer, "ref_policy_checkpointer")
        rewarding.check(self.reward_nodes())
        components.check("optimizer", self.optimizer, supplied=["params"])
        components.require_numbers("optimizer", self.optimizer)
        if self.lr_scheduler is not None:
            supplied = ["optimizer", "num_training_steps"]
            components.check("lr_scheduler", self.lr_scheduler, supplied=supplied)
        if self.profiler is not None:
            components.check("profiler", self.profiler_node())

    def check_dataset(self) -> None:
        if isinstance(self.dataset, DatasetConfig):
            return super().check_dataset()
        for key, node in components.listed("dataset", self.dataset).items():
            components.check(key, node, supplied=["tokenizer"])

    def engine_options(self) -> EngineOptions:
        rows = self.engine.max_batch_size
        rows = self.forward_batch_size if rows is None else rows
        return replace(super().engine_options(), max_batch_size=rows)

    def reward_nodes(self) -> dict[str, Any]:
        """By the key that errors give them."""
        if not isinstance(self.rewards, list | None):
            raise ValueError("rewards must be a list, as in rewards=[{_component_: my.function}]")
        return {f"rewards.{index}": node for index, node in enumerate(self.rewards or [])}

    def profiler_node(self) -> Node:
        return {COMPONENT: "torchtune.training.setup_torch_profiler", **(self.profiler or {})}

    def group_options(self) -> dict[str, Node]:
        """For each trained model, the optimizer's arguments that are its own."""
        return {}

    def without_effect(self) -> list[str]:
        keys = ("optimizer_in_bwd", "enable_kv_cache", "compile")
        return [key for key in keys if getattr(self, key) is not None]

    @property
    def steps(self) -> int:
        by_samples = self.num_steps and self.num_steps // (self.batch_size * self.n)
        return min(limit for limit in (self.max_steps, by_samples) if limit is not None)

    @property
    def updates(self) -> int:
        minibatches = math.ceil(self.batch_size * self.n / self.settings().minibatch)
        return self.steps * self.ppo_epochs * minibatches

    def settings(self) -> Settings:
        return Settings(
            new_tokens=self.max_generated_tokens,
            epochs=self.ppo_epochs,
            minibatch=self.ppo_batch_size or self.batch_size * self.n,
            accumulation=self.gradient_accumulation_steps,
            forward_rows=self.forward_batch_size,
            penalise_no_stop=self.penalise_no_eos,
            min_length=self.min_response_length or 0,
            penalty=self.reward_penalty,
        )

    def require(self, key: str, low: float, high: float = math.inf, *, above: bool = False) -> None:
        """``key`` is unset, or a finite number from ``low``, or ``above`` it, up to ``high``."""
        section, _, name = key.rpartition(".")
        value = getattr(getattr(self, section) if section else self, name)
        if value is None:
            return
        if not math.isfinite(value):
            raise ValueError(f"{key} must be a finite number, not {value}")
        if not low <= value <= high or (above and value == low):
            most = f" and at most {high}" * (high < math.inf)
            raise ValueError(
                f"{key} must be {'above' if above else 'at least'} {low}{most}, not {value}"
            )

    def _check_numbers(self) -> None:
        for key in _AT_LEAST_ONE:
            self.require(key, 1)
        for key in ("kl_coeff", "min_response_length", "eval.holdout"):
            self.require(key, 0)
        for key in ("temperature", "max_kl", "lora.alpha"):
            self.require(key, 0, above=True)
        self.require("reward_penalty", -math.inf)
        if self.clip_grad_norm != math.inf:  # torchtune's way to ask for the norm alone
            self.require("clip_grad_norm", 0, above=True)
        if self.eval.holdout > 1 and self.eval.holdout % 1:
            raise ValueError("eval.holdout must be a whole number, or a share below 1")
        if (self.min_response_length or 0) > self.max_generated_tokens:
            raise ValueError(
                f"min_response_length ({self.min_response_length}) is above max_generated_tokens "
                f"({self.max_generated_tokens}), so every sample would get the penalty"
            )
        if self.max_steps is None and self.num_steps is None:
            raise ValueError(
                "set max_steps, which counts steps, or num_steps, which counts samples"
            )
        if not self.steps:
            raise ValueError(
                f"num_steps counts samples, and {self.num_steps} is less than the "
                f"{self.batch_size * self.n} of one step. max_steps counts steps."
            )
