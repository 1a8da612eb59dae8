"""The config keys that say how to generate, and their translation for the engine."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import MISSING
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollout import components
from rollout.app import loading
from rollout.app.config.loading import RunConfig
from rollout.app.data.prompts import DatasetConfig, Prompt, PromptSet, as_chat
from rollout.engine.options import EngineOptions, Options
from rollout.engine.prompts import PromptError
from rollout.engine.runner import require_compilable
from rollout.environments import building as environments
from rollout.kernels.reference.attention import require_masked_kernel
from rollout.models.tokenizers import Tokenizer

_ENGINE_KEYS = ("layout", "max_batch_size", "max_cache_tokens", "compile", "draft", "draft_tokens")
_KEY_OF_ARGUMENT = {
    "max_new_tokens": "max_generated_tokens",
    "min_new_tokens": "min_generated_tokens",
    "stop_tokens": "stop_token_ids",
    "sdpa_kernel": "attention_backend",
    **{name: f"engine.{name}" for name in _ENGINE_KEYS},
}
_DRAFT_CHECKPOINTER = "engine.draft_checkpointer"
_BACKENDS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@dataclass
class EngineConfig:
    layout: str = "auto"
    max_batch_size: int | None = None
    max_cache_tokens: int | None = None
    compile: bool = False
    draft: Any = None  # lookup, or a model's component
    draft_checkpointer: dict[str, Any] | None = None
    draft_tokens: int = 4


@dataclass(kw_only=True)
class EngineRunConfig(RunConfig):
    """The keys of every recipe that runs the engine. docs/recipes.md describes each."""

    tokenizer: dict[str, Any] = MISSING
    stop_token_ids: Any = None
    guidance_scale: float = 1.0
    negative_prompts: Any = None  # one text for every prompt, or a list of one each
    engine: EngineConfig = field(default_factory=EngineConfig)
    attention_backend: str = "auto"
    device: str = "auto"
    dtype: str = "fp32"
    metric_logger: dict[str, Any] | None = None  # a DiskLogger

    def check(self) -> None:
        super().check()
        if not isinstance(self.engine.draft, dict) and self.engine.draft not in (None, "lookup"):
            raise ValueError(
                'engine.draft must be a model or "lookup". Give a model as in '
                "engine.draft=rollout.hub.transformers_model engine.draft.name=NAME"
            )
        device, dtype = loading.choose_device(self.device), loading.choose_dtype(self.dtype)
        with self.context(), in_config_terms():
            require_compilable(self.engine_options(), device)
            require_masked_kernel(device, dtype)
        if isinstance(self.engine.draft, dict):
            checkpointer = self.engine.draft_checkpointer
            loading.check_model(
                "engine.draft", self.engine.draft, checkpointer, _DRAFT_CHECKPOINTER
            )
        elif self.engine.draft_checkpointer is not None:
            raise ValueError(f"{_DRAFT_CHECKPOINTER} needs a model as engine.draft")
        if self.negative_prompts is not None and self.guidance_scale == 1:
            raise ValueError("negative_prompts has no effect while guidance_scale is 1")
        if not isinstance(self.negative_prompts, str | list | None):
            raise ValueError("negative_prompts must be a text in quotes, or a list of one a prompt")
        components.check("tokenizer", self.tokenizer)
        if self.metric_logger is not None:
            components.check("metric_logger", self.metric_logger, supplied=["log_dir"])

    @contextmanager
    def context(self) -> Iterator[None]:
        if (name := self.attention_backend.lower().removesuffix("_attention")) == "auto":
            yield
            return
        if name not in _BACKENDS:
            raise ValueError(
                f"attention_backend must be auto or one of {', '.join(_BACKENDS)}, not "
                f"{self.attention_backend!r}"
            )
        with sdpa_kernel(_BACKENDS[name]):
            yield

    def engine_options(self) -> EngineOptions:
        """Without any draft model, which ``load_engine_options`` adds."""
        values = {name: getattr(self.engine, name) for name in _ENGINE_KEYS}
        if isinstance(values["draft"], dict):
            del values["draft"]
        return EngineOptions(**values)

    def load_engine_options(self, loader: loading.Loader) -> EngineOptions:
        if not isinstance(self.engine.draft, dict):
            return self.engine_options()
        checkpointer = self.engine.draft_checkpointer
        draft = loader.load("engine.draft", self.engine.draft, checkpointer, _DRAFT_CHECKPOINTER)
        return replace(self.engine_options(), draft=draft)

    def negatives(self, count: int, tokenizer: Tokenizer, chat: bool | str) -> list[Prompt] | None:
        """For ``count`` prompts, and in the same form."""
        if (texts := self.negative_prompts) is None:
            return None
        return as_chat([texts] * count if isinstance(texts, str) else texts, tokenizer, chat)


@dataclass(kw_only=True)
class GenerationConfig(EngineRunConfig):
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    n: int = 1
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    max_generated_tokens: int = MISSING
    min_generated_tokens: int = 0
    stop_strings: Any = None  # untyped, or OmegaConf would turn the stop string 007 into "7"
    environment: dict[str, Any] | None = None
    max_turns: int | None = None
    environment_timeout: float | None = None

    def check(self) -> None:
        with in_config_terms():
            self.options()
        if self.environment is not None:
            environments.check(self.environment)
        elif self.max_turns or self.environment_timeout:
            raise ValueError("max_turns and environment_timeout have no effect with no environment")
        self.check_dataset()
        super().check()

    def check_dataset(self) -> None:
        self.dataset.check()

    def options(self, **changes: Any) -> Options:
        options = Options(
            max_new_tokens=self.max_generated_tokens,
            min_new_tokens=self.min_generated_tokens,
            n=self.n,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            stop_tokens=self.stop_token_ids,
            stop_strings=self.stop_strings,
            guidance_scale=self.guidance_scale,
            max_turns=self.max_turns,
            environment_timeout=self.environment_timeout,
            seed=self.seed,
        )
        return replace(options, **changes)


@contextmanager
def in_config_terms(prompts: PromptSet | None = None) -> Iterator[None]:
    """The engine's errors name its arguments and count prompts. Name keys and lines instead."""
    try:
        yield
    except (ValueError, TypeError) as error:
        where, problem = "", str(error)
        if isinstance(error, PromptError) and prompts is not None:
            where, problem = f"{prompts.where(error.index)}: the prompt ", error.problem
        # As a verb, "compile" follows "not".
        pattern = rf"(?<![\w./])(?<!not )({'|'.join(_KEY_OF_ARGUMENT)})\b"
        raise ValueError(
            where + re.sub(pattern, lambda m: _KEY_OF_ARGUMENT[m[0]], problem)
        ) from error
