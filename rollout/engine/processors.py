"""transformers' logits processors, which take token ids where ours take rows."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.engine.options import LogitsProcessor
from rollout.kernels.transfers import to_device


def as_row_processor(processor: Callable[..., Any]) -> LogitsProcessor:
    return partial(_call_on_each_row, processor) if _takes_input_ids(processor) else processor


def _takes_input_ids(processor: Callable[..., Any]) -> bool:
    for cls in type(processor).__mro__:
        if cls.__module__.startswith("transformers.") and "LogitsProcessor" in cls.__name__:
            return True
    with suppress(ValueError):  # some built-in callables have no signature
        return list(inspect.signature(processor).parameters)[:2] == ["input_ids", "scores"]
    return False


def _call_on_each_row(processor: Callable[..., Any], rows: Sequence[Any], logits: Tensor) -> Tensor:
    """Each row is a batch of one, so that the processor never takes padding for tokens."""
    scores = [
        processor(to_device([row.prompt + row.completion], logits.device), row_logits[None])
        for row, row_logits in zip(rows, logits, strict=True)
    ]
    return torch.cat(scores)
