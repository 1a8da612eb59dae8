"""PPO: values give each token an advantage, and the KL from a reference is part of its reward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rollout.advantages import gae, token_rewards, whiten
from rollout.algorithms.algorithm import KL_HELP, Algorithm, Batch, Loss, Targets
from rollout.algorithms.importance import ImportanceOptions, importance
from rollout.errors import user_code
from rollout.evaluation import Metrics
from rollout.losses import PPOLoss, clipped_objective, token_mean
from rollout.models import make_shadow
from rollout.result import Rollouts
from rollout.schema import option
from rollout.scoring.score import Scores, head_values, values


@dataclass(kw_only=True)
class PPOOptions(ImportanceOptions):
    kl_coeff: float = option(0.05, at_least=0, help=KL_HELP)
    gamma: float = option(1.0, at_least=0, at_most=1, help="GAE's discount.")
    lmbda: float = option(0.95, at_least=0, at_most=1, help="GAE's lambda.")
    whiten_rewards: bool = option(False, help="Scale the per-token rewards to variance 1.")
    critic_warmup_steps: int = option(
        0, at_least=0, help="For so many first steps, only the value model learns."
    )


def value_head(policy: nn.Module) -> nn.Linear:
    """A layer for the policy's last hidden states, which starts at 0."""
    shadow = make_shadow(policy)
    head = nn.Linear(shadow.hidden_size, 1, device=shadow.device)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    return head


class PPO(Algorithm):
    """``critic`` is a value model or a ``value_head``. ``models`` go to ``Algorithm``."""

    def __init__(
        self,
        policy: nn.Module,
        critic: nn.Module,
        options: PPOOptions,
        loss: Callable[..., Any] | None = None,
        **models: Any,
    ) -> None:
        super().__init__(policy, **models)
        self.models["value"] = self._critic = critic
        self._options, self._loss = options, loss or PPOLoss()

    def targets(self, batch: Batch) -> Targets:
        mask, options = batch.out.response_mask, self._options
        targets = {"is_reweighed": torch.full((len(mask),), batch.is_reweighed)}
        needs_logprobs = options.needs_trainers_logprobs(is_reweighed=batch.is_reweighed)
        if needs_logprobs or batch.reference is not None:
            targets["logprobs"], values = batch.run(self._logprobs_and_values).unbind(2)
        else:
            values = batch.run(self._values)
        kl = torch.zeros_like(values)
        if batch.reference is not None:
            kl = targets["logprobs"] - batch.reference
        rewards = token_rewards(batch.rewards[batch.out.episode_index], options.kl_coeff * kl, mask)
        if options.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True)
        advantages = gae(rewards, values, mask, options.gamma, options.lmbda)
        return targets | {
            "advantages": whiten(advantages, mask),
            "values": values,
            "returns": advantages + values,
            "is_warmup": torch.full((len(mask),), batch.step < options.critic_warmup_steps),
        }

    def describe(self, batch: Batch, targets: Targets) -> Metrics:
        returns, values = (targets[x][batch.out.response_mask] for x in ("returns", "values"))
        spread, error = (x.var(correction=0).item() for x in (returns, returns - values))
        return {"explained_variance": 1 - error / spread if spread else None}

    def loss(self, out: Rollouts, targets: Targets, minibatch: Rollouts) -> Loss:
        forward = self._in_warmup if targets["is_warmup"].any() else self._scores_and_values
        (scores, values), mask = forward(out), out.response_mask
        logprobs, is_reweighed = scores.logprobs, bool(targets["is_reweighed"].any())
        trainers = targets.get("logprobs", logprobs.detach())
        drawn = importance(self._options, out, trainers, is_reweighed=is_reweighed)
        advantages = targets["advantages"] * drawn.weights  # which weighs the policy's loss alone
        with user_code("the loss"):
            loss, policy_loss, value_loss, _, clipped = self._loss(
                drawn.old_logprobs,
                logprobs,
                advantages,
                targets["values"],
                values,
                targets["returns"],
                # Despite their names, these are true on the tokens that count.
                padding_masks=mask,
                value_padding_masks=mask,
            )
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "clip_fraction": clipped}
        ratio = (logprobs.detach() - drawn.old_logprobs).exp()
        per_token = self._clipped_by_side(ratio, advantages) | drawn.metrics
        metrics = {name: token_mean(x.float(), mask) for name, x in per_token.items()} | metrics
        share = int(mask.sum()) / int(minibatch.response_mask.sum())
        return Loss(loss * share, scores, {name: x * share for name, x in metrics.items()})

    def _clipped_by_side(self, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        """The loss gives only their sum, and a user's may not clip at all."""
        epsilon = getattr(self._loss, "epsilon", None)
        if not isinstance(epsilon, int | float):
            return {}
        return clipped_objective(ratio, advantages, epsilon)[1]

    def _values(self, out: Rollouts) -> Tensor:
        if isinstance(self._critic, nn.Linear):
            return head_values(self.policy, self._head, out)
        return values(self._critic, out)

    def _scores_and_values(self, out: Rollouts) -> tuple[Scores, Tensor]:
        """A head shares the policy's forward."""
        scores = self.scores(out, head=self._head if isinstance(self._critic, nn.Linear) else None)
        return scores, values(self._critic, out) if scores.values is None else scores.values

    def _in_warmup(self, out: Rollouts) -> tuple[Scores, Tensor]:
        """The same with no gradients for the policy, so the optimizer leaves it as it is."""
        states = []

        def keep_states(hidden: Tensor) -> Tensor:
            states.append(hidden)
            return hidden[:, 0]

        with torch.no_grad():
            scores = self.scores(out, head=keep_states)
        if not isinstance(self._critic, nn.Linear):
            return scores, values(self._critic, out)
        zeros = torch.zeros_like(scores.logprobs)
        return scores, zeros.masked_scatter(out.response_mask, self._head(torch.cat(states)))

    def _logprobs_and_values(self, out: Rollouts) -> Tensor:
        scores, estimates = self._scores_and_values(out)
        return torch.stack([scores.logprobs, estimates], dim=2)

    def _head(self, hidden: Tensor) -> Tensor:
        return self._critic(hidden.float())[:, 0]
