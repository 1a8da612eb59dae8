"""Components that a run calls: tools, processors, losses, advantages, environments and agents.

Such a component is the function itself, which gets the node's other keys at each call, or a class
that is built from them. A dotted name alone stands for its node.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout.config import components
from rollout.config.components import COMPONENT, Node, name_of
from rollout.errors import InputError, InputTypeError
from rollout.usercode import kwargs_name, missing_arguments, named_parameters, signature

_FIRST_ARGUMENTS = {"environment": "turn", "agent": "episode"}


def as_node(value: Any) -> Any:
    return {COMPONENT: value} if isinstance(value, str) else value


def function(key: str, node: Node | str, **more: Any) -> Callable[..., Any]:
    """What the node names, with the node's arguments and any ``more`` bound to it."""
    component = _named(key, node := as_node(node))
    components.check(key, node, supplied=list(named_parameters(components.resolve(key, node))))
    bound = more | components.arguments(node)
    return partial(component, **bound) if bound else component


def function_or_instance(key: str, node: Node | str, **more: Any) -> Callable[..., Any]:
    """The same, but a class is built from those arguments."""
    if not inspect.isclass(_named(key, node := as_node(node))):
        return function(key, node, **more)
    components.check(key, node, supplied=list(more))
    return components.build(key, node, **more)


def _named(key: str, node: Node) -> Callable[..., Any]:
    return node[COMPONENT] if components.is_instance(node) else components.resolve(key, node)


@dataclass(frozen=True)
class FunctionSource:
    """A loss or an advantage. It is checked at once, and built once the run has its seed."""

    key: str
    node: Node
    offered: Mapping[str, Any]  # top-level keys, of which it gets those that it names
    positional: Sequence[str] = ()  # what the trainer passes at each call, under any name
    keywords: Sequence[str] = ()  # and what it passes by name

    @property
    def component(self) -> Callable[..., Any]:
        return _named(self.key, self.node)

    def check(self, *, takes_columns: bool = False) -> None:
        """With ``takes_columns``, the dataset may hold any other argument of a function."""
        supplied, names = list(self.offered), list(named_parameters(self.component))
        if not inspect.isclass(self.component):
            self._require_takes_inputs(self.component)
            inputs = [*names[: len(self.positional)], *self.keywords]
            if clashes := [name for name in inputs if name in self.node]:
                raise InputError(f"{self.key}.{clashes[0]} comes from the trainer, not the config")
            supplied += names if takes_columns else inputs
        is_swallowed = takes_columns and kwargs_name(self.component) == "columns"
        components.check(self.key, self.node, supplied=supplied, named_only=is_swallowed)
        components.require_numbers(self.key, self.node)

    def build(self) -> Callable[..., Any]:
        offered = {key: x for key, x in self.offered.items() if key not in self.unused_keys()}
        built = function_or_instance(self.key, self.node, **offered)
        self._require_takes_inputs(built)
        return built

    def unused_keys(self) -> list[str]:
        """Those of ``offered`` that it does not take, or that its own node sets."""
        already_set = {*self.node, *getattr(self.component, "keywords", ())}  # of a partial
        taken = named_parameters(self.component).keys() - already_set
        return [key for key in self.offered if key not in taken]

    def _require_takes_inputs(self, called: Callable[..., Any]) -> None:
        try:
            signature(called).bind_partial(*self.positional, **dict.fromkeys(self.keywords))
        except TypeError as error:
            call = ", ".join([*self.positional, *(f"{name}=..." for name in self.keywords)])
            raise InputError(
                f"{self.key}: {name_of(self.node)} is called as f({call}), and does not take that"
            ) from error


def check_player(key: str, node: Node) -> None:
    """``key`` is ``environment`` or ``agent``."""
    component, first = components.resolve(key, node), _FIRST_ARGUMENTS[key]
    if _is_player(component, key):
        if first in node:
            raise InputError(f"{key}.{first} comes from the run, and is no config key")
        # The dataset may hold any of its arguments, and **columns would swallow a mistyped key.
        supplied = list(named_parameters(component))
        components.check(key, node, supplied=supplied, named_only=True)
        return
    missing = missing_arguments(component, given=list(node))
    components.check(key, node, supplied=missing)
    if missing:
        raise InputError(
            f"config key {key}.{missing[0]} is missing, and {name_of(node)} needs it. An "
            f"{key}'s first argument is named {first}."
        )


def build_player(key: str, node: Node | None) -> Callable[..., Any] | None:
    """The component is the environment or the agent, or a class or function that builds it."""
    if node is None:
        return None
    component = components.resolve(key, node)
    if _is_player(component, key):
        return partial(component, **components.arguments(node))
    built = components.build(key, node)
    if not (callable(built) and _is_player(built, key)):
        raise InputTypeError(
            f"{key}: {name_of(node)} has no first argument named {_FIRST_ARGUMENTS[key]}, and does "
            "not return a callable that has"
        )
    return built


def _is_player(component: Callable[..., Any], key: str) -> bool:
    first_argument = next(iter(named_parameters(component)), None)
    return first_argument == _FIRST_ARGUMENTS[key] and not inspect.isclass(component)
