"""From the config's ``environment`` to a function that can be called."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from rollout import components
from rollout.components import COMPONENT, Node
from rollout.environments.transcript import Environment

_KEY = "environment"


def check(node: Node) -> None:
    if COMPONENT in node and _takes_turn(component := components.resolve(_KEY, node)):
        if "turn" in node:
            raise ValueError(f"{_KEY}.turn is what the policy wrote, and no config key")
        # The dataset may hold any of its arguments, and **columns would swallow a mistyped key.
        supplied = list(inspect.signature(component).parameters)
        components.check(_KEY, node, supplied=supplied, named_only=True)
        return
    try:
        components.check(_KEY, node)
    except ValueError as error:
        hint = " An environment's first argument is named turn." * ("is missing" in str(error))
        raise ValueError(f"{error}{'.' * bool(hint)}{hint}") from error


def build(node: Node | None) -> Environment | None:
    if node is None:
        return None
    if _takes_turn(function := components.resolve(_KEY, node)):
        return Environment(partial(function, **components.arguments(node)))
    if not (callable(function := components.build(_KEY, node)) and _takes_turn(function)):
        raise TypeError(
            f"{_KEY}: {node[COMPONENT]} has no first argument named turn, and does not return a "
            "callable that has"
        )
    return Environment(function)


def _takes_turn(component: Callable[..., Any]) -> bool:
    """Anything else builds an environment."""
    first = next(iter(inspect.signature(component).parameters), None)
    return first == "turn" and not inspect.isclass(component)
