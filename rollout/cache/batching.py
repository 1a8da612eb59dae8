"""Spans, laid end to end as one forward's input."""

from collections.abc import Sequence
from itertools import accumulate

import torch

from rollout.engine.row import Span
from rollout.kernels import to_device
from rollout.models.shadow import Batch


def flatten(spans: Sequence[Span], device: torch.device) -> Batch:
    tokens = [token for span in spans for token in span.tokens]
    positions = [position for span in spans for position in range(span.start, span.end)]
    ends = accumulate(map(len, spans))
    keep = [i for span, end in zip(spans, ends, strict=True) for i in range(end - span.keep, end)]
    data = to_device(tokens + positions + keep, device)  # one transfer
    return Batch(*data.split([len(tokens), len(positions), len(keep)]))
