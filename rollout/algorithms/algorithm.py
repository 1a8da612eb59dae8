"""What an algorithm such as PPO or GRPO gives the training step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rollout.algorithms.reference import Frozen
from rollout.result import Rollouts
from rollout.scoring.passes import Passes, Scorer
from rollout.scoring.score import Scores, replayed_scores

KL_HELP = "The weight of the KL from the reference. At 0, no reference is loaded."
LOGGED = "logged/"  # before a metric's name that the user's code chose. It goes if the name is free
# Each is indexed by row first. There are always ``advantages [b, r]``, which are 0 on the tokens
# that do not count. With a reference or a teacher there are ``logprobs [b, r]``, the trainer's
# before the first update, unless the step has only one. ``is_reweighed [b]`` is the batch's.
Targets = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The ``e`` episodes that a step trains on, and their ``b`` rows, before its first update."""

    out: Rollouts  # its ``episode_index`` counts these episodes
    rewards: Tensor  # [e], after penalties
    groups: Tensor  # [e], the same for the episodes of one prompt
    reference: Tensor | None  # [b, r], the reference model's logprobs
    teacher: Tensor | None  # [b, r], the teacher's
    epochs: list[list[Tensor]]  # for each epoch, the rows of each of its updates
    passes: Passes
    is_reweighed: bool = False  # by penalties, processors or guidance

    def run(self, forward: Scorer) -> Tensor:
        """``forward(out)`` in the passes of the first epoch, so that it rounds as they will."""
        return self.passes.run_as_in_updates(forward, self.out, self.epochs[0])


@dataclass(frozen=True)
class Loss:
    """Some rows' shares of their minibatch's loss and metrics. The shares add up to the whole."""

    value: Tensor
    scores: Scores
    metrics: dict[str, Tensor]


class Algorithm(ABC):
    def __init__(
        self,
        policy: nn.Module,
        *,
        reference: Frozen | None = None,
        teacher: Frozen | None = None,
        batch_invariant: bool = False,
    ) -> None:
        self.policy, self.reference, self.teacher = policy, reference, teacher
        self.models = {"policy": policy}  # all that it trains
        self.batch_invariant = batch_invariant

    def scores(self, out: Rollouts, **wanted: Any) -> Scores:
        """The policy's, with whatever ``out`` has kept replayed."""
        return replayed_scores(self.policy, out, batch_invariant=self.batch_invariant, **wanted)

    def score(self, out: Rollouts) -> Tensor:
        return self.scores(out).logprobs

    @abstractmethod
    def targets(self, batch: Batch) -> Targets:
        """Compute what the loss needs. It is called once per step, and without gradients."""

    @abstractmethod
    def loss(self, out: Rollouts, targets: Targets, minibatch: Rollouts) -> Loss:
        """Compute the share of ``out``, some rows of ``minibatch``, given those rows' targets.

        A share divides by the minibatch's tokens or episodes, so any split of the rows is exact.
        """
