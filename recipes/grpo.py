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
from rollout.app.training.setup import train
from rollout.distributed.groups import Group
from rollout.losses import clipped_policy_loss, kl_estimate, sequence_mean, token_mean
from rollout.schema import option
from rollout.train.algorithm import Loss, Targets
from rollout.train.passes import Passes


@dataclass(kw_only=True)
class Config(TrainConfig):
    recipe = "grpo"

    n: int = option(8, at_least=2, help="Samples per prompt, which are compared with each other.")
    epsilon: float = option(0.2, above=0, help="The ratio is clipped to 1 plus or minus this.")
    scale_advantages: bool = option(True, help="Divide by the group's standard deviation.")
    loss_normalisation: str = option(
        "token",
        choices=("token", "sequence"),
        help="Whether every token of an update counts the same, or every sample.",
    )


@dataclass(kw_only=True)
class GRPO:
    policy: nn.Module
    epsilon: float
    kl_coeff: float
    scale_advantages: bool
    by_token: bool  # whether every token counts the same, or else every sample
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        self.models = {"policy": self.policy}

    def targets(
        self, out: Rollouts, rewards: Tensor, reference: Tensor | None, passes: Passes
    ) -> Targets:
        advantages = group_advantages(rewards, out.prompt_index, scale=self.scale_advantages)
        targets = {"advantages": advantages[:, None]}  # [b, 1], the same for all of a row's tokens
        return targets if reference is None else targets | {"reference": reference}

    def loss(self, out: Rollouts, targets: Targets) -> Loss:
        mean, mask = token_mean if self.by_token else sequence_mean, out.response_mask
        logprobs = score(self.policy, out, batch_invariant=self.batch_invariant)  # [b, r]
        losses, is_clipped = clipped_policy_loss(
            logprobs, out.logprobs, targets["advantages"], self.epsilon
        )
        loss = policy_loss = mean(losses, mask)
        if "reference" in targets:
            loss = loss + self.kl_coeff * mean(kl_estimate(logprobs, targets["reference"]), mask)
        metrics = {"policy_loss": policy_loss, "clip_fraction": mean(is_clipped.float(), mask)}
        return Loss(loss, logprobs, metrics)

    def count(self, out: Rollouts) -> int:
        return int(out.response_mask.sum()) if self.by_token else len(out)


def grpo(cfg: Config, group: Group) -> None:
    """Train a policy with GRPO."""

    def make_algorithm(policy: nn.Module, _: Loader) -> GRPO:
        return GRPO(
            policy=policy,
            epsilon=cfg.epsilon,
            kl_coeff=cfg.kl_coeff,
            scale_advantages=cfg.scale_advantages,
            by_token=cfg.loss_normalisation == "token",
            batch_invariant=cfg.engine.options().batch_invariant,
        )

    train(cfg, make_algorithm, group)


if __name__ == "__main__":
    cli.run(grpo, Config)
