"""What a ratio starts from, and the weight that makes up for how a token was really drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from rollout.errors import OptionError
from rollout.result import Rollouts
from rollout.schema import Checked, checked, option


def _check_range(name: str, value: Any) -> list[float]:
    limits = checked(name, value, Sequence[float], at_least=0, also=(math.inf,))
    if len(limits) != 2 or not limits[0] < 1 < limits[1]:
        raise OptionError(
            name, f"must be [low, high] on either side of 1, as in [0.5, 2]: {limits}"
        )
    return limits


@dataclass(kw_only=True)
class ImportanceOptions(Checked):
    old_logprobs: str = option(
        "sampler",
        choices=("sampler", "trainer"),
        help="What the ratio starts from. trainer makes it start at 1, and weighs each token's "
        "loss by the trainer's probability over the sampler's.",
    )
    importance_cap: float = option(2.0, at_least=1, also=(math.inf,), help="That weight's limit.")
    importance_mask: Sequence[float] | None = option(
        None,
        check=_check_range,
        help="[low, high]. Leave out a token whose weight would lie outside, and cap none.",
    )

    def keys_without_effect(self, *, is_reweighed: bool) -> list[str]:
        is_capped = (is_reweighed or self.old_logprobs == "trainer") and not self.importance_mask
        is_set = self.importance_cap != ImportanceOptions.importance_cap
        return ["importance_cap"] * (is_set and not is_capped)

    def needs_trainers_logprobs(self, *, is_reweighed: bool) -> bool:
        return is_reweighed or self.old_logprobs == "trainer" or self.importance_mask is not None


class Importance(NamedTuple):
    """Each is ``[b, r]``."""

    old_logprobs: Tensor
    weights: Tensor | float  # of the tokens' losses
    metrics: dict[str, Tensor]


def importance(
    options: ImportanceOptions, out: Rollouts, trainers: Tensor, *, is_reweighed: bool
) -> Importance:
    """``trainers`` are the logprobs before the step's first update, with any mask.

    Penalties, processors and guidance *reweigh* the tokens. No mask can follow them, so then the
    sampler's logprobs are not the policy's, and only the trainer's can start the ratio.
    """
    ratio = (trainers - out.sampling_logprobs).exp()
    starts_at_1 = is_reweighed or options.old_logprobs == "trainer"
    samplers = out.logprobs if out.sampling_mask is None else out.sampling_logprobs
    old_logprobs = trainers if starts_at_1 else samplers
    if options.importance_mask is None:
        weights = ratio.clamp(max=options.importance_cap) if starts_at_1 else 1.0
        return Importance(old_logprobs, weights, {})
    low, high = options.importance_mask
    is_outside = (ratio < low) | (ratio > high)
    weights = ratio.masked_fill(is_outside, 0) if starts_at_1 else ~is_outside
    return Importance(old_logprobs, weights, {"importance_masked": is_outside.float()})
