"""GRPO: each prompt's samples are judged against each other, so there is no value model.

tune run rollout/recipes/grpo --config smollm2/grpo
"""

from dataclasses import dataclass

from torch import Tensor, nn

from rollout import Rollouts, score
from rollout.advantages import group_advantages
from rollout.app import cli
from rollout.app.config.training import TrainConfig
from rollout.app.loading import Loader
from rollout.app.training.loop import train
from rollout.losses import clipped_policy_loss, kl_estimate, sequence_mean, token_mean
from rollout.train.step import Loss, Targets

MEANS = {"token": token_mean, "sequence": sequence_mean}


@dataclass(kw_only=True)
class Config(TrainConfig):
    recipe = "grpo"

    n: int = 8
    epsilon: float = 0.2
    scale_advantages: bool = True
    loss_normalisation: str = "token"

    def check(self) -> None:
        super().check()
        self.require("epsilon", 0, above=True)
        if self.n < 2:
            raise ValueError("n must be at least 2, as GRPO compares a prompt's samples")
        if self.loss_normalisation not in MEANS:
            raise ValueError(
                f"loss_normalisation must be token or sequence, not {self.loss_normalisation!r}"
            )


class GRPO:
    def __init__(self, cfg: Config, policy: nn.Module, loader: Loader) -> None:
        self.cfg, self.policy, self.models = cfg, policy, {"policy": policy}
        self.mean = MEANS[cfg.loss_normalisation]

    def targets(self, out: Rollouts, rewards: Tensor, reference: Tensor | None) -> Targets:
        advantages = group_advantages(rewards, out.prompt_index, scale=self.cfg.scale_advantages)
        targets = {"advantages": advantages[:, None]}  # [b, 1], the same for all of a row's tokens
        return targets if reference is None else targets | {"reference": reference}

    def loss(self, out: Rollouts, targets: Targets) -> Loss:
        cfg, mask = self.cfg, out.response_mask
        logprobs = score(self.policy, out)  # [b, r]
        losses, clipped = clipped_policy_loss(
            logprobs, out.logprobs, targets["advantages"], cfg.epsilon
        )
        loss = policy_loss = self.mean(losses, mask)
        if "reference" in targets:
            loss = loss + cfg.kl_coeff * self.mean(
                kl_estimate(logprobs, targets["reference"]), mask
            )
        metrics = {"policy_loss": policy_loss, "clip_fraction": self.mean(clipped.float(), mask)}
        return Loss(loss, logprobs, metrics)

    def count(self, out: Rollouts) -> int:
        return int(out.response_mask.sum()) if self.mean is token_mean else len(out)


def grpo(cfg: Config) -> None:
    """Train a policy with GRPO."""
    train(cfg, GRPO)


if __name__ == "__main__":
    cli.run(grpo, Config)
