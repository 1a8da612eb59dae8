"""From a config's ``environment`` to the callable that the engine takes."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rollout import components
from rollout.components import COMPONENT, Node
from rollout.components.columns import ColumnFunction
from rollout.environments.calling import Turn
from rollout.errors import InputError, InputTypeError

_KEY = "environment"


class Environment(ColumnFunction):
    """``function(turn, ...)``, which may also name ``prompt`` and any of the dataset's columns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__("the environment", function, provided=("turn", "prompt"))

    def for_rows(
        self, prompts: Sequence[Any], columns: Sequence[Mapping[str, Any]]
    ) -> Callable[[Turn], Any]:
        """The engine's ``environment``, for a call on these rows of the dataset."""

        def reply(turn: Turn) -> Any:
            row = {**columns[turn.prompt_index], "prompt": prompts[turn.prompt_index]}
            wanted = {
                name: x for name, x in row.items() if self.takes_all or name in self.parameters
            }
            wanted = copy.deepcopy(wanted)  # it may write to them
            if self.parameters["turn"].kind is inspect.Parameter.KEYWORD_ONLY:
                return self.function(turn=turn, **wanted)
            return self.function(turn, **wanted)

        return reply


def check_environment(node: Node) -> None:
    component = components.resolve(_KEY, node)
    if _is_environment(component):
        if "turn" in node:
            raise InputError(f"{_KEY}.turn is what the policy wrote, and no config key")
        # The dataset may hold any of its arguments, and **columns would swallow a mistyped key.
        supplied = list(components.named_parameters(component))
        components.check(_KEY, node, supplied=supplied, named_only=True)
        return
    missing = components.missing_arguments(component, given=list(node))
    components.check(_KEY, node, supplied=missing)
    if missing:
        raise InputError(
            f"config key {_KEY}.{missing[0]} is missing, and {node[COMPONENT]} needs it. An "
            "environment's first argument is named turn."
        )


def build_environment(node: Node | None) -> Environment | None:
    """The component is the environment itself, or a class or function that builds one."""
    if node is None:
        return None
    component = components.resolve(_KEY, node)
    if _is_environment(component):
        return Environment(partial(component, **components.arguments(node)))
    built = components.build(_KEY, node)
    if not (callable(built) and _is_environment(built)):
        raise InputTypeError(
            f"{_KEY}: {node[COMPONENT]} has no first argument named turn, and does not return a "
            "callable that has"
        )
    return Environment(built)


def _is_environment(component: Callable[..., Any]) -> bool:
    first_argument = next(iter(components.named_parameters(component)), None)
    return first_argument == "turn" and not inspect.isclass(component)
