"""What an algorithm such as PPO or GRPO gives the training step."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from rollout.result import Rollouts
from rollout.train.passes import Passes

# Each is indexed by row first. There are always ``advantages [b, r]``, which are 0 on the tokens
# that do not count.
Targets = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """All of a step's samples, before its first update."""

    out: Rollouts
    rewards: Tensor  # [b], after penalties
    reference: Tensor | None  # [b, r], the reference model's logprobs
    teacher: Tensor | None  # [b, r], the teacher's
    epochs: list[list[Tensor]]  # for each epoch, the rows of each of its updates
    passes: Passes  # for an algorithm that runs a model on the batch


@dataclass(frozen=True)
class Loss:
    """Some rows' shares of their minibatch's loss and metrics. The shares add up to the whole."""

    value: Tensor
    logprobs: Tensor  # [b, r], the trainer's
    metrics: dict[str, Tensor]


class Algorithm(Protocol):
    models: dict[str, nn.Module]  # all that it trains, the policy first

    def targets(self, batch: Batch) -> Targets:
        """Compute what the loss needs. It is called once per step, and without gradients."""

    def loss(self, out: Rollouts, targets: Targets, minibatch: Rollouts) -> Loss:
        """Compute the share of ``out``, some rows of ``minibatch``, given those rows' targets.

        A share divides by the minibatch's tokens or rows, so accumulation and sharding are exact.
        """
