"""PPO: values give each token an advantage, and the KL from a reference is part of its reward.

rollout run ppo --config smollm2/ppo
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from rollout.algorithms.ppo import PPO, PPOOptions, value_head
from rollout.config import cli, components
from rollout.config.building import TrainBuilder
from rollout.config.components import COMPONENT, Node
from rollout.config.keys import inline
from rollout.config.torchtune_keys import TorchtunePPOKeys
from rollout.config.train_config import TrainConfig
from rollout.distributed.ranks import Ranks
from rollout.errors import InputError
from rollout.fitting import Run
from rollout.schema import checked, option
from rollout.trainer.collector import Collector
from rollout.trainer.loop import Trainer

_DEFAULT_LOSS = {COMPONENT: "rollout.losses.PPOLoss"}


@dataclass(kw_only=True)
class Config(TrainConfig):
    recipe = "ppo"
    model_keys: ClassVar = TrainConfig.model_keys | {"value_model": "value_checkpointer"}

    value_model: Node | None = option(
        None, help="The component of a model with one output. By default, a head on the policy."
    )
    value_checkpointer: Node | None = option(None, help="It loads the value model.")
    value_lr: float | None = option(None, at_least=0, help="By default, the optimizer's rate.")
    loss: Node | None = option(
        None,
        help="It is called as torchtune's PPOLoss is. By default, rollout.losses.PPOLoss.",
    )
    ppo: PPOOptions = inline()
    torchtune: TorchtunePPOKeys = inline()

    def check(self) -> None:
        super().check()
        components.check("loss", loss := self.loss or _DEFAULT_LOSS)
        components.require_numbers("loss", loss)
        if components.name_of(loss).endswith(".PPOLoss"):
            for name, value in components.arguments(loss).items():
                checked(f"loss.{name}", value, float, also=(math.inf,))
        if self.value_lr is not None and components.is_instance(self.optimizer):
            raise InputError(
                "value_lr cannot change an optimizer that is built. Give the value model a "
                "parameter group with that rate, and set value_lr=None."
            )

    @property
    def algorithm_options(self) -> PPOOptions:
        return self.ppo


def ppo(cfg: Config, ranks: Ranks) -> Run:
    """Train a policy with PPO."""
    with TrainBuilder(cfg, ranks) as build:
        mix, folder = build.mix(), build.folder()
        rewards = build.rewards(mix.tasks)
        policy, mix = build.policy(mix)
        if source := cfg.models.get("value_model"):
            critic = build.loader.load_reader(source, new_head=True, to_shard=True)
        else:
            critic = value_head(policy)
        algorithm = PPO(
            policy,
            build.trained(critic),
            cfg.ppo,
            components.build("loss", cfg.loss or _DEFAULT_LOSS),
            reference=build.reference(policy),
            batch_invariant=cfg.engine.batch_invariant,
        )
        engine = build.engine(algorithm, mix)
        collector = Collector(engine, mix, rewards, cfg.collecting, build.link)
        value = {} if cfg.value_lr is None else {"lr": cfg.value_lr}
        optimizer = build.optimizer(algorithm, folder, value=value)
        trainer = Trainer(algorithm, collector, optimizer, cfg.training, folder)
        return trainer.run(build.exporter(policy))


if __name__ == "__main__":
    cli.run(ppo, Config)
