"""The sampler's passes over the scores, and its random numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor

# The constants of SplitMix64, as signed 64-bit numbers.
STEP = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_FIRST_CANDIDATES = 256


def segment_sums(
    scores: Tensor, highest: Tensor, temperature: float, segment: int
) -> tuple[Tensor, Tensor]:
    """Two sums of the weights ``exp((scores [b, v] - highest [b, 1]) / temperature)``, in fp32.

    Returns the sum over each ``segment`` tokens ``[b, segments]``, and the sum of each weight times
    its log ``[b]``, from which the entropy follows.
    """
    log_weights = (scores - highest).div_(temperature)
    if padding := -log_weights.shape[1] % segment:
        log_weights = F.pad(log_weights, (0, padding), value=-torch.inf)
    weights = log_weights.exp()
    weighted_logs = log_weights.mul_(weights).nansum(-1)  # 0 * -inf counts as 0
    return weights.unflatten(1, (-1, segment)).sum(-1), weighted_logs


def top_p_threshold(scores: Tensor, p: float) -> Tensor:
    """``[b, 1]``: the lowest score among the fewest best tokens whose probability reaches ``p``."""
    v = scores.shape[1]
    log_total = scores.logsumexp(-1, keepdim=True)
    # A full sort is slow, and a few candidates nearly always hold enough.
    k = min(_FIRST_CANDIDATES, v)
    while True:
        best = scores.topk(k).values
        is_short = (best - log_total).exp().cumsum(-1) < p
        if k == v or not is_short[:, -1].any():
            return best.gather(1, is_short.sum(-1, keepdim=True).clamp(max=k - 1))
        k = min(8 * k, v)


def top_count_threshold(scores: Tensor, counts: Tensor) -> Tensor:
    """``[b, 1]``: the lowest of each row's ``counts [b]`` best scores."""
    return scores.topk(int(counts.max())).values.gather(1, counts[:, None] - 1)


def uniform(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """``[b, count]`` numbers between 0 and 1, which are a hash of each row's key and position."""
    streams = _mix(keys + positions * STEP)
    bits = _mix(streams[:, None] + torch.arange(1, count + 1, device=keys.device) * STEP)
    return ((_shift(bits, 11).float() + 0.5) * 2.0**-53).clamp_(max=1 - 2.0**-24)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * MULTIPLIERS[0]
    x = (x ^ _shift(x, 27)) * MULTIPLIERS[1]
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """A logical right shift: ``>>`` on int64 copies the sign."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
