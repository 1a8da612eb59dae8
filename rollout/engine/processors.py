"""What changes the logits before temperature: penalties, and transformers' processors."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.engine.options import LogitsProcessor
from rollout.engine.row import Penalties, Row
from rollout.kernels.device import to_device


def apply_penalties(penalties: Penalties, rows: Sequence[Row], scores: Tensor) -> None:
    """Change the contiguous ``scores [b, v]`` in place."""
    flat = scores.view(-1)
    if penalties.repetition != 1:  # as in transformers, on the prompt too
        seen = _flat_indices([row.prompt + row.completion for row in rows], scores)
        old = flat[seen]
        flat[seen] = (old * penalties.repetition).where(old < 0, old / penalties.repetition)
    if penalties.presence or penalties.frequency:  # as in vLLM, on what the policy wrote
        sampled = _flat_indices(list(map(_sampled_tokens, rows)), scores)
        # A token that stands there twice gets the same value twice, and so is lowered once.
        flat[sampled] = flat[sampled] - penalties.presence
        flat.index_add_(0, sampled, flat.new_full(sampled.shape, -penalties.frequency))


def _sampled_tokens(row: Row) -> list[int]:
    return list(compress(row.completion, row.response_mask)) if row.replies else row.completion


def _flat_indices(tokens_by_row: Sequence[list[int]], scores: Tensor) -> Tensor:
    """Where each row's tokens stand in the flattened scores."""
    lengths = list(map(len, tokens_by_row))
    tokens = np.fromiter(chain.from_iterable(tokens_by_row), np.int64, sum(lengths))
    row_starts = np.arange(len(lengths)) * scores.shape[1]
    return to_device(tokens + row_starts.repeat(lengths), scores.device)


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
