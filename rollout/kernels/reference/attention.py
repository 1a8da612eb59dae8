"""Attention on keys and values that lie in order.

Shapes: ``c`` queries, ``s`` keys, ``h`` query heads, ``kv`` key/value heads, ``d`` head size.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from rollout.errors import OptionError
from rollout.internals.torch import allowed_attention_backends
from rollout.kernels import cuda
from rollout.kernels.cuda import flash
from rollout.models.attention import AttentionSpec

QUERY_CHUNK = 512
_MORE_FEATURES = 8  # a GPU's fused kernels take head sizes in steps of this
_DEFAULT_BACKENDS = {
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.MATH,
}


def attention_backends() -> list[SDPBackend]:
    """Those that the caller's ``sdpa_kernel`` allows. If it has chosen none, all but cuDNN.

    torch prefers cuDNN on the H100 and later. That plans again for every new shape, and has given
    NaN gradients under a mask.
    """
    allowed = allowed_attention_backends()
    if set(allowed) >= _DEFAULT_BACKENDS:
        allowed.remove(SDPBackend.CUDNN_ATTENTION)
    return allowed


def avoiding_cudnn() -> AbstractContextManager[None]:
    return sdpa_kernel(attention_backends())


def require_masked_kernel(device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a choice of ``sdpa_kernel`` in which no kernel takes a mask."""
    if torch.backends.cuda.math_sdp_enabled():  # it takes anything, on any device
        return
    x = torch.zeros(1, 1, 16, 64, device=device, dtype=dtype)
    try:
        F.scaled_dot_product_attention(x, x, x, x.new_ones(1, 1, 16, 16, dtype=torch.bool))
    except RuntimeError as error:
        problem = f"allows no backend that takes a mask in {dtype} on {device}"
        raise OptionError("sdpa_kernel", problem) from error


def masked_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """``q [b, h, c, d]`` over ``k, v [b, kv, s, d]`` where ``mask [b, c, s]`` is true.

    Returns ``[b, h, c, d]``. Every query must see at least one key.
    """
    h, c, kv = q.shape[1], q.shape[2], k.shape[1]
    if c > 1:  # a single line broadcasts
        mask = mask.repeat(1, h // kv, 1)
    return grouped_attention(spec, q, k, v, mask[:, None])


def grouped_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """``masked_attention``, with a boolean or additive mask that is ``[..., h / kv * c, s]``.

    The query heads that share a key head count as more queries, so keys are never expanded.
    """
    shape = q.shape
    q = q.reshape(*k.shape[:2], -1, shape[3])
    if spec.is_plain_softmax:
        return _sdpa(q, k, v, attn_mask=mask, scale=spec.scale).reshape(shape)
    scores = q.float() @ k.float().mT * spec.scale
    if spec.softcap is not None:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1)
    if spec.sinks is not None:
        sinks = spec.sinks.float().repeat_interleave(shape[2]).view(k.shape[1], -1, 1)
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return (weights.to(v.dtype) @ v).reshape(shape)


def causal_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The last ``c`` positions of one sequence, ``q [h, c, d]``, over ``k, v [kv, s, d]``.

    Returns ``[c, h, d]``.
    """
    c, s = q.shape[1], k.shape[1]
    window_hides_keys = spec.window is not None and spec.window < s
    if s <= 2 * c and not window_hides_keys and spec.softcap is None:
        return _unmasked_causal_attention(spec, q, k, v)
    # This path needs a mask, so it takes a chunk of queries at a time, and saves none for backward.
    if window_hides_keys:
        k, v = (x[:, max(s - c - (spec.window or s) + 1, 0) :] for x in (k, v))
    if c <= QUERY_CHUNK:
        if q.requires_grad or v.requires_grad:
            return checkpoint(sequence_attention, spec, q, k, v, use_reentrant=False)
        return sequence_attention(spec, q, k, v)
    # A slice's backward pass fills all of its source. So chunks are cut from halves, not the whole.
    early, late = q.split([c - c // 2, c // 2], dim=1)
    first = causal_attention(spec, early, k[:, : -(c // 2)], v[:, : -(c // 2)])
    return torch.cat([first, causal_attention(spec, late, k, v)])


def sequence_attention(
    spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = True
) -> Tensor:
    """One masked call, shaped as ``causal_attention``. A window hides only earlier keys."""
    c, s = q.shape[1], k.shape[1]
    mask = torch.ones(c, s, dtype=torch.bool, device=q.device).triu_(s - c - (spec.window or s) + 1)
    if is_causal:
        mask.tril_(s - c)
    return masked_attention(spec, q[None], k[None], v[None], mask[None]).squeeze(0).transpose(0, 1)


def _unmasked_causal_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    _, c, d = q.shape
    if spec.sinks is not None:
        q, k, v = _with_one_more_key(spec.sinks.float() / spec.scale, q, k, v)
    if idle := k.shape[1] - c:  # is_causal wants a query for each key
        q = F.pad(q, (0, 0, idle, 0))
    # Of the fused kernels on a GPU, flash alone takes grouped heads, and it takes no fp32.
    if q.is_cuda and (q.dtype == torch.float32 or not flash.is_offered(q.device)):
        k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
    out = _sdpa(
        q[None], k[None], v[None], is_causal=True, scale=spec.scale, enable_gqa=len(q) != len(k)
    )
    return out.squeeze(0)[:, idle:, :d].transpose(0, 1)


def _with_one_more_key(products: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """A first key with no value, whose product with each head's queries is ``products [h]``.

    It has features of its own. Two hold each product, so that half precision does not round it.
    """
    high = products.to(q.dtype)
    parts = F.pad(
        torch.stack([high, (products - high).to(q.dtype)], dim=1), (0, _MORE_FEATURES - 2)
    )
    q = torch.cat([q, parts[:, None].expand(-1, q.shape[1], -1)], dim=2)
    k, v = (F.pad(x, (0, _MORE_FEATURES, 1, 0)) for x in (k, v))
    k[:, 0, -_MORE_FEATURES:] = 1
    return q, k, v


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """It chooses at each call, because a checkpointed one runs again in the backward pass."""
    if not cuda.is_gpu(q.device) or torch.compiler.is_compiling():  # a compiled step has chosen
        return F.scaled_dot_product_attention(q, k, v, **options)
    with avoiding_cudnn():
        return F.scaled_dot_product_attention(q, k, v, **options)
