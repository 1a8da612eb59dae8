"""Tuned forwards for norms, gated MLPs and attention. An adapter says which types are such."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rollout.kernels import HAS_NUMBA
from rollout.kernels.cpu.tuning import Tuner
from rollout.models.attention import Router
from rollout.models.copying import is_plain


def tune_rms_norm(tuner: Tuner, norm: nn.Module, weight: Tensor, eps: float) -> None:
    """For a ``norm`` that is ``F.rms_norm(x, weight.shape, weight, eps)`` in fp32."""
    if not (is_plain(norm) and suits_kernels(weight) and weight.ndim == 1):
        return
    from rollout.kernels.cpu.jit.rowwise import RMSNorm, rms_norm, weight_array

    kernel: Callable[..., Tensor] = RMSNorm.apply if tuner.training else rms_norm
    scale, size = weight if tuner.training else weight_array(weight), len(weight)

    def forward(x: Tensor) -> Tensor:
        if suits_kernels(x) and x.shape[-1] == size:
            return kernel(x, scale, eps)
        return type(norm).forward(norm, x)

    tuner.replace(norm, forward)


def tune_swiglu(
    tuner: Tuner, mlp: nn.Module, silu: nn.Module, gate: nn.Module, up: nn.Module, down: nn.Module
) -> None:
    """For an ``mlp`` that is ``down(silu(gate(x)) * up(x))``."""
    if not (is_plain(mlp) and is_plain(silu) and all(map(suits_kernels, mlp.parameters()))):
        return
    from rollout.kernels.cpu.jit.rowwise import SwiGLU, swiglu

    kernel = SwiGLU.apply if tuner.training else swiglu

    to_gate, to_up, to_output = map(_direct, (gate, up, down))

    def forward(x: Tensor) -> Tensor:
        g, u = to_gate(x), to_up(x)
        fits = suits_kernels(g) and suits_kernels(u) and g.shape == u.shape
        return to_output(kernel(g, u) if fits else silu(g) * u)

    tuner.replace(mlp, forward)


def tune_attention(tuner: Tuner, attention: Any, router: Router) -> None:
    """For transformers' attention as Llama has it, perhaps with a norm on each head of q and k.

    Its first call is its own, which tells the router its scale and its window.
    """
    if tuner.training or not (
        is_plain(attention) and all(map(suits_kernels, attention.parameters()))
    ):
        return
    from rollout.kernels.cpu.jit.rowwise import rotate

    to_q, to_k, to_v, to_output = (_direct(getattr(attention, f"{x}_proj")) for x in "qkvo")
    norms = head_norms(attention)
    layer, d, own = attention.layer_idx, attention.head_dim, type(attention).forward

    def forward(hidden_states: Tensor, position_embeddings: Any, **others: Any) -> Any:
        x, (cos, sin), spec = hidden_states, position_embeddings, router.specs.get(layer)
        fits = suits_kernels(x) and cos.dtype == x.dtype and cos.shape == (*x.shape[:2], d)
        if spec is None or not fits or torch.is_autocast_enabled("cpu"):
            return own(attention, x, position_embeddings=position_embeddings, **others)
        q, k, v, heads = to_q(x), to_k(x), to_v(x), (*x.shape[:2], -1, d)
        if norms:
            q, k = (norm(y.view(heads)).flatten(2) for norm, y in zip(norms, (q, k), strict=True))
        v = v.view(heads).transpose(1, 2)
        return to_output(router(spec, rotate(q, cos, sin), rotate(k, cos, sin), v).flatten(2)), None

    tuner.replace(attention, forward)


def head_norms(attention: nn.Module) -> list[Any]:
    return [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]


def _direct(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """Calls ``module``, without the search for hooks if it has none. It may be tuned later."""
    return (lambda x: module.forward(x)) if is_plain(module) else module


def suits_kernels(x: Tensor) -> bool:
    plain = type(x) in (Tensor, nn.Parameter)
    return HAS_NUMBA and plain and x.is_cpu and x.dtype == torch.float32
