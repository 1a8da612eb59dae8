"""The log-softmax of ``logits / temperature``, in the three forms that we need.

| form | for | what it keeps |
| --- | --- | --- |
| ``log_softmax`` | guidance | every token's logprob |
| ``chosen_logprobs`` | the trainer | a ``Distribution``'s logprobs, with a backward pass |
| ``Distribution`` | the sampler, evaluation | a few sums per row, from which it gives any logprob |

All three subtract the highest logit, and sum in fp32. ``log_softmax`` is at temperature 1.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rollout.kernels.sampling import segment_sums

# The sampler cuts the vocabulary into segments of this many tokens. Changing the number changes
# the tokens that every seed gives.
SEGMENT = 256
# From logits to a copy with -inf for the tokens that are ruled out. Each row may be shifted.
Mask = Callable[[Tensor], Tensor]


def log_softmax(logits: Tensor) -> Tensor:
    """``[b, v]`` in fp32, with no backward pass.

    On a CPU, torch's own adds a row up in order, which rounds more than all the model's layers do.
    """
    logits = logits.detach().float()
    distribution = Distribution(logits, temperature=1.0)
    return (logits - distribution.highest).sub_(distribution.log_total[:, None])


def chosen_logprobs(
    logits: Tensor, tokens: Tensor, temperature: float, entropy: bool, mask: Mask | None = None
) -> Tensor:
    """``[k, 1]``: the differentiable logprobs of ``tokens [k]``. ``entropy`` adds a column."""
    return _ChosenLogprobs.apply(logits, tokens[:, None], temperature, entropy, mask)


class _ChosenLogprobs(torch.autograd.Function):
    """It takes fewer passes over the logits than autograd would, in both directions."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        tokens: Tensor,
        temperature: float,
        entropy: bool,
        mask: Mask | None,
    ) -> Any:
        logits = mask(logits) if mask else logits  # what it rules out has a slope of 0 in any case
        distribution = Distribution(logits, temperature)
        out = distribution.logprobs(tokens[:, 0])[:, None]
        if entropy:
            out = torch.cat([out, distribution.entropy()[:, None]], dim=1)
        ctx.save_for_backward(logits, distribution.highest, distribution.log_total, tokens, out)
        ctx.temperature = temperature
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        """A logprob's slope is ``onehot - p``, and the entropy's is ``-p * (log p + entropy)``."""
        logits, highest, log_total, tokens, out = ctx.saved_tensors
        logprobs = (logits - highest).div_(ctx.temperature).sub_(log_total[:, None])
        grad = grad / ctx.temperature
        factor = -grad[:, :1]
        if out.shape[1] > 1:
            logprobs.clamp_(min=-1e4)  # avoids 0 * -inf
            factor = (logprobs + out[:, 1:]).mul_(-grad[:, 1:]).add_(factor)
        slopes = logprobs.exp_().mul_(factor).scatter_add_(1, tokens, grad[:, :1])
        return slopes, None, None, None, None


class Distribution:
    """``softmax(scores / temperature)`` over ``[b, v]``, from a single pass over the scores.

    A token's weight is ``exp((score - highest score) / temperature)``.
    """

    def __init__(self, scores: Tensor, temperature: float) -> None:
        self.scores, self.temperature = scores, temperature
        self.highest = scores.amax(-1, keepdim=True).float()  # [b, 1]
        # [b, segments], and [b]: the sum of each weight times its log
        self.segment_weights, self._weighted_logs = segment_sums(
            scores, self.highest, temperature, SEGMENT
        )
        self._total = self.segment_weights.sum(-1)
        self.log_total = self._total.log()

    def log_weights(self, tokens: Tensor) -> Tensor:
        """``[b, k]`` in fp32, for ``tokens [b, k]``."""
        return (self.scores.gather(1, tokens) - self.highest).div_(self.temperature)

    def logprobs(self, tokens: Tensor) -> Tensor:
        """``[b]``, for one token per row."""
        return self.log_weights(tokens[:, None])[:, 0] - self.log_total

    def likeliest(self, k: int) -> tuple[Tensor, Tensor]:
        """The ``k`` likeliest tokens and their logprobs, each ``[b, k]``, with the best first."""
        tokens = likeliest_tokens(self.scores, k)
        return tokens, self.log_weights(tokens) - self.log_total[:, None]

    def entropy(self) -> Tensor:
        return self.log_total - self._weighted_logs / self._total


def likeliest_tokens(scores: Tensor, k: int) -> Tensor:
    """``[b, k]``: the tokens with the highest ``scores [b, v]``, the best first."""
    b, v = scores.shape
    segments = v // SEGMENT
    if segments <= k:
        return scores.topk(k).indices
    # They lie in the k segments with the highest maxima, or in the rest at the end.
    maxima = scores[:, : segments * SEGMENT].unflatten(1, (-1, SEGMENT)).amax(-1)
    offsets = torch.arange(SEGMENT, device=maxima.device)
    inside = (maxima.topk(k).indices[..., None] * SEGMENT + offsets).flatten(1)
    rest = torch.arange(segments * SEGMENT, v, device=maxima.device).expand(b, -1)
    candidates = torch.cat([inside, rest], dim=1)
    return candidates.gather(1, scores.gather(1, candidates).topk(k).indices)
