"""Which slots of the packed cache each token of a step attends to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, Self

import torch
from torch import Tensor

_FEW = 8  # a row with more tokens than this in a step gathers its keys once for all of them


@dataclass(frozen=True)
class SlotTable:
    """Token ``i`` attends to ``slots[starts[i]:ends[i]]``, which are in position order.

    The tokens of one row follow each other, have one start, and end one slot apart.
    """

    slots: Tensor
    starts: Tensor  # [t]
    ends: Tensor  # [t]
    longest: int
    rows: list[tuple[int, int, int]]  # on the host: each one's tokens, start and last end
    plans: dict[Any, Any] = field(default_factory=dict)  # what a kernel works out once a step

    @classmethod
    def of(cls, contexts: Sequence[Tensor], counts: Sequence[int], device: torch.device) -> Self:
        """For the last ``counts`` positions of rows whose slots are ``contexts``, on the host."""
        edges = list(accumulate(map(len, contexts), initial=0))
        rows = list(zip(counts, edges, edges[1:], strict=False))
        bounds = [(start, end - i) for count, start, end in rows for i in reversed(range(count))]
        data = torch.cat([torch.tensor(bounds).T.flatten(), *contexts]).to(device)  # one transfer
        starts, ends, slots = data.split([len(bounds), len(bounds), edges[-1]])
        return cls(slots, starts, ends, max(map(len, contexts)), rows)

    @cached_property
    def newest(self) -> Tensor:
        """``[t]``, each token's own slot."""
        return self.slots[self.ends - 1]

    @cached_property
    def stretches(self) -> list[tuple[slice, Tensor | None]]:
        """The tokens of rows with few, and those of each other row with its slots."""
        found, end = [], 0
        for start, rows in groupby(self.rows, key=lambda row: row[1] if row[0] > _FEW else None):
            counts, _, ends = zip(*rows, strict=True)
            tokens = slice(end, end := end + sum(counts))
            found.append((tokens, None if start is None else self.slots[start : ends[0]]))
        return found
