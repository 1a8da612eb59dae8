"""GRPO and its relatives. A prompt's samples are judged against each other, with no value model.

rollout run grpo --config smollm2/grpo algorithm=gspo
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from rollout import losses
from rollout.algorithms.advantage import Advantage
from rollout.algorithms.grpo import GRPO, GRPOOptions
from rollout.config import cli
from rollout.config.building import TrainBuilder
from rollout.config.components import COMPONENT, Node, name_of
from rollout.config.functions import FunctionSource
from rollout.config.keys import defaults_of, inline
from rollout.config.train_config import TrainConfig
from rollout.config.trees import Tree
from rollout.data.examples import match_columns
from rollout.distributed.ranks import Ranks
from rollout.errors import InputError, OptionError
from rollout.fitting import Run
from rollout.schema import option
from rollout.trainer.collector import Collector
from rollout.trainer.loop import Trainer

# What these two keys mean when they are null.
FUNCTIONS: Tree = {
    "advantage": {COMPONENT: "rollout.advantages.grpo"},
    "loss": {COMPONENT: "rollout.losses.clipped"},
}
# Each value of the key algorithm only sets defaults of other keys.
# What the algorithms after GRPO have, unless they say otherwise.
_COMMON: Tree = FUNCTIONS | {"old_logprobs": "trainer"}
_CHANGES: dict[str, Tree] = {
    "dr_grpo": {"scale_advantages": False, "loss_normalisation": "constant"},
    "dapo": {
        "epsilon": 0.2,
        "epsilon_high": 0.28,
        "loss_normalisation": "token",
        "dynamic_sampling": True,
    },
    "gspo": {
        "loss": {COMPONENT: "rollout.losses.gspo"},
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
        "loss_normalisation": "sequence",
    },
    "cispo": {"loss": {COMPONENT: "rollout.losses.cispo"}, "loss_normalisation": "token"},
    "rloo": {"advantage": {COMPONENT: "rollout.advantages.rloo"}, "loss_normalisation": "sequence"},
    "reinforce_pp": {
        "advantage": {COMPONENT: "rollout.advantages.reinforce_pp"},
        "loss_normalisation": "token",
    },
}
ALGORITHMS: dict[str, Tree] = {"grpo": {}} | {x: _COMMON | _CHANGES[x] for x in _CHANGES}


@dataclass(kw_only=True)
class Config(TrainConfig):
    recipe = "grpo"
    model_keys: ClassVar = TrainConfig.model_keys | {"teacher_model": "teacher_checkpointer"}
    defaults: ClassVar = {"n": 8}

    algorithm: str = option(
        "grpo",
        choices=tuple(ALGORITHMS),
        help=f"It sets the defaults of other keys: {', '.join(ALGORITHMS)}.",
    )
    advantage: Node | None = option(
        None, help="A function from rewards to advantages. By default, rollout.advantages.grpo."
    )
    scale_advantages: bool = option(True, help="Divide by the group's standard deviation.")

    loss: Node | None = option(
        None, help="A function that gives each token's loss. By default, rollout.losses.clipped."
    )
    epsilon: float = option(0.2, above=0, help="The ratio is clipped to 1 plus or minus this.")
    epsilon_high: float | None = option(None, above=0, help="It replaces epsilon above 1.")
    cispo_cap: float = option(5.0, at_least=1, help="The most that CISPO weighs a token by.")
    teacher_model: Node | None = option(
        None, help="The component of a model to distil. It needs the policy's tokenizer."
    )
    teacher_checkpointer: Node | None = option(None, help="It loads that model.")
    grpo: GRPOOptions = inline()

    @classmethod
    def defaults_for(cls, written: Any) -> Tree:
        # An old token's ratio then starts at 1, and is not clipped before it has had any effect.
        for_old_tokens = {"old_logprobs": "trainer"} if written["partial_rollouts"] else {}
        return for_old_tokens | ALGORITHMS.get(str(written["algorithm"]), {})

    @classmethod
    def implied_keys(cls, written: Tree) -> Tree:
        defaults = defaults_of(cls)
        defaults |= cls.defaults_for(defaults | written)
        return {key: defaults[key] for each in ALGORITHMS.values() for key in each}

    def check(self) -> None:
        super().check()
        # A loss or an advantage gets those of these keys that it names as arguments.
        offered = {key: getattr(self, key) for key in ("epsilon", "epsilon_high", "cispo_cap")}
        self.loss_source = FunctionSource(
            "loss", self.loss or FUNCTIONS["loss"], offered, ["batch"]
        )
        node = self.advantage or FUNCTIONS["advantage"]
        offered = {"scale_advantages": self.scale_advantages}
        self.advantage_source = FunctionSource(
            "advantage", node, offered, (), ["rewards", "groups"]
        )
        self.loss_source.check()
        self.advantage_source.check(takes_columns=True)
        is_ours = name_of(node).startswith("rollout.")
        if self.sampling.n < 2 and is_ours and any(part.has_rewards for part in self.parts):
            raise OptionError("n", "must be at least 2, as a prompt's samples are compared")
        if self.epsilon_high and self.loss_source.component is losses.cispo:
            raise InputError("epsilon_high has no effect on CISPO. Its cap is cispo_cap.")

    @property
    def algorithm_options(self) -> GRPOOptions:
        return self.grpo

    def keys_without_effect(self) -> list[str]:
        unused = [*self.loss_source.unused_keys(), *self.advantage_source.unused_keys()]
        unused += ["teacher_coeff"] * (self.teacher_model is None)
        return super().keys_without_effect() + unused

    def notices(self) -> list[str]:
        def shown(value: Any) -> Any:
            return value[COMPONENT] if isinstance(value, dict) and len(value) == 1 else value

        values = self.saved_form | {x: self.saved_form[x] or FUNCTIONS[x] for x in FUNCTIONS}
        defaults = self.implied_keys(self.saved_form)
        defaults |= {x: defaults[x] or FUNCTIONS[x] for x in FUNCTIONS}
        changed = [key for key in defaults if values[key] != defaults[key]]
        overridden = [f"{x} is {shown(values[x])} (not {shown(defaults[x])})" for x in changed]
        notice = f"The config overrides defaults of {self.algorithm}: {', '.join(overridden)}"
        return super().notices() + [notice] * bool(overridden)


def grpo(cfg: Config, ranks: Ranks) -> Run:
    """Train a policy with GRPO, one of its relatives, or a loss of your own."""
    with TrainBuilder(cfg, ranks) as build:
        mix, folder = build.mix(), build.folder()
        rewards = build.rewards(mix.tasks)
        advantage = cfg.advantage_source.build()
        match_columns(mix.examples, [Advantage(advantage)])
        policy, mix = build.policy(mix)
        algorithm = GRPO(
            policy,
            cfg.grpo,
            cfg.max_new_tokens,
            advantage,
            cfg.loss_source.build(),
            reference=build.reference(policy),
            teacher=build.frozen("teacher_model"),
            batch_invariant=cfg.engine.batch_invariant,
        )
        engine = build.engine(algorithm, mix)
        collector = Collector(engine, mix, rewards, cfg.collecting, build.link)
        optimizer = build.optimizer(algorithm, folder)
        trainer = Trainer(algorithm, collector, optimizer, cfg.training, folder)
        return trainer.run(build.exporter(policy))


if __name__ == "__main__":
    cli.run(grpo, Config)
