"""How a shadow's attention layers call out to a cache, or to any other way of attending.

Shapes: ``t`` tokens, ``h`` query heads, ``kv`` key/value heads, ``d`` head size.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends."""

    layer: int
    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None
    is_invariant: bool = False  # whether a query must get the same bits in any batch


class Attend(Protocol):
    """What a model's attention layers call in place of their own attention."""

    def __call__(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """``q`` is ``[h, t, d]``, ``k`` and ``v`` are ``[kv, t, d]``. Returns ``[t, h, d]``."""


class AttentionHandler:
    """Receives the attention call of every layer of a shadow, and passes it on to ``attend``."""

    attend: Attend  # the shadow sets it before each forward

    def __init__(self) -> None:
        self.layers_run: list[int] = []  # in this forward
        self.specs: dict[int, AttentionSpec] = {}  # of each layer that has run at least once

    def __call__(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """From a model's ``q [1, h, t, d]`` and ``k, v [1, kv, t, d]`` to ``[1, t, h, d]``."""
        self.specs[spec.layer] = spec
        if not q.dtype == k.dtype == v.dtype:  # under autocast, rotary embeddings promote q and k
            q, k = q.to(v.dtype), k.to(v.dtype)
        # The backward pass of indexing would copy, and that of squeeze does not.
        return self.attend_unbatched(spec, q.squeeze(0), k.squeeze(0), v.squeeze(0))[None]

    def attend_unbatched(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The same, with the shapes of ``Attend``."""
        self.layers_run.append(spec.layer)
        return self.attend(spec, q, k, v)
