"""What an algorithm such as PPO or GRPO gives the training step."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from rollout.result import Rollouts
from rollout.train.passes import Passes

Targets = dict[str, Tensor]  # such as advantages and returns, each indexed by row first


@dataclass(frozen=True)
class Loss:
    value: Tensor  # a mean over ``Algorithm.count`` tokens or rows
    logprobs: Tensor  # [b, r], the trainer's
    metrics: dict[str, Tensor]  # means over the same tokens or rows


class Algorithm(Protocol):
    models: dict[str, nn.Module]  # all that it trains, the policy first

    def targets(
        self, out: Rollouts, rewards: Tensor, reference: Tensor | None, passes: Passes
    ) -> Targets:
        """Compute what the loss needs, from ``rewards [b]`` and ``reference`` logprobs ``[b, r]``.

        It is called once per step, on the whole batch and without gradients. ``passes`` is for
        ``forward_in_passes``, if it runs a model.
        """

    def loss(self, out: Rollouts, targets: Targets) -> Loss:
        """Compute the loss of some of the batch's rows, given the targets of those rows."""

    def count(self, out: Rollouts) -> int:
        """The number of tokens or rows that the loss averages over.

        The step weighs each part of a minibatch by it, so accumulation and sharding are exact.
        """
