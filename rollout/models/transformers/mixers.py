"""The modules of a hybrid model that mix tokens through a state of fixed size.

They are short convolutions, linear attention and state-space layers. Each keeps its own forward,
and gets a cache of transformers' that holds the states of just the rows in that call.
"""

import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from rollout.internals import transformers as transformers_internals
from rollout.models.attention import State

_LAYER_TYPES_WITH_A_STATE = ("conv", "linear_attention", "mamba")


class StateMixer:
    """A ``Mixer`` that calls a module's own ``forward``."""

    def __init__(self, layer: int, forward: Callable[..., Tensor]) -> None:
        self.layer, self._forward, self._step = layer, forward, forward
        self._cache_argument = _cache_argument(forward) or ""
        self._started: Any = None  # a cache layer that has seen tokens, as a pattern for others

    def use_kernels(self, kernels: Mapping[str, Callable[..., Any]]) -> None:
        forward = self._forward
        if isinstance(forward, MethodType) and forward.__module__.startswith("transformers."):
            function = transformers_internals.with_functions(forward.__func__, kernels)
            self._step = MethodType(function, forward.__self__)

    def run_whole(self, hidden: Tensor) -> Tensor:
        return self._forward(hidden)

    def advance(self, hidden: Tensor, state: State | None) -> tuple[Tensor, State]:
        if state is None:
            holder = self._started = LinearAttentionLayer()
        else:
            holder = transformers_internals.with_states(self._started, state)
        cache = Cache(layers=[holder] * (self.layer + 1))  # the module reads only its own layer
        output = self._step(hidden, **{self._cache_argument: cache})
        new_state = transformers_internals.states_of(holder)
        for key, tensor in (state or {}).items():
            if new_state[key] is not tensor:
                tensor.copy_(new_state[key])
        return output, new_state if state is None else state


def find_mixers(layers: nn.ModuleList, config: Any) -> dict[int, nn.Module]:
    """For each layer that the config gives a state, the one module in it that takes the cache."""
    mixers = {}
    kinds = getattr(config, "layer_types", None) or ()
    for index, (layer, kind) in enumerate(zip(layers, kinds, strict=False)):
        if kind in _LAYER_TYPES_WITH_A_STATE:
            takers = [
                module
                for module in layer.modules()
                if hasattr(module, "layer_idx") and _cache_argument(module.forward)
            ]
            if takers:
                mixers[index] = takers[-1]  # the innermost, as the layer itself may be one
    return mixers


def state_bytes(mixer: Any) -> int:
    """About how much one row's state takes, in fp32: each convolution's inputs, and a matrix."""
    numbers = sum(
        module.in_channels * module.kernel_size[0]
        for module in mixer.modules()
        if isinstance(module, nn.Conv1d)
    )
    numbers += getattr(mixer, "value_dim", 0) * getattr(mixer, "head_k_dim", 0)
    numbers += getattr(mixer, "intermediate_size", 0) * getattr(mixer, "ssm_state_size", 0)
    return 4 * max(numbers, 1)


def _cache_argument(forward: Callable[..., Any]) -> str | None:
    parameters = inspect.signature(forward).parameters
    return next((x for x in transformers_internals.CACHE_ARGUMENTS if x in parameters), None)
