"""Flash attention over sequences of different lengths, with a backward pass, for scoring."""

import inspect
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rollout.kernels import cuda
from rollout.kernels.device import to_device
from rollout.models.attention import AttentionSpec

_LARGEST_HEAD = 256


class Lengths:
    """How many queries and keys each sequence has. Its queries are its last so many positions."""

    def __init__(self, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> None:
        edges = [list(accumulate(counts, initial=0)) for counts in (queries, keys)]
        self.query_edges, self.key_edges = (to_device(x, device).int() for x in edges)
        self.most_queries, self.most_keys = max(queries), max(keys)


def is_offered(device: torch.device) -> bool:
    """Whether the device has flash attention, and the caller's ``sdpa_kernel`` allows it."""
    if not (cuda.is_gpu(device) and torch.backends.cuda.flash_sdp_enabled()):
        return False
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def suits(spec: AttentionSpec, q: Tensor) -> bool:
    d, is_half = q.shape[-1], q.dtype in (torch.bfloat16, torch.float16)
    return is_half and spec.is_plain_softmax and d % 8 == 0 and d <= _LARGEST_HEAD


def attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths) -> Tensor:
    """Causal attention of ``q [t, h, d]`` over ``k, v [s, kv, d]``. Returns ``[t, h, d]``."""
    from torch.nn.attention import varlen  # it imports torch's compiler, which takes seconds

    options: dict[str, Any] = {}
    if _takes_grouped_heads():
        options["enable_gqa"] = True
    else:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    earlier_keys = -1 if spec.window is None else spec.window - 1  # -1 is all of them
    out = varlen.varlen_attn(
        q.contiguous(),
        k.contiguous(),
        v.contiguous(),
        lengths.query_edges,
        lengths.key_edges,
        lengths.most_queries,
        lengths.most_keys,
        scale=spec.scale,
        window_size=(earlier_keys, 0),
        **options,
    )
    assert isinstance(out, Tensor)
    return out


@cache
def _takes_grouped_heads() -> bool:
    """That came with torch 2.12."""
    from torch.nn.attention import varlen

    return "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
