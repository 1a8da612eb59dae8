"""The config keys that say how to generate, and their translation for the engine."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from rollout.harness import components, loading
from rollout.harness.config import RunConfig
from rollout.harness.dataset import DatasetConfig, PromptSet
from rollout.options import EngineOptions, Options
from rollout.prompts import PromptError

_KEY_OF_ARGUMENT = {
    "max_new_tokens": "max_generated_tokens",
    "min_new_tokens": "min_generated_tokens",
    "stop_tokens": "stop_token_ids",
    **{name: f"engine.{name}" for name in ("layout", "max_batch_size", "max_cache_tokens")},
}


@dataclass
class EngineConfig:
    layout: str = "auto"
    max_batch_size: int | None = None
    max_cache_tokens: int | None = None


@dataclass(kw_only=True)
class GenerationConfig(RunConfig):
    """docs/recipes.md describes each key."""

    tokenizer: dict[str, Any] = MISSING
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    n: int = 1
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    max_generated_tokens: int = MISSING
    min_generated_tokens: int = 0
    stop_token_ids: Any = None  # untyped, or OmegaConf would turn the stop string 007 into "7"
    stop_strings: Any = None
    engine: EngineConfig = field(default_factory=EngineConfig)
    device: str = "auto"
    dtype: str = "fp32"
    metric_logger: dict[str, Any] | None = None  # a DiskLogger

    def check(self) -> None:
        with in_config_terms():
            self.options()
            self.engine_options()
        self.check_dataset()
        loading.choose_device(self.device)
        loading.choose_dtype(self.dtype)
        components.check("tokenizer", self.tokenizer)
        if self.metric_logger is not None:
            components.check("metric_logger", self.metric_logger, supplied=["log_dir"])

    def check_dataset(self) -> None:
        self.dataset.check()

    def options(self) -> Options:
        return Options(
            max_new_tokens=self.max_generated_tokens,
            min_new_tokens=self.min_generated_tokens,
            n=self.n,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            stop_tokens=self.stop_token_ids,
            stop_strings=self.stop_strings,
            seed=self.seed,
        )

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**vars(self.engine))


@contextmanager
def in_config_terms(prompts: PromptSet | None = None) -> Iterator[None]:
    """The engine's errors name its arguments and count prompts. Name keys and lines instead."""
    try:
        yield
    except (ValueError, TypeError) as error:
        where, problem = "", str(error)
        if isinstance(error, PromptError) and prompts is not None:
            where, problem = f"{prompts.where(error.index)}: the prompt ", error.problem
        pattern = rf"(?<![\w./])({'|'.join(_KEY_OF_ARGUMENT)})\b"
        raise ValueError(
            where + re.sub(pattern, lambda m: _KEY_OF_ARGUMENT[m[0]], problem)
        ) from error
