"""PPO: values give each token an advantage, and the KL from a reference is part of its reward.

rollout run ppo --config smollm2/ppo
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rollout import Rollouts, components
from rollout.advantages import gae, token_rewards, whiten
from rollout.app import cli
from rollout.app.config.training import KL_HELP, TrainConfig
from rollout.app.loading import Loader
from rollout.app.training.setup import train
from rollout.components import COMPONENT, Node
from rollout.components.models import ModelSource
from rollout.distributed.groups import Group
from rollout.errors import InputError, user_code
from rollout.fitting import Run
from rollout.losses import clipped_objective, token_mean
from rollout.schema import checked, option
from rollout.train.algorithm import Batch, Loss, Targets
from rollout.train.critics import Critic, ValueHead, ValueModel

DEFAULT_LOSS = {COMPONENT: "torchtune.rlhf.loss.PPOLoss", "epsilon": 0.2}


@dataclass(kw_only=True)
class Config(TrainConfig):
    recipe = "ppo"

    value_model: dict[str, Any] | None = option(
        None, help="The component of a model with one output. By default, a head on the policy."
    )
    reward_and_value_model: dict[str, Any] | None = option(
        None, help="As in torchtune: one component that builds both of these models."
    )
    value_checkpointer: dict[str, Any] | None = option(None, help="It loads the value model.")
    reward_checkpointer: dict[str, Any] | None = option(None, help="It loads that reward model.")
    value_lr: float | None = option(None, at_least=0, help="By default, the optimizer's rate.")

    kl_coeff: float = option(0.05, at_least=0, help=KL_HELP)
    gamma: float = option(1.0, at_least=0, at_most=1, help="GAE's discount.")
    lmbda: float = option(0.95, at_least=0, at_most=1, help="GAE's lambda.")
    whiten_rewards: bool = option(False, help="Scale the per-token rewards to variance 1.")
    loss: dict[str, Any] | None = option(
        None, help="A component that is called as torchtune's PPOLoss, the default, is."
    )

    def check(self) -> None:
        if self.reward_checkpointer and not self.reward_and_value_model:
            raise InputError("reward_checkpointer needs a reward_and_value_model")
        if self.reward_and_value_model:
            node, checkpointer = self.reward_and_value_model, self.reward_checkpointer
            ModelSource("reward_and_value_model", node, checkpointer, "reward_checkpointer").check()
        if source := self.value_source():
            source.check()
        elif self.value_checkpointer:
            raise InputError("value_checkpointer needs a value_model or a reward_and_value_model")
        super().check()
        components.check("loss", self.loss or DEFAULT_LOSS)
        components.require_numbers("loss", self.loss or DEFAULT_LOSS)
        if self.loss and self.loss[COMPONENT] == DEFAULT_LOSS[COMPONENT]:
            for name, value in components.arguments(self.loss).items():
                checked(f"loss.{name}", value, float, also=(math.inf,))

    def value_source(self) -> ModelSource | None:
        """The value model, or ``None`` for a head on the policy."""
        for key in ("value_model", "reward_and_value_model"):
            if node := getattr(self, key):
                return ModelSource(key, node, self.value_checkpointer, "value_checkpointer")
        return None

    def reward_nodes(self) -> dict[str, Any]:
        if not self.reward_and_value_model:
            return super().reward_nodes()
        node = {
            COMPONENT: "rollout.rewards.reward_model",
            "model": self.reward_and_value_model,
            "checkpointer": self.reward_checkpointer,
            "batch_size": self.forward_batch_size,
        }
        return {"reward_and_value_model": node, **super().reward_nodes()}

    def group_options(self) -> dict[str, Node]:
        return {} if self.value_lr is None else {"value": {"lr": self.value_lr}}


@dataclass(kw_only=True)
class PPO:
    policy: nn.Module
    critic: Critic
    loss_function: Callable[..., Any]
    kl_coeff: float
    gamma: float
    lmbda: float
    whiten_rewards: bool

    def __post_init__(self) -> None:
        self.models = {"policy": self.policy, "value": self.critic.module}

    def targets(self, batch: Batch) -> Targets:
        mask = batch.out.response_mask
        if batch.reference is None:
            targets, values = {}, batch.run(self.critic.values)
            kl = torch.zeros_like(values)
        else:
            both = batch.run(lambda out: torch.stack(self.critic.logprobs_and_values(out), dim=2))
            targets, values = {"logprobs": both[..., 0]}, both[..., 1]
            kl = targets["logprobs"] - batch.reference
        rewards = token_rewards(batch.rewards, self.kl_coeff * kl, mask)  # [b, r]
        if self.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True)
        advantages = gae(rewards, values, mask, self.gamma, self.lmbda)
        return targets | {
            "advantages": whiten(advantages, mask),
            "values": values,
            "returns": advantages + values,
        }

    def loss(self, out: Rollouts, targets: Targets, minibatch: Rollouts) -> Loss:
        logprobs, values = self.critic.logprobs_and_values(out)
        with user_code("the loss"):
            loss, policy_loss, value_loss, _, clipped = self.loss_function(
                out.logprobs,
                logprobs,
                targets["advantages"],
                targets["values"],
                values,
                targets["returns"],
                # Despite their names, these are true on the tokens that count.
                padding_masks=out.response_mask,
                value_padding_masks=out.response_mask,
            )
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "clip_fraction": clipped}
        metrics = self._clipped_by_side(out, logprobs.detach(), targets["advantages"]) | metrics
        share = int(out.response_mask.sum()) / int(minibatch.response_mask.sum())
        return Loss(loss * share, logprobs, {name: x * share for name, x in metrics.items()})

    def _clipped_by_side(
        self, out: Rollouts, logprobs: Tensor, advantages: Tensor
    ) -> dict[str, Tensor]:
        """torchtune's loss gives only their sum. Another loss may not clip at all."""
        epsilon = getattr(self.loss_function, "epsilon", None)
        if not isinstance(epsilon, int | float):
            return {}
        _, is_clipped = clipped_objective((logprobs - out.logprobs).exp(), advantages, epsilon)
        return {name: token_mean(x.float(), out.response_mask) for name, x in is_clipped.items()}


def ppo(cfg: Config, group: Group) -> Run:
    """Train a policy with PPO."""

    def make_algorithm(policy: nn.Module, loader: Loader) -> PPO:
        critic: Critic
        invariant = cfg.engine.options().batch_invariant
        if source := cfg.value_source():
            critic = ValueModel(policy, loader.load_value_model(source), batch_invariant=invariant)
        else:
            critic = ValueHead(policy, batch_invariant=invariant)
        return PPO(
            policy=policy,
            critic=critic,
            loss_function=components.build("loss", cfg.loss or DEFAULT_LOSS),
            kl_coeff=cfg.kl_coeff,
            gamma=cfg.gamma,
            lmbda=cfg.lmbda,
            whiten_rewards=cfg.whiten_rewards,
        )

    return train(cfg, make_algorithm, group)


if __name__ == "__main__":
    cli.run(ppo, Config)
