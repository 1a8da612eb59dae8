"""PPO's two sources of values: a model of its own, or a head on the policy."""

from typing import Protocol

from torch import Tensor, nn

from rollout.models import make_shadow
from rollout.result import Rollouts
from rollout.train.scoring import head_values, score, score_with_head, values


class Critic(Protocol):
    module: nn.Module  # what it trains beside the policy

    def values(self, out: Rollouts) -> Tensor:
        """``[b, r]``, the value before each token."""

    def logprobs_and_values(self, out: Rollouts) -> tuple[Tensor, Tensor]:
        """The policy's logprobs and the values, both ``[b, r]`` and with gradients."""


class ValueModel:
    def __init__(
        self, policy: nn.Module, model: nn.Module, *, batch_invariant: bool = False
    ) -> None:
        self.policy, self.module, self._batch_invariant = policy, model, batch_invariant

    def values(self, out: Rollouts) -> Tensor:
        return values(self.module, out)

    def logprobs_and_values(self, out: Rollouts) -> tuple[Tensor, Tensor]:
        return score(self.policy, out, batch_invariant=self._batch_invariant), self.values(out)


class ValueHead:
    """A linear layer on the policy's last hidden states, which starts at 0."""

    def __init__(self, policy: nn.Module, *, batch_invariant: bool = False) -> None:
        shadow = make_shadow(policy)
        self.policy, self._batch_invariant = policy, batch_invariant
        self.module: nn.Module = nn.Linear(shadow.hidden_size, 1, device=shadow.device)
        for weight in self.module.parameters():
            nn.init.zeros_(weight)

    def values(self, out: Rollouts) -> Tensor:
        return head_values(self.policy, self._values_from, out)

    def logprobs_and_values(self, out: Rollouts) -> tuple[Tensor, Tensor]:
        return score_with_head(
            self.policy, self._values_from, out, batch_invariant=self._batch_invariant
        )

    def _values_from(self, hidden: Tensor) -> Tensor:
        return self.module(hidden.float())[:, 0]
