"""The values of the ``grpo`` recipe's key ``algorithm``. Each only sets defaults of other keys."""

from typing import Any

from rollout.app.config.trees import Tree
from rollout.components import COMPONENT

# What the algorithms after GRPO have, unless they say otherwise.
_COMMON: Tree = {
    "advantage": {COMPONENT: "rollout.advantages.grpo"},
    "loss": {COMPONENT: "rollout.losses.clipped"},
    "old_logprobs": "trainer",
}
_CHANGES: dict[str, Tree] = {
    "dr_grpo": {"scale_advantages": False, "loss_normalisation": "constant"},
    "dapo": {"epsilon": 0.2, "epsilon_high": 0.28, "loss_normalisation": "token"},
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


def overridden_defaults(algorithm: str, config: Any) -> list[str]:
    """Such as "epsilon is 0.2 (not 0.0003)", for each default that ``config`` does not keep."""

    def shown(value: Any) -> Any:
        return value[COMPONENT] if isinstance(value, dict) and len(value) == 1 else value

    return [
        f"{key} is {shown(getattr(config, key))} (not {shown(default)})"
        for key, default in ALGORITHMS[algorithm].items()
        if getattr(config, key) != default
    ]
