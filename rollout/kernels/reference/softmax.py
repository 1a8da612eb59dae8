"""The sampler's pass over the scores."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
