"""From logits to a token, its logprobs and the entropy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.engine.noise import gumbel
from rollout.engine.options import Options
from rollout.engine.row import Row
from rollout.kernels import HAS_NUMBA, to_device

# Tokens in a block of the vocabulary. Changing it changes the tokens of every seed.
BLOCK = 256


@dataclass(frozen=True)
class Sample:
    token: int
    logprob: float
    sampling_logprob: float
    entropy: float

    @property
    def problem(self) -> str | None:
        if math.isnan(self.entropy):
            return "got NaN or infinite logits from the model; check its weights and dtype"
        if not math.isfinite(self.sampling_logprob):
            return (
                "has no token left to sample: guidance or logits_processors returned NaN or +inf, "
                "or they and min_new_tokens ruled every token out"
            )
        return None


class Distribution:
    """``softmax(scores / temperature)`` over ``[b, v]``, kept as the sum of each block."""

    def __init__(self, scores: Tensor, temperature: float) -> None:
        self.scores, self.temperature = scores, temperature
        self.top = scores.amax(-1, keepdim=True).float()  # [b, 1]
        if HAS_NUMBA and scores.is_cpu:
            from rollout.kernels.cpu.jit.rowwise import block_sums

            self.block_weights, self.moment = block_sums(
                scores.float(), self.top, temperature, BLOCK
            )
        else:
            self.block_weights, self.moment = self.plain_sums()
        self.total = self.block_weights.sum(-1)

    def logprob(self, tokens: Tensor) -> Tensor:
        return self._shift(self.scores.gather(1, tokens[:, None]))[:, 0] - self.total.log()

    def entropy(self) -> Tensor:
        return self.total.log() - self.moment / self.total

    def sample(self, keys: Tensor, positions: Tensor) -> Tensor:
        """Choose a block, then a token in it, each by Gumbel-max.

        That is exact, needs a few hundred random numbers a row in place of ``v``, and, unlike an
        inverse CDF, lets rounding change the token only on a near tie.
        """
        v = self.scores.shape[1]
        noise = gumbel(keys, positions, BLOCK + self.block_weights.shape[1])
        first = (self.block_weights.log() + noise[:, BLOCK:]).argmax(-1) * BLOCK
        tokens = first[:, None] + torch.arange(BLOCK, device=keys.device)
        block = self._shift(self.scores.gather(1, tokens.clamp(max=v - 1)))
        return first + (block + noise[:, :BLOCK]).masked_fill(tokens >= v, -torch.inf).argmax(-1)

    def _shift(self, scores: Tensor) -> Tensor:
        """Log-weights, in fp32: at most 0."""
        return (scores - self.top).div_(self.temperature)

    def plain_sums(self) -> tuple[Tensor, Tensor]:
        """Of the weights in each block, and of each weight times its log."""
        shifted = self._shift(self.scores)
        if spare := -shifted.shape[1] % BLOCK:
            shifted = F.pad(shifted, (0, spare), value=-torch.inf)
        weights = shifted.exp()
        moment = shifted.mul_(weights).nansum(-1)  # 0 * -inf
        return weights.unflatten(1, (-1, BLOCK)).sum(-1), moment


def guide(logits: Tensor, negative: Tensor, scale: float) -> Tensor:
    """``negative + scale * (logits - negative)``, in log-probabilities."""
    prompt, negative = logits.float().log_softmax(-1), negative.float().log_softmax(-1)
    guided = negative + scale * (prompt - negative)
    return guided.masked_fill_(prompt == -torch.inf, -torch.inf)  # its logprob must be finite


def top_k(scores: Tensor, k: int) -> Tensor:
    """Keep the ``k`` best tokens, and any that tie with the last of them."""
    return _keep_from(scores, scores.topk(min(k, scores.shape[1])).values[:, -1:])


def top_p(scores: Tensor, p: float) -> Tensor:
    """Keep the fewest best tokens whose probability reaches ``p``, and any that tie with them."""
    v = scores.shape[1]
    log_total = scores.logsumexp(-1, keepdim=True)
    # A full sort is slow on a CPU, and a few candidates nearly always hold enough.
    k = min(BLOCK, v) if scores.device.type == "cpu" else v
    while True:
        best = scores.topk(k).values
        short = (best - log_total).exp().cumsum(-1) < p
        if k == v or not short[:, -1].any():
            return _keep_from(scores, best.gather(1, short.sum(-1, keepdim=True).clamp(max=k - 1)))
        k = min(8 * k, v)


def min_p(scores: Tensor, p: float) -> Tensor:
    """Keep the tokens that are at least ``p`` times as likely as the best."""
    return _keep_from(scores, scores.amax(-1, keepdim=True) + math.log(p))


def _keep_from(scores: Tensor, lowest: Tensor) -> Tensor:
    return scores.masked_fill(scores < lowest, -torch.inf)


class Sampler:
    """Samples each row's next token. It has no state: a row's noise comes from the row alone."""

    def __init__(
        self, options: Options, stop_tokens: set[int], banned: list[int], device: torch.device
    ) -> None:
        self.options = options
        self.temperature = options.temperature or 1.0  # the one behind ``logprobs``
        self.stop_tokens = torch.tensor(sorted(stop_tokens), dtype=torch.long, device=device)
        self.banned = torch.tensor(banned, dtype=torch.long, device=device)
        self.filters: list[tuple[Callable[[Tensor, Any], Tensor], Any]] = [
            (keep, value)
            for keep, value, off in (
                (top_k, options.top_k, None),
                (top_p, options.top_p, 1),
                (min_p, options.min_p, 0),
            )
            if value not in (None, off) and options.temperature
        ]

    def __call__(
        self, rows: Sequence[Row], logits: Tensor, negative: Tensor | None = None
    ) -> list[Sample]:
        """``logits`` is ``[b, v]``, as are those of the ``negative`` prompts. Both are kept."""
        scale = self.options.guidance_scale
        scores = self._restrict(
            rows, logits if negative is None else guide(logits, negative, scale)
        )
        policy = Distribution(logits, self.temperature)
        if self.options.temperature:
            sampled = self._filter(scores) if scores is not logits or self.filters else policy
            counters = [(row.noise_key, len(row.completion)) for row in rows]
            tokens = sampled.sample(*to_device(counters, logits.device).unbind(1))
            sampling_logprobs = sampled.logprob(tokens)
        else:
            best, tokens = scores.max(-1)
            sampling_logprobs = (best - best).float()  # 0, or NaN if no token was left
        floats = torch.stack([policy.logprob(tokens), sampling_logprobs, policy.entropy()], dim=1)
        # The ids ride with the floats, bit for bit, so that a step reads from the device once.
        host = torch.cat([tokens[:, None].int(), floats.float().view(torch.int32)], dim=1).cpu()
        values = host[:, 1:].view(torch.float32).tolist()
        return [Sample(t, *rest) for t, rest in zip(host[:, 0].tolist(), values, strict=True)]

    def _restrict(self, rows: Sequence[Row], logits: Tensor) -> Tensor:
        """The logits after processors and bans, or the very same tensor if there are none."""
        processors = self.options.logits_processors or ()
        early = [i for i, r in enumerate(rows) if len(r.completion) < self.options.min_new_tokens]
        if not (processors or len(self.banned) or (early and len(self.stop_tokens))):
            return logits
        scores = logits.to(torch.float32, copy=True)
        for index, processor in enumerate(processors):
            scores = processor(rows, scores)
            if not isinstance(scores, Tensor) or scores.shape != logits.shape:
                got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
                raise ValueError(
                    f"logits_processors[{index}] must return a tensor of shape "
                    f"{list(logits.shape)}, and returned {got}"
                )
        if processors:  # what the last one returned may be a tensor that it keeps
            scores = scores.to(torch.float32, copy=True)
        places = to_device(early, scores.device)[:, None], self.stop_tokens
        scores.index_put_(places, scores.new_full((), -torch.inf))
        return scores.index_fill_(1, self.banned, -torch.inf)

    def _filter(self, scores: Tensor) -> Distribution:
        scores = scores.float()
        scores = (scores - scores.amax(-1, keepdim=True)) / self.temperature
        for keep, value in self.filters:
            scores = keep(scores, value)
        return Distribution(scores, 1.0)
