"""Norms, rotary embeddings and the activation, each in one pass. They compute in fp32.

``reference/rowwise.py`` has their plain twins, which say what each computes.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.cuda import on_device_of
from rollout.models.structure import InterleavedRotary, RMSNorm, Rotary

_BLOCK = 1024  # elements per program, where they are independent


def rms_norm(x: Tensor, norm: RMSNorm, dtype: torch.dtype) -> Tensor:
    return _launch_norm(x, None, norm, dtype)[1]


def add_and_norm(
    x: Tensor, added: Tensor, norm: RMSNorm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _launch_norm(x, added.contiguous(), norm, dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, up, count = gate.contiguous(), up.contiguous(), gate.numel()
    out = torch.empty_like(gate)
    with on_device_of(gate):
        _swiglu[(triton.cdiv(count, _BLOCK),)](gate, up, out, count, BLOCK=_BLOCK)
    return out


def rotate(q: Tensor, k: Tensor, rotary: Rotary, norms: Sequence[RMSNorm]) -> tuple[Tensor, Tensor]:
    (t, h, d), kv = q.shape, k.shape[1]
    q, k = q.contiguous(), k.contiguous()
    rotated_q, rotated_k = torch.empty_like(q), torch.empty_like(k)
    if isinstance(rotary, InterleavedRotary):
        cos, sin = rotary.table.unbind(2)
    else:  # the second half of each repeats the first
        cos, sin = rotary.cos, rotary.sin
    q_weight, k_weight = (norm.weight for norm in norms) if norms else (q, k)
    q_eps, k_eps = (float(norm.eps) for norm in norms) if norms else (0.0, 0.0)
    with on_device_of(q):
        _rotate[(t,)](
            q, k, rotated_q, rotated_k, cos, sin, *cos.stride(), *sin.stride(), q_weight, k_weight,
            q_eps, k_eps, H=h, KV=kv, D=d, Q_HEADS=triton.next_power_of_2(h),
            K_HEADS=triton.next_power_of_2(kv), PAIRS=triton.next_power_of_2(d // 2),
            IS_INTERLEAVED=isinstance(rotary, InterleavedRotary), HAS_NORMS=bool(norms),
            num_warps=_warps_for(h * d),
        )  # fmt: skip
    return rotated_q, rotated_k


def _launch_norm(
    x: Tensor, added: Tensor | None, norm: RMSNorm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    x, e = x.contiguous(), x.shape[-1]
    total, out = x if added is None else torch.empty_like(x), torch.empty_like(x, dtype=dtype)
    with on_device_of(x):
        _norm[(x.numel() // e,)](
            x, x if added is None else added, norm.weight, total, out, float(norm.eps), E=e,
            FEATURES=triton.next_power_of_2(e), ADDS=added is not None, num_warps=_warps_for(e),
        )  # fmt: skip
    return total, out


def _warps_for(elements: int) -> int:
    return min(max(triton.next_power_of_2(elements) // 512, 1), 16)


@triton.jit
def _norm(
    x, added, weight, total, out, eps, E: tl.constexpr, FEATURES: tl.constexpr, ADDS: tl.constexpr
):  # fmt: skip
    f = tl.arange(0, FEATURES)
    place, is_real = tl.program_id(0).to(tl.int64) * E + f, f < E
    row = tl.load(x + place, mask=is_real, other=0.0).to(tl.float32)
    if ADDS:
        row += tl.load(added + place, mask=is_real, other=0.0).to(tl.float32)
        tl.store(total + place, row, mask=is_real)
    row *= tl.rsqrt(tl.sum(row * row, 0) / E + eps)
    tl.store(out + place, row * tl.load(weight + f, mask=is_real).to(tl.float32), mask=is_real)


@triton.jit
def _swiglu(gate, up, out, count, BLOCK: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_real = place < count
    x = tl.load(gate + place, mask=is_real, other=0.0).to(tl.float32)
    factor = tl.load(up + place, mask=is_real, other=0.0).to(tl.float32)
    tl.store(out + place, x / (1 + tl.exp(-x)) * factor, mask=is_real)


@triton.jit
def _rotate(
    q, k, rotated_q, rotated_k, cos, sin, cos_token_stride, cos_pair_stride, sin_token_stride,
    sin_pair_stride, q_weight, k_weight, q_eps, k_eps, H: tl.constexpr, KV: tl.constexpr,
    D: tl.constexpr, Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, PAIRS: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr, HAS_NORMS: tl.constexpr,
):  # fmt: skip
    """All the query and key heads of one token."""
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, PAIRS)[None, :]
    is_pair = pair < D // 2
    c = tl.load(cos + token * cos_token_stride + pair * cos_pair_stride, mask=is_pair, other=0.0)
    s = tl.load(sin + token * sin_token_stride + pair * sin_pair_stride, mask=is_pair, other=0.0)
    c, s = c.to(tl.float32), s.to(tl.float32)
    if IS_INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + D // 2
    _rotate_heads(
        q, rotated_q, q_weight, q_eps, c, s, first, second, is_pair, H, D, Q_HEADS, HAS_NORMS
    )
    _rotate_heads(
        k, rotated_k, k_weight, k_eps, c, s, first, second, is_pair, KV, D, K_HEADS, HAS_NORMS
    )


@triton.jit
def _rotate_heads(
    x, out, weight, eps, cos, sin, first, second, is_pair, H: tl.constexpr, D: tl.constexpr,
    HEADS: tl.constexpr, HAS_NORM: tl.constexpr,
):  # fmt: skip
    """``first`` and ``second`` are the places of each pair's two features in a head."""
    head = tl.arange(0, HEADS)[:, None]
    start, is_real = (tl.program_id(0).to(tl.int64) * H + head) * D, (head < H) & is_pair
    a = tl.load(x + start + first, mask=is_real, other=0.0).to(tl.float32)
    b = tl.load(x + start + second, mask=is_real, other=0.0).to(tl.float32)
    if HAS_NORM:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / D + eps)[:, None]
        a *= scale * tl.load(weight + first, mask=is_pair, other=0.0).to(tl.float32)
        b *= scale * tl.load(weight + second, mask=is_pair, other=0.0).to(tl.float32)
    tl.store(out + start + first, a * cos - b * sin, mask=is_real)
    tl.store(out + start + second, b * cos + a * sin, mask=is_real)
