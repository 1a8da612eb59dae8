"""The sampling filters, which rule tokens out after temperature.

A filter takes ``scores [b, v]`` and its option's value. The scores are the logits over the
temperature, shifted so that each row's best is 0. They are not logprobs: ``log_softmax`` gives
those. It returns the scores with ``-inf`` for the tokens that it rules out, and must keep at least
one.

Some scores may be ``-inf`` already, from an earlier filter, a logits processor or a banned token.
So a mean or a deviation must be taken over the finite scores alone.

To add one, write its function, list it in ``FILTERS``, and declare an option of the same name in
``options.py``. Filters apply in the order of that list, and each sees what the earlier ones kept.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.kernels.sampling import top_p_threshold


def top_k(scores: Tensor, k: int) -> Tensor:
    """Keep the ``k`` best tokens, and any that tie with the last of them."""
    return _keep_from(scores, scores.topk(min(k, scores.shape[1])).values[:, -1:])


def top_p(scores: Tensor, p: float) -> Tensor:
    """Keep the fewest best tokens whose probability reaches ``p``, and any that tie with them."""
    return _keep_from(scores, top_p_threshold(scores, p))


def min_p(scores: Tensor, p: float) -> Tensor:
    """Keep the tokens that are at least ``p`` times as likely as the best."""
    return _keep_from(scores, scores.amax(-1, keepdim=True) + math.log(p))


def _keep_from(scores: Tensor, lowest: Tensor) -> Tensor:
    return scores.masked_fill(scores < lowest, -torch.inf)


class Filter(NamedTuple):
    apply: Callable[[Tensor, Any], Tensor]
    off: Any = None  # the value that keeps every token. None always does


# By the names of their options, in the order in which they apply.
FILTERS = {
    "top_k": Filter(top_k),
    "top_p": Filter(top_p, off=1),
    "min_p": Filter(min_p, off=0),
}
