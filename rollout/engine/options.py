"""The arguments of ``Engine`` and ``generate``, checked once, where they enter.

These checks need no model, so a recipe can run them before it loads one.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch import Tensor, nn

from rollout.engine.row import Row

LogitsProcessor = Callable[[Sequence[Row], Tensor], Tensor]
LAYOUTS = ("auto", "padded", "packed")


@dataclass
class EngineOptions:
    layout: str = "auto"
    max_batch_size: int | None = None
    max_cache_tokens: int | None = None
    compile: bool = False
    draft: nn.Module | str | None = None
    draft_tokens: int = 4

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {self.layout!r}")
        if self.max_batch_size is not None:
            self.max_batch_size = integer("max_batch_size", self.max_batch_size, 1)
        if self.max_cache_tokens is not None:
            self.max_cache_tokens = integer("max_cache_tokens", self.max_cache_tokens, 1)
        if not isinstance(self.compile, bool):
            raise TypeError(f"compile must be True or False, not {self.compile!r}")
        if isinstance(self.draft, str) and self.draft != "lookup":
            raise ValueError(f'draft must be a model or "lookup", not {self.draft!r}')
        if not isinstance(self.draft, nn.Module | str | None):
            raise TypeError(f'draft must be a model or "lookup", not {type(self.draft).__name__}')
        self.draft_tokens = integer("draft_tokens", self.draft_tokens, 1)


@dataclass
class Options:
    """See ``Engine.generate``."""

    max_new_tokens: int | Sequence[int]
    min_new_tokens: int = 0
    n: int = 1
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    stop_tokens: Sequence[int] | None = None
    stop_strings: Sequence[str] | None = None
    pad_id: int | None = None
    seed: int | Sequence[int] | None = None
    logits_processors: Sequence[LogitsProcessor] | None = None
    guidance_scale: float = 1.0
    negative_prompts: Tensor | Sequence[Any] | None = None
    environment: Callable[[Any], Any] | None = None
    max_turns: int | None = None
    environment_timeout: float | None = None
    return_logits: bool = False

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale != 1

    def __post_init__(self) -> None:
        self.max_new_tokens = _one_or_each("max_new_tokens", self.max_new_tokens, 1)
        self.min_new_tokens = integer("min_new_tokens", self.min_new_tokens, 0)
        if isinstance(self.max_new_tokens, int) and self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is above max_new_tokens "
                f"({self.max_new_tokens})"
            )
        self.n = integer("n", self.n, 1)
        self.temperature = _real(
            "temperature", self.temperature, "0, or from 1e-30 to 1e30",
            lambda x: x == 0 or 1e-30 <= x <= 1e30,
        )  # fmt: skip
        if self.top_k is not None:
            self.top_k = integer("top_k", self.top_k, 1)
        if self.top_p is not None:
            self.top_p = _real("top_p", self.top_p, "above 0 and at most 1", lambda x: 0 < x <= 1)
        if self.min_p is not None:
            self.min_p = _real("min_p", self.min_p, "from 0 to 1", lambda x: 0 <= x <= 1)
        if self.stop_tokens is not None:
            tokens = _listed("stop_tokens", self.stop_tokens)
            self.stop_tokens = [integer("each of stop_tokens", token, 0) for token in tokens]
        if self.stop_strings is not None:
            self.stop_strings = _listed("stop_strings", self.stop_strings)
            if not all(isinstance(text, str) and text for text in self.stop_strings):
                raise ValueError(
                    f"stop_strings must be non-empty strings in quotes: {self.stop_strings!r}"
                )
        if self.pad_id is not None:
            self.pad_id = integer("pad_id", self.pad_id)
        if self.seed is not None:
            self.seed = _one_or_each("seed", self.seed)
        if self.logits_processors is not None:
            self.logits_processors = _listed("logits_processors", self.logits_processors)
            if not all(map(callable, self.logits_processors)):
                raise TypeError("logits_processors must be callables (rows, logits) -> logits")
        self.guidance_scale = _real(
            "guidance_scale", self.guidance_scale, "from -1e6 to 1e6", lambda x: abs(x) <= 1e6
        )
        if not isinstance(self.return_logits, bool):
            raise TypeError(f"return_logits must be True or False, not {self.return_logits!r}")
        self._check_turns()

    def _check_turns(self) -> None:
        if not (self.environment is None or callable(self.environment)):
            raise TypeError(
                f"environment must be a callable that takes a Turn, not {self.environment!r}"
            )
        if self.max_turns is not None:
            self.max_turns = integer("max_turns", self.max_turns, 1)
        if self.environment_timeout is not None:
            self.environment_timeout = _real(
                "environment_timeout", self.environment_timeout, "above 0", lambda x: x > 0
            )


def integer(name: str, value: Any, lowest: float = -math.inf) -> int:
    """``value`` as an int, which may come as a NumPy or tensor scalar."""
    value = as_python(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {value}")
    return int(value)


def _real(name: str, value: Any, allowed: str, is_allowed: Callable[[float], bool]) -> float:
    value = as_python(value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not is_allowed(float(value)):  # every comparison with NaN is false
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return float(value)


def _one_or_each(name: str, value: Any, lowest: float = -math.inf) -> int | list[int]:
    value = as_python(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [integer(f"{name} of prompt {i}", each, lowest) for i, each in enumerate(value)]
    return integer(name, value, lowest)


def _listed(name: str, value: Any) -> list[Any]:
    value = as_python(value)
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, such as [{value!r}]")
    return list(value)


def as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
