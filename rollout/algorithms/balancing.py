"""The loss that spreads tokens evenly over experts (Fedus et al., 2021), as transformers has it.

It is the number of experts, times the sum of each one's share of the choices times its mean
probability. Both are means over all the layers and tokens of a minibatch. So if that takes several
passes, a forward without gradients counts the choices first.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollout.algorithms.algorithm import Algorithm, Loss, Targets
from rollout.distributed.ranks import sum_over_ranks
from rollout.errors import InputError
from rollout.result import Rollouts
from rollout.scoring.passes import Passes
from rollout.scoring.score import Routing, head_values, noting_routing


def balancing_weight(policy: Any) -> float:
    config = policy.config.get_text_config() if hasattr(policy, "config") else None
    is_asked_for = getattr(config, "output_router_logits", False)
    return getattr(config, "router_aux_loss_coef", 0) if is_asked_for else 0


class BalancedLoss:
    """The algorithm's ``loss`` with this one added."""

    def __init__(self, inner: Algorithm, passes: Passes) -> None:
        policy: Any = inner.policy
        self._inner, self._passes, self._weight = inner, passes, balancing_weight(policy)
        self._top_k: int = getattr(policy.config.get_text_config(), "num_experts_per_tok", 0)
        if not self._top_k:
            raise InputError(
                "policy_model asks for a balancing loss, and its config has no "
                "num_experts_per_tok. Set its output_router_logits to false."
            )
        self._counted: tuple[Rollouts, Tensor] | None = None  # a minibatch, and its choices

    def __call__(self, out: Rollouts, targets: Targets, minibatch: Rollouts) -> Loss:
        is_whole = self._passes.ranks.size == 1 and len(out) == len(minibatch)
        choices = None if is_whole else self._choices_of(minibatch)
        with noting_routing() as routings:
            loss = self._inner.loss(out, targets, minibatch)
        if choices is None:
            choices = self._choices(routings)
        probabilities = sum(x.counts @ x.logits.float().softmax(-1) for x in routings)
        tokens = choices.sum() / self._top_k  # of all layers
        share = len(choices) * (choices / tokens * probabilities / tokens).sum()
        metrics = loss.metrics | {"balancing_loss": share}
        return replace(loss, value=loss.value + self._weight * share, metrics=metrics)

    @torch.no_grad()
    def _choices_of(self, minibatch: Rollouts) -> Tensor:
        if self._counted is None or self._counted[0] is not minibatch:
            own = []
            for rows in self._passes.for_update(minibatch, torch.arange(len(minibatch))):
                with noting_routing() as routings:
                    head_values(self._inner.policy, lambda hidden: hidden[:, 0], minibatch[rows])
                own.append(self._choices(routings))
            self._counted = minibatch, sum_over_ranks(torch.stack(own).sum(0), self._passes.ranks)
        return self._counted[1]

    def _choices(self, routings: Sequence[Routing]) -> Tensor:
        """``[experts]``, how often each is among a token's likeliest."""
        by_layer = []
        for logits, counts in routings:
            chosen = logits.topk(self._top_k).indices
            is_chosen = torch.zeros_like(logits, dtype=torch.float32).scatter_(1, chosen, 1)
            by_layer.append(counts @ is_chosen)
        return torch.stack(by_layer).sum(0)
