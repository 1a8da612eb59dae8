"""How a shadow's attention layers call out to a cache, or to any other way of attending.

Shapes: ``t`` tokens, ``h`` query heads, ``kv`` key/value heads, ``d`` head size.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

State = dict[Any, Tensor]  # what one layer remembers of ``b`` rows, each tensor ``[b, ...]``


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends."""

    layer: int
    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    softcap: float | None = None
    is_invariant: bool = False  # whether a query must get the same bits in any batch
    # [h]: for each head, one more score in every softmax, which has no value and so only dilutes.
    sinks: Tensor | None = field(default=None, compare=False)

    @property
    def is_plain_softmax(self) -> bool:
        """Whether PyTorch's fused attention can compute it."""
        return self.softcap is None and self.sinks is None


class Attend(Protocol):
    """What a model's attention layers call in place of their own attention."""

    def __call__(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """``q`` is ``[h, t, d]``, ``k`` and ``v`` are ``[kv, t, d]``. Returns ``[t, h, d]``."""


class Mixer(Protocol):
    """A hybrid model's module that mixes tokens through a state, in place of attention.

    ``run_whole`` and ``advance`` map hidden states ``[b, s, e]`` to the same shape.
    """

    layer: int

    def use_kernels(self, kernels: Mapping[str, Callable[..., Any]]) -> None:
        """In ``advance``, call these in place of the module's own functions of the same names."""

    def run_whole(self, hidden: Tensor) -> Tensor:
        """Run whole sequences. It is differentiable."""

    def advance(self, hidden: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Go on from ``state``, which is updated in place. ``None`` starts new sequences."""


Mix = Callable[[Mixer, Tensor], Tensor]  # runs a mixer on a forward's tokens, [t, e] to [t, e]


class Router(NamedTuple):
    """A module that chooses experts."""

    layer: int
    path: str  # within the layer


Route = Callable[[Router, Callable[[], Any]], Any]  # runs a router's call, and returns its result


class AttentionHandler:
    """Receives the attention call of every layer of a shadow, and passes it on to ``attend``."""

    attend: Attend  # the shadow sets it before each forward
    mix: Mix | None = None  # the same for a hybrid model's mixers
    route: Route | None = None  # and for routers, if their choices are noted or replayed

    def __init__(self) -> None:
        self.layers_run: list[int] = []  # in this forward

    def __call__(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """From a model's ``q [1, h, t, d]`` and ``k, v [1, kv, t, d]`` to ``[1, t, h, d]``."""
        if not q.dtype == k.dtype == v.dtype:  # under autocast, rotary embeddings promote q and k
            q, k = q.to(v.dtype), k.to(v.dtype)
        # The backward pass of indexing would copy, and that of squeeze does not.
        q, k, v = q.squeeze(0), k.squeeze(0), v.squeeze(0)
        if (value_size := v.shape[-1]) == k.shape[-1]:
            return self.attend_unbatched(spec, q, k, v)[None]
        # The kernels take one head size, and zeros change neither a score nor a sum of values.
        size = max(k.shape[-1], value_size)
        q, k, v = (F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v))
        return self.attend_unbatched(spec, q, k, v)[None, ..., :value_size].contiguous()

    def attend_unbatched(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The same, with the shapes of ``Attend``."""
        self.layers_run.append(spec.layer)
        return self.attend(spec, q, k, v)

    def run_mixer(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """From a model's ``[1, t, e]`` to the same shape."""
        assert self.mix is not None
        self.layers_run.append(mixer.layer)
        return self.mix(mixer, hidden.squeeze(0))[None]
