"""PPO: values give each token an advantage, and the KL from a reference is part of its reward.

tune run rollout/recipes/ppo --config smollm2/ppo
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rollout import Rollouts, components
from rollout.advantages import gae, token_rewards, whiten
from rollout.app import cli
from rollout.app.config.training import TrainConfig
from rollout.app.loading import Loader, check_model
from rollout.app.training.loop import train
from rollout.components import COMPONENT, Node
from rollout.train.critics import Critic, ValueHead, ValueModel
from rollout.train.step import Loss, Targets, in_batches

DEFAULT_LOSS = {COMPONENT: "torchtune.rlhf.loss.PPOLoss", "epsilon": 0.2}


@dataclass(kw_only=True)
class Config(TrainConfig):
    recipe = "ppo"

    value_model: dict[str, Any] | None = None  # without one, a head on the policy
    reward_and_value_model: dict[str, Any] | None = None
    value_checkpointer: dict[str, Any] | None = None
    reward_checkpointer: dict[str, Any] | None = None
    value_lr: float | None = None

    kl_coeff: float = 0.05
    gamma: float = 1.0
    lmbda: float = 0.95
    whiten_rewards: bool = False
    loss: dict[str, Any] | None = None

    def check(self) -> None:
        both = self.reward_and_value_model
        if self.reward_checkpointer and not both:
            raise ValueError("reward_checkpointer needs a reward_and_value_model")
        if self.value_checkpointer and not (both or self.value_model):
            raise ValueError("value_checkpointer needs a value_model or a reward_and_value_model")
        if both:
            check_model(
                "reward_and_value_model", both, self.reward_checkpointer, "reward_checkpointer"
            )
        if node := getattr(self, self.value_key):
            check_model(self.value_key, node, self.value_checkpointer, "value_checkpointer")
        super().check()
        self.require("gamma", 0, 1)
        self.require("lmbda", 0, 1)
        self.require("value_lr", 0)
        components.check("loss", self.loss or DEFAULT_LOSS)
        components.require_numbers("loss", self.loss or DEFAULT_LOSS)

    @property
    def value_key(self) -> str:
        return "value_model" if self.value_model else "reward_and_value_model"

    def reward_nodes(self) -> dict[str, Any]:
        if not self.reward_and_value_model:
            return super().reward_nodes()
        node: Node = {
            COMPONENT: "rollout.rewards.reward_model",
            "model": self.reward_and_value_model,
        }
        node |= {"checkpointer": self.reward_checkpointer, "batch_size": self.forward_batch_size}
        return {"reward_and_value_model": node, **super().reward_nodes()}

    def group_options(self) -> dict[str, Node]:
        return {} if self.value_lr is None else {"value": {"lr": self.value_lr}}


class PPO:
    def __init__(self, cfg: Config, policy: nn.Module, loader: Loader) -> None:
        self.critic: Critic
        if node := getattr(cfg, cfg.value_key):
            model = loader.load_scalar(cfg.value_key, node, cfg.value_checkpointer, new_head=True)
            self.critic = ValueModel(policy, model)
        else:
            self.critic = ValueHead(policy)
        self.cfg, self.models = cfg, {"policy": policy, "value": self.critic.module}
        self.loss_function = components.build("loss", cfg.loss or DEFAULT_LOSS)

    def targets(self, out: Rollouts, rewards: Tensor, reference: Tensor | None) -> Targets:
        cfg, mask = self.cfg, out.response_mask
        kl = torch.zeros_like(out.logprobs) if reference is None else out.logprobs - reference
        rewards = token_rewards(rewards, cfg.kl_coeff * kl, mask)  # [b, r]
        if cfg.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True)
        values = in_batches(self.critic.values, out, cfg.forward_batch_size)  # [b, r]
        advantages = gae(rewards, values, mask, cfg.gamma, cfg.lmbda)
        return {
            "advantages": whiten(advantages, mask),
            "values": values,
            "returns": advantages + values,
        }

    def loss(self, out: Rollouts, targets: Targets) -> Loss:
        logprobs, values = self.critic.logprobs_and_values(out)
        loss, policy_loss, value_loss, _, clipped = self.loss_function(
            out.logprobs,
            logprobs,
            targets["advantages"],
            targets["values"],
            values,
            targets["returns"],
            padding_masks=out.response_mask,  # despite their names, true on the tokens that count
            value_padding_masks=out.response_mask,
        )
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "clip_fraction": clipped}
        return Loss(loss, logprobs, metrics)

    def count(self, out: Rollouts) -> int:
        return int(out.response_mask.sum())


def ppo(cfg: Config) -> None:
    """Train a policy with PPO."""
    train(cfg, PPO)


if __name__ == "__main__":
    cli.run(ppo, Config)
