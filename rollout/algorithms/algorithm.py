"""What an algorithm such as PPO or GRPO gives the training step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rollout.algorithms.reference import Frozen
from rollout.data.examples import Example
from rollout.evaluation import Metrics
from rollout.result import Rollouts
from rollout.scoring.passes import Passes, Scorer
from rollout.scoring.score import Scores, replayed_scores

KL_HELP = "The weight of the KL from the reference. At 0, no reference is loaded."
LOGGED = "logged/"  # before a metric's name that the user's code chose. It goes if the name is free
# Each is indexed by row first. There are always ``advantages [b, r]``, which are 0 on the tokens
# that do not count. With a reference or a teacher there are ``logprobs [b, r]``, the trainer's
# before the first update, unless the step has only one. ``is_reweighed [b]`` is the batch's. There
# may be ``is_needed [b]``, which is false on the rows that cannot change the gradient.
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
    step: int = 0  # the steps done
    is_reweighed: bool = False  # by penalties, processors or guidance
    examples: Sequence[Example] = ()  # [e]
    rewards_by_name: Mapping[str, Tensor] = field(default_factory=dict)  # [e], NaN without one

    def run(self, forward: Scorer, targets: Targets | None = None) -> Tensor:
        """``forward(out)`` in the passes of the first epoch, so that it rounds as they will.

        It is 0 on the rows that an update with these ``targets`` leaves out.
        """
        updates = [rows_to_run(self.out, targets or {}, rows) for rows in self.epochs[0]]
        return self.passes.run_as_in_updates(forward, self.out, updates)


def rows_to_run(out: Rollouts, targets: Targets, rows: Tensor) -> Tensor:
    """Those of a minibatch's ``rows`` that need a forward and a backward pass."""
    if "is_needed" not in targets:
        return rows
    # An optimizer moves a weight whose gradient is 0, and skips one that has none. So one row
    # always runs, and one with an image if there is any, as only that reaches a tower.
    is_needed = targets["is_needed"].cpu()[rows]
    ranks = [
        (bool(out.images[x]), y) for x, y in zip(rows.tolist(), is_needed.tolist(), strict=True)
    ]
    is_needed[ranks.index(max(ranks))] = True
    return rows[is_needed]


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

    def describe(self, batch: Batch, targets: Targets) -> Metrics:
        """Metrics of a whole step."""
        return {}

    @abstractmethod
    def targets(self, batch: Batch) -> Targets:
        """Compute what the loss needs. It is called once per step, and without gradients."""

    @abstractmethod
    def loss(self, out: Rollouts, targets: Targets, minibatch: Rollouts) -> Loss:
        """Compute the share of ``out``, some rows of ``minibatch``, given those rows' targets.

        A share divides by the minibatch's tokens or episodes, so any split of the rows is exact.
        """
