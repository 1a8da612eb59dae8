"""Faster forwards for norms, MLPs, attention and rotary embeddings.

Each function returns a forward, or ``None`` if its kernels cannot read the module's weights. A
forward falls back on the module's own for an input that they cannot read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rollout.kernels.cpu import is_plain_fp32, is_readable
from rollout.kernels.forwards import Forward
from rollout.models import structure
from rollout.models.attention import AttentionHandler
from rollout.models.copying import is_plain


def rms_norm_forward(
    module: nn.Module, norm: structure.RMSNorm, for_training: bool
) -> Forward | None:
    is_fp32_or_decoding = norm.weight.dtype == torch.float32 or not for_training
    if not (is_readable(norm.weight) and norm.weight.ndim == 1 and is_fp32_or_decoding):
        return None
    from rollout.kernels.cpu.jit import rowwise

    kernel: Callable[..., Tensor] = rowwise.RMSNorm.apply if for_training else rowwise.rms_norm
    weight = norm.weight if for_training else rowwise.weight_array(norm.weight.float())
    size, eps, dtype = len(weight), norm.eps, norm.weight.dtype

    def forward(x: Tensor) -> Tensor:
        if is_readable(x) and x.dtype == dtype and x.shape[-1] == size:
            return kernel(x.float(), weight, eps).to(dtype)
        return type(module).forward(module, x)

    return forward


def swiglu_forward(module: nn.Module, mlp: structure.SwiGLU, for_training: bool) -> Forward | None:
    if not (is_plain(mlp.silu) and all(map(is_plain_fp32, module.parameters()))):
        return None
    from rollout.kernels.cpu.jit import rowwise

    kernel = rowwise.SwiGLU.apply if for_training else rowwise.swiglu
    to_gate, to_up, to_output = map(_fast_call, (mlp.gate, mlp.up, mlp.down))

    def forward(x: Tensor) -> Tensor:
        gate, up = to_gate(x), to_up(x)
        if is_plain_fp32(gate) and is_plain_fp32(up) and gate.shape == up.shape:
            return to_output(kernel(gate, up))
        return to_output(mlp.silu(gate) * up)

    return forward


def attention_forward(
    module: nn.Module, attention: structure.Attention, handler: AttentionHandler
) -> Callable[..., Any] | None:
    """The module's own forward runs first, because that tells the handler the layer's spec."""
    if not all(map(is_plain_fp32, module.parameters())):
        return None
    from rollout.kernels.cpu.jit.rowwise import rotate

    to_q, to_k, to_v, to_output = map(_fast_call, attention.projections)
    d, own_forward = attention.head_size, type(module).forward

    def forward(hidden_states: Tensor, position_embeddings: Any, **others: Any) -> Any:
        x, (cos, sin) = hidden_states, position_embeddings
        spec = handler.specs.get(attention.layer)
        fits = is_plain_fp32(x) and cos.dtype == x.dtype and cos.shape == (*x.shape[:2], d)
        if spec is None or not fits or torch.is_autocast_enabled("cpu"):
            return own_forward(module, x, position_embeddings=position_embeddings, **others)
        q, k, v = to_q(x), to_k(x), to_v(x)
        by_head = (*x.shape[:2], -1, d)
        if attention.head_norms:
            q_norm, k_norm = attention.head_norms
            q, k = q_norm(q.view(by_head)).flatten(2), k_norm(k.view(by_head)).flatten(2)
        q, k, v = rotate(q, cos, sin), rotate(k, cos, sin), v.view(by_head).transpose(1, 2)
        return to_output(handler(spec, q, k, v).flatten(2)), None

    return forward


def interleaved_rotary_forward(rotary: structure.InterleavedRotary) -> Callable[..., Tensor] | None:
    """One product of complex numbers, where the module's own forward takes eight operations."""
    if rotary.table.dtype != torch.float32:
        return None

    def forward(x: Tensor, *, input_pos: Tensor) -> Tensor:
        rotations = torch.view_as_complex(rotary.table[input_pos])[:, :, None]  # [1, t, 1, d / 2]
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))  # [1, t, h, d / 2]
        return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)

    return forward


def _fast_call(module: nn.Module) -> Forward:
    """Calls ``module``, and skips the search for hooks if it has none."""
    if not is_plain(module):
        return module
    return lambda x: module.forward(x)  # looked up at each call, as the module is tuned later
