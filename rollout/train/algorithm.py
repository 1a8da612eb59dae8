"""What an algorithm such as PPO or GRPO gives the training step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from rollout.result import Rollouts
from rollout.train.data_parallel import forward_as_in_updates
from rollout.train.passes import Passes

# Each is indexed by row first. There are always ``advantages [b, r]``, which are 0 on the tokens
# that do not count. With a reference or a teacher there are ``logprobs [b, r]``, the trainer's
# before the first update, unless the step has only one.
Targets = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The samples that a step trains on, before its first update."""

    out: Rollouts
    rewards: Tensor  # [b], after penalties
    reference: Tensor | None  # [b, r], the reference model's logprobs
    teacher: Tensor | None  # [b, r], the teacher's
    epochs: list[list[Tensor]]  # for each epoch, the rows of each of its updates
    passes: Passes

    def run(self, forward: Callable[[Rollouts], Tensor]) -> Tensor:
        """``forward(out)`` in the passes of the first epoch, so that it rounds as they will."""
        return forward_as_in_updates(forward, self.out, self.epochs[0], self.passes)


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
