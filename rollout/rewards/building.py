"""From the config's ``rewards`` to functions that can be called."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from rollout import components
from rollout.app import loading
from rollout.components import COMPONENT, Node
from rollout.rewards.calling import CONVERSATIONS, ID_ARGUMENTS, Reward

_OWN_KEYS = ("name", "weight")


def check(nodes: Mapping[str, Any]) -> None:
    if not nodes:
        raise ValueError("rewards is empty. Give one, as in rewards=[{_component_: my.function}]")
    names: set[str] = set()
    for key, node in nodes.items():
        component, supplied = components.resolve(key, node), ["device"]
        weight = node.get("weight", 1)
        if type(weight) not in (int, float) or not math.isfinite(weight):
            raise ValueError(f"{key}.weight must be a number, not {weight!r}")
        if (name := _name(node)) in names:
            raise ValueError(f"two rewards are named {name}, so set {key}.name")
        names.add(name)
        parameters = inspect.signature(component).parameters
        if is_reward := _is_reward(component):  # the dataset may hold any of its arguments
            supplied = list(parameters)
        elif inspect.isfunction(component) and {"prompts", "completion"} & set(parameters):
            raise ValueError(f"{key}: {node[COMPONENT]} must take an argument named completions")
        # A reward's **kwargs are for columns, and would swallow a mistyped key.
        components.check(
            key, _arguments(node), supplied=supplied, also=_OWN_KEYS, named_only=is_reward
        )
        if _has_model(node):
            checkpointer = node.get("checkpointer")
            loading.check_model(f"{key}.model", node["model"], checkpointer, f"{key}.checkpointer")


def build(
    nodes: Mapping[str, Node],
    load: Callable[[str, Node, Node | None], nn.Module],
    *,
    has_turns: bool,
    **supplied: Any,
) -> list[Reward]:
    rewards = []
    for key, node in nodes.items():
        function, arguments = components.resolve(key, node), _arguments(node)
        if _has_model(node):
            arguments["model"] = load(f"{key}.model", node["model"], node.get("checkpointer"))
        if _is_reward(function):
            del arguments[COMPONENT]
            function = partial(function, **arguments) if arguments else function
        elif not callable(function := components.build(key, arguments, **supplied)):
            raise TypeError(f"{key}: {node[COMPONENT]} is no reward, and does not return one")
        rewards.append(Reward(_name(node), node.get("weight", 1), function, has_turns=has_turns))
    return rewards


def _is_reward(component: Callable[..., Any]) -> bool:
    """Anything else builds one."""
    parameters = inspect.signature(component).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    reads_samples = takes_all or bool(
        {"completions", CONVERSATIONS, *ID_ARGUMENTS} & set(parameters)
    )
    return reads_samples and not inspect.isclass(component)


def _name(node: Node) -> str:
    return str(node.get("name") or str(node[COMPONENT]).replace(":", ".").rpartition(".")[2])


def _has_model(node: Node) -> bool:
    return isinstance(node.get("model"), dict)


def _arguments(node: Node) -> Node:
    ours = (*_OWN_KEYS, "checkpointer") if _has_model(node) else _OWN_KEYS
    return {key: value for key, value in node.items() if key not in ours}
