"""The differentiable logprobs of rollouts."""

from collections.abc import Callable
from functools import partial
from typing import Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from rollout.kernels.attention import AttentionSpec, causal_attention
from rollout.models import adapt
from rollout.models.base import Adapter, Batch
from rollout.models.shadow import wrappers
from rollout.result import Rollouts

# Logits that exist at once, in the forward pass and again in the backward pass: 64 MB in fp32.
LOGITS_PER_CHUNK = 2**24


@overload
def score(model: nn.Module, out: Rollouts, *, return_entropy: Literal[False] = False) -> Tensor: ...
@overload
def score(
    model: nn.Module, out: Rollouts, *, return_entropy: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def score(
    model: nn.Module, out: Rollouts, *, return_entropy: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The ``[b, r]`` logprobs of ``out.responses`` under ``model``, at ``out.temperature``.

    They are fp32, differentiable, and 0 where ``out.response_mask`` is false. Dropout is off. The
    backward pass is the model's own: DDP reduces gradients, and activation checkpointing and
    autocast apply. With ``return_entropy``, a differentiable ``[b, r]`` entropy comes second.
    """
    if not isinstance(out, Rollouts):
        raise TypeError(f"out must be a Rollouts, not {type(out).__name__}")
    shadow = adapt(model, training=True)
    out = out.to(shadow.device)
    _require_fit(shadow, out)
    columns = _through_ddp(model, partial(_score, shadow, out, return_entropy))
    mask = out.response_mask
    padded = [column.new_zeros(mask.shape).masked_scatter(mask, column) for column in columns.T]
    return (padded[0], padded[1]) if return_entropy else padded[0]


def _score(shadow: Adapter, out: Rollouts, with_entropy: bool) -> Tensor:
    """Of each of ``k`` sampled tokens, the logprob and perhaps the entropy: ``[k, 1 or 2]``."""
    real = out.attention_mask
    tokens, positions, lengths = out.tokens[real], out.position_ids[real], real.sum(1).tolist()
    targets = F.pad(out.response_mask, (out.prompt_length, 0))[real].nonzero()[:, 0]
    if not lengths:  # a rank with no rows must still reach every parameter
        tokens, positions, lengths = tokens.new_zeros(1), positions.new_zeros(1), [1]
    batch = Batch(tokens, positions, keep=targets - 1)
    hidden, to_logits = shadow.hidden(batch, partial(_attend_within_rows, lengths))

    def read(hidden: Tensor, sampled: Tensor) -> Tensor:
        logprobs = (to_logits(hidden).float() / out.temperature).log_softmax(-1)
        columns = [logprobs.gather(1, sampled[:, None])[:, 0]]
        if with_entropy:  # the clamp keeps 0 * -inf out
            columns.append(-(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1))
        return torch.stack(columns, dim=1)

    rows = max(1, LOGITS_PER_CHUNK // shadow.vocab_size)
    chunks = zip(hidden.split(rows), tokens[targets].split(rows), strict=True)
    return torch.cat([checkpoint(read, *chunk, use_reentrant=False) for chunk in chunks])


def _attend_within_rows(
    lengths: list[int], spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    rows = zip(*(x.split_with_sizes(lengths, dim=1) for x in (q, k, v)), strict=True)
    return torch.cat([causal_attention(spec, *row) for row in rows])


def _require_fit(shadow: Adapter, out: Rollouts) -> None:
    """The rollouts may come from another model than the one that scores them."""
    outside = out.attention_mask & ((out.tokens < 0) | (out.tokens >= shadow.vocab_size))
    too_long = out.attention_mask.sum(1) > shadow.context
    for rows, problem in (
        (outside.any(1), f"holds an id outside the vocabulary of {shadow.vocab_size} tokens"),
        (too_long, f"is longer than the model's context of {shadow.context}"),
    ):
        if rows.any():
            raise ValueError(f"out: row {int(rows.nonzero()[0])} {problem}")


def _through_ddp(model: nn.Module, run: Callable[[], Tensor]) -> Tensor:
    """``run()``, inside the forward of the model's DDP wrapper, which arms the all-reduce."""
    ddp = next((m for m in wrappers(model) if isinstance(m, DistributedDataParallel)), None)
    if ddp is None:
        return run()
    inner, stand_in = ddp.module, nn.Module()
    # DDP looks at its module's buffers on the way in, to broadcast them.
    stand_in._modules, stand_in._buffers = inner._modules, inner._buffers
    stand_in.forward = lambda _: run()
    try:
        ddp.module = stand_in
        return ddp(None)
    finally:
        ddp.module = inner
