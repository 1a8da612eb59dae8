"""Padding, positions and causal masks. What is padding comes from lengths, never from ids."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def length_mask(lengths: Sequence[int], width: int, *, left: bool = False) -> Tensor:
    """``[b, width]``, true on the first ``length`` columns of each row, or the last if ``left``."""
    columns = torch.arange(width - 1, -1, -1) if left else torch.arange(width)
    return columns < torch.tensor(lengths, dtype=torch.long)[:, None]


def pad(rows: Sequence[Sequence[int]], width: int, fill: int, *, left: bool = False) -> Tensor:
    """``[b, width]``, in int64."""
    out = np.full((len(rows), width), fill, np.int64)
    for line, row in zip(out, rows, strict=True):
        start = width - len(row) if left else 0
        line[start : start + len(row)] = row
    return torch.from_numpy(out)


def position_ids(attention_mask: Tensor) -> Tensor:
    """Positions count from a row's first real token, and are 0 on padding."""
    return attention_mask.cumsum(-1).sub_(1).mul_(attention_mask)


def causal_mask(attention_mask: Tensor) -> Tensor:
    """``[b, s]`` to ``[b, s, s]``. Padding attends to itself alone, so no softmax is empty.

    For ``attention_mask = [0, 0, 1, 1]``::

        1 0 0 0
        0 1 0 0
        0 0 1 0
        0 0 1 1
    """
    mask = (attention_mask[:, :, None] & attention_mask[:, None, :]).tril_()
    mask.diagonal(dim1=1, dim2=2).fill_(True)
    return mask
