"""Spans, laid end to end as one forward's input."""

from collections.abc import Sequence

import torch

from rollout.cache.branch import Span
from rollout.kernels.transfers import to_device
from rollout.models.shadow import ModelInput


def concatenate(spans: Sequence[Span], device: torch.device) -> ModelInput:
    tokens: list[int] = []
    positions: list[int] = []
    logit_indices: list[int] = []
    for span in spans:
        tokens += span.tokens
        positions += range(span.start, span.end)
        logit_indices += range(len(tokens) - span.logits, len(tokens))
    data = to_device(tokens + positions + logit_indices, device)  # one transfer
    return ModelInput(*data.split([len(tokens), len(positions), len(logit_indices)]))
