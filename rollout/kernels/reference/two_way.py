"""Attention in both directions within an image, on top of any causal attention."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollout.kernels.reference.attention import sequence_attention
from rollout.models.attention import Attend, AttentionSpec
from rollout.models.layout import Block, ImageInput

# A block's keys and values [kv, end, d] in a layer, given those of the forward's own tokens.
Context = Callable[[Block, int, Tensor, Tensor], Sequence[Tensor]]


def with_blocks(attend: Attend, images: ImageInput | None, context: Context) -> Attend:
    """``attend``, whose results for the tokens of blocks are computed again in both directions."""
    if images is None or not images.blocks:
        return attend

    def attend_both_ways(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = attend(spec, q, k, v)
        if spec.layer not in images.two_way_layers:
            return out
        parts, done = list[Tensor](), 0
        for block in images.blocks:
            start, stop = block.tokens.start, block.tokens.stop
            keys, values = context(block, spec.layer, k, v)
            own = sequence_attention(spec, q[:, start:stop], keys, values, is_causal=False)
            parts, done = [*parts, out[done:start], own.to(out.dtype)], stop
        return torch.cat([*parts, out[done:]])

    return attend_both_ways
