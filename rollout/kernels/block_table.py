"""Which slots of the paged cache each token of a forward attends to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class TableEntry(NamedTuple):
    """One sequence in a ``BlockTable``. Its context is ``slots[start:end]``."""

    tokens: int  # in this forward: the last so many of the context
    start: int
    end: int


@dataclass(frozen=True)
class BlockTable:
    """The slots of all the sequences in a forward, end to end and each in position order.

    Token ``i`` attends to ``slots[starts[i]:ends[i]]``, of which the last is its own. The tokens of
    one sequence follow each other, so they have one start, and their ends are one apart.
    """

    slots: Tensor
    starts: Tensor  # [t]
    ends: Tensor  # [t]
    sequences: list[TableEntry]  # the same on the host
    longest: int  # the most slots that a token attends to
    # What a kernel works out once per forward, and then uses in every layer.
    plans: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def build(cls, contexts: Sequence[Any], counts: Sequence[int], device: torch.device) -> Self:
        """For sequences with the slots ``contexts``, whose last ``counts`` tokens are computed."""
        edges = pairwise(accumulate(map(len, contexts), initial=0))
        sequences = [TableEntry(count, *edge) for count, edge in zip(counts, edges, strict=True)]
        starts, ends = [], list[int]()
        for tokens, start, end in sequences:
            starts += [start] * tokens
            ends += range(end - tokens + 1, end + 1)
        joined, t = np.concatenate([starts + ends, *contexts]), len(starts)  # for one transfer
        data = torch.from_numpy(joined).to(device)
        return cls(data[2 * t :], data[:t], data[t : 2 * t], sequences, max(map(len, contexts)))

    @cached_property
    def own_slots(self) -> Tensor:
        """``[t]``, the slot that each token writes to."""
        return self.slots[self.ends - 1]
