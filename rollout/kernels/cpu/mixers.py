"""Faster decode steps for the modules of a hybrid model that keep a state.

A module keeps its own forward. Only the two functions that it calls to update its state in place
are replaced, and each falls back on the original for any call that it does not cover.

Shapes: ``b`` rows, ``h`` heads, ``d`` head size, ``c`` channels, ``w`` kernel width.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from rollout.kernels.cpu import is_plain_fp32
from rollout.kernels.cpu.jit import states
from rollout.kernels.cpu.jit.compiler import Array, empty, use_torch_threads

_NORM_EPSILON = 1e-6


def gated_delta_rule(
    original: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Any:
    """From ``[b, 1, h, ...]`` to an output ``[b, 1, h, d]`` and the state ``[b, h, size, d]``."""
    state: Any = options.get("initial_state")
    is_step = query.shape[1] == 1 and options.get("use_qk_l2norm_in_kernel")
    if not (is_step and _can_update(state) and options["g"].shape == value.shape[:3]):
        return original(query, key, value, **options)
    heads, repeats, size = options["g"].numel(), value.shape[2] // key.shape[2], key.shape[-1]
    query, key = (_normalised(x.float()).repeat_interleave(repeats, dim=2) for x in (query, key))
    vectors = [_as_rows(x, heads) for x in (query * size**-0.5, key, value)]
    gates = [_as_rows(x, heads)[:, 0] for x in (options["g"].float().exp(), options["beta"])]
    by_head, (result, out) = state.numpy().reshape(heads, size, -1), empty(*value.shape)
    use_torch_threads()
    states.gated_delta_step(*vectors, *gates, by_head, out.reshape(heads, -1))
    return result.to(value.dtype), state


def convolution(
    original: Callable[..., Any],
    hidden: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Shift ``hidden [b, c, 1]`` into ``state [b, c, w]``, and apply ``weight [c, w]`` to that."""
    b, c, tokens = hidden.shape
    is_step = tokens == 1 and state.shape[1:] == weight.shape
    if not (is_step and _can_update(state) and activation in (None, "silu")):
        return original(hidden, state, weight, bias, activation)
    result, out = empty(b, c)
    use_torch_threads()
    states.convolution_step(_as_rows(hidden, b), state.numpy(), _as_rows(weight, c), out)
    result = (result if bias is None else result + bias)[..., None]
    return (F.silu(result) if activation else result).to(hidden.dtype)


def _can_update(state: Any) -> bool:
    return state is not None and is_plain_fp32(state) and state.is_contiguous()


def _normalised(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _as_rows(x: Tensor, rows: int) -> Array:
    return np.from_dlpack(x.detach().float().reshape(rows, -1).contiguous())


# By the names of the functions that they replace.
STEPS: dict[str, Callable[..., Any]] = {
    "torch_recurrent_gated_delta_rule": gated_delta_rule,
    "causal_conv1d_update": convolution,
}
