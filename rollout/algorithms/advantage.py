"""Calls the function that turns a step's rewards into advantages, which may be the user's."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rollout.algorithms.algorithm import Batch
from rollout.errors import InputError, user_code
from rollout.usercode.columns import ColumnFunction

_FROM_THE_RUN = ("rewards", "groups", "rewards_by_name", "parts")


class Advantage(ColumnFunction):
    """Beside ``rewards`` and ``groups``, the function gets what it names, and any ``**columns``."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__("the advantage", function, _FROM_THE_RUN)
        self.provided = [name for name in _FROM_THE_RUN if name in self.parameters]

    def takes(self, name: str) -> bool:
        return name in self.parameters or self.kwargs_name == "columns"

    def __call__(self, batch: Batch) -> Tensor:
        rewards, rows = batch.rewards, [example.columns for example in batch.examples]
        names = filter(self.takes, dict.fromkeys(name for row in rows for name in row))
        arguments: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
        if "rewards_by_name" in self.parameters:
            arguments["rewards_by_name"] = dict(batch.rewards_by_name)
        if "parts" in self.parameters:
            arguments["parts"] = [example.part_name for example in batch.examples]
        arguments = copy.deepcopy(arguments | {"rewards": rewards, "groups": batch.groups})
        with user_code(self.label):
            advantages = self.function(**arguments)
        require_tensor(self.label, advantages, rewards, "one number per sample")
        if not advantages.isfinite().all():
            raise InputError(
                f"the advantage is not finite for the rewards {rewards.tolist()!r:.300}. If it "
                "divides by their spread, remember that a group's rewards may be equal."
            )
        return advantages.to(rewards)


def require_tensor(label: str, value: Any, like: Tensor, meaning: str) -> None:
    if not isinstance(value, Tensor) or value.shape != like.shape:
        found = list(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(
            f"{label} must return a tensor of shape {list(like.shape)}, with {meaning}, and "
            f"returned {found}"
        )
