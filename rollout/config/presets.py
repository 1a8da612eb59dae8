"""The values of the ``grpo`` recipe's key ``algorithm``. Each only sets defaults of other keys."""

from typing import Any

from rollout.config.components import COMPONENT
from rollout.config.trees import Tree

# What these two keys mean when they are null.
FUNCTIONS: Tree = {
    "advantage": {COMPONENT: "rollout.advantages.grpo"},
    "loss": {COMPONENT: "rollout.losses.clipped"},
}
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


def overridden_defaults(algorithm: str, values: Tree, schema_defaults: Tree) -> list[str]:
    """Such as "epsilon is 0.2 (not 0.0003)", for each key of any algorithm that ``values`` changes.

    A config that was saved for one algorithm has all of that one's values, whatever it names now.
    """

    def shown(value: Any) -> Any:
        return value[COMPONENT] if isinstance(value, dict) and len(value) == 1 else value

    defaults = schema_defaults | FUNCTIONS | ALGORITHMS[algorithm]
    keys = dict.fromkeys(key for each in ALGORITHMS.values() for key in each)
    return [
        f"{key} is {shown(values[key])} (not {shown(defaults[key])})"
        for key in keys
        if values[key] != defaults[key]
    ]
