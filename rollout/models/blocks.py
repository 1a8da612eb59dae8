"""Tuned forwards for norms and gated MLPs. An adapter says which of its types are such blocks."""

import torch
from torch import Tensor, nn

from rollout.kernels import HAS_NUMBA
from rollout.models.shadow import is_plain
from rollout.models.tuning import Tuner


def tune_rms_norm(tuner: Tuner, norm: nn.Module, weight: Tensor, eps: float) -> None:
    """For a ``norm`` that is ``F.rms_norm(x, weight.shape, weight, eps)`` in fp32."""
    if not (is_plain(norm) and _suits_kernels(weight) and weight.ndim == 1):
        return
    from rollout.kernels.rowwise_cpu import RMSNorm, rms_norm

    kernel = RMSNorm.apply if tuner.training else rms_norm

    def forward(x: Tensor) -> Tensor:
        if _suits_kernels(x) and x.shape[-1] == len(weight):
            return kernel(x, weight, eps)
        return type(norm).forward(norm, x)

    tuner.replace(norm, forward)


def tune_swiglu(
    tuner: Tuner, mlp: nn.Module, silu: nn.Module, gate: nn.Module, up: nn.Module, down: nn.Module
) -> None:
    """For an ``mlp`` that is ``down(silu(gate(x)) * up(x))``."""
    if not (is_plain(mlp) and is_plain(silu) and all(map(_suits_kernels, mlp.parameters()))):
        return
    from rollout.kernels.rowwise_cpu import SwiGLU, swiglu

    kernel = SwiGLU.apply if tuner.training else swiglu

    def forward(x: Tensor) -> Tensor:
        g, u = gate(x), up(x)
        fits = _suits_kernels(g) and _suits_kernels(u) and g.shape == u.shape
        return down(kernel(g, u) if fits else silu(g) * u)

    tuner.replace(mlp, forward)


def _suits_kernels(x: Tensor) -> bool:
    plain = type(x) in (Tensor, nn.Parameter)
    return HAS_NUMBA and plain and x.is_cpu and x.dtype == torch.float32
