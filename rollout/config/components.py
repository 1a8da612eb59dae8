"""Components: the functions and classes that a config names with ``_component_``.

A node is checked before anything loads, and built with errors that name its config key. From
``fit``, ``_component_`` may hold the function or the class itself, or an object that is built.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher
from pathlib import PurePath
from pkgutil import resolve_name
from typing import Any

from rollout.errors import (
    USER_EXCEPTIONS,
    BadInput,
    InputError,
    UnknownKeys,
    UserCodeError,
    summarise,
)
from rollout.usercode import kwargs_name, missing_arguments, named_parameters

COMPONENT = "_component_"
Node = dict[str, Any]  # a config's section: the component's dotted name, and its arguments

# These loggers take **kwargs, and either drop them or hand them to the function named here.
_KWARGS_GO_TO = {"DiskLogger": None, "TensorBoardLogger": None, "WandBLogger": "wandb.init"}
# When a component of these packages raises while it is built, it is refusing the config.
_LIBRARIES = ("rollout", "torch", "torchao", "torchtune", "transformers")


def check(
    key: str,
    node: Node,
    *,
    supplied: Sequence[str] = (),
    recipe_keys: Sequence[str] = (),
    named_only: bool = False,
) -> None:
    """Refuse a component that does not exist, and any argument of it that is unknown or missing.

    Args:
        supplied: The arguments that the recipe gives where the config does not.
        recipe_keys: Keys of the same node that are the recipe's own, to suggest for a typo.
        named_only: Refuse arguments that the component would take only through ``**kwargs``.
    """
    component = resolve(key, node)
    parameters = named_parameters(component)
    known = [*(name for name in parameters if name != "_only"), *recipe_keys]
    takes_any = kwargs_name(component) is not None and not named_only
    if (name := getattr(component, "__name__", "")) in _KWARGS_GO_TO:
        takes_any = False
        if target := _KWARGS_GO_TO[name]:
            known += named_parameters(resolve_name(target))
    if not takes_any:
        takes = f" {name_of(node)} takes {', '.join(known) or 'nothing'}."
        require_known(key, arguments(node), known, takes)
    if missing := missing_arguments(component, given=[*node, *supplied]):
        raise InputError(f"config key {key}.{missing[0]} is missing, and {name_of(node)} needs it")


def require_known(key: str, section: Node, known: Sequence[str], advice: str = "") -> None:
    """Refuse any name in the section that is not ``known``."""
    if unknown := [f"{key}.{name}" for name in section if name not in known]:
        known_keys = [f"{key}.{name}" for name in known]
        raise UnknownKeys({each: unknown_key(each, known_keys) + advice for each in unknown})


def require_numbers(key: str, node: Node) -> None:
    """Refuse text for an argument whose default is a number."""
    for name, parameter in named_parameters(resolve(key, node)).items():
        if type(parameter.default) in (int, float) and isinstance(node.get(name), str):
            raise InputError(f"{key}.{name} must be a number, not {node[name]!r}")


def build(key: str, node: Node, **supplied: Any) -> Any:
    """Call the component. Of ``supplied``, it gets what it takes and the config does not set."""
    component = resolve(key, node)
    taken = {name: value for name, value in supplied.items() if name in named_parameters(component)}
    with blamed(key, node):
        return component(**taken | arguments(node))


@contextmanager
def blamed(key: str, node: Node) -> Iterator[None]:
    """Name this component and its config key in any error."""
    try:
        yield
    except USER_EXCEPTIONS as error:
        label = f"{key} ({name_of(node)})"
        if name_of(node).partition(".")[0] in _LIBRARIES:
            explains_itself = isinstance(error, BadInput | ValueError | TypeError | OSError)
            raise InputError(f"{label}: {error if explains_itself else repr(error)}") from error
        raise UserCodeError(f"{label}: {summarise(error)}") from error


def is_object(value: Any) -> bool:
    """Whether it is more than YAML can hold."""
    return not isinstance(value, str | int | float | list | dict | None)


def is_instance(node: Any) -> bool:
    """Whether the node holds an object that is built already."""
    component = node.get(COMPONENT) if isinstance(node, dict) else None
    return is_object(component) and not (inspect.isroutine(component) or inspect.isclass(component))


def name_of(node: Node) -> str:
    component = node[COMPONENT]
    if is_instance(node):
        return type(component).__name__
    if callable(component):
        return f"{component.__module__}.{component.__qualname__}"
    return str(component)


def resolve(key: str, node: Node) -> Callable[..., Any]:
    """Import what the node names."""
    if not isinstance(node, dict) or COMPONENT not in node:
        raise InputError(f"config key {key} needs a {COMPONENT}: the dotted name of what builds it")
    if is_instance(node):
        return lambda name=None: node[COMPONENT]  # other keys may refer to a model's name
    if callable(node[COMPONENT]):
        return node[COMPONENT]
    name = name_of(node)
    try:
        component = resolve_name(name)
    except USER_EXCEPTIONS as error:  # importing runs any code at all
        if _is_wrong_name(error):
            raise InputError(
                f"{key}.{COMPONENT}: cannot import {name} ({error}). {_naming_advice(key, name)}"
            ) from error
        problem = f"importing {name} raised {summarise(error)}"
        raise UserCodeError(f"{key}.{COMPONENT}: {problem}") from error
    if not callable(component):
        raise InputError(f"{key}.{COMPONENT}: {name} is not a function or a class")
    return component


def arguments(node: Node) -> Node:
    return {name: value for name, value in node.items() if name != COMPONENT}


def by_key(key: str, nodes: Node | list[Node]) -> dict[str, Node]:
    """One node or a list of them, each under the key that errors give it."""
    if isinstance(nodes, list):
        return {f"{key}.{index}": node for index, node in enumerate(nodes)}
    return {key: nodes}


def list_by_key(key: str, nodes: Any, example: str = "my.function") -> dict[str, Any]:
    """The same, for a key that takes only a list or nothing."""
    if not isinstance(nodes, list | None):
        raise InputError(f"{key} must be a list, as in {key}=[{example}]")
    return by_key(key, nodes or [])


def unknown_key(key: str, known: Sequence[str]) -> str:
    """The message for a mistyped or misplaced key, with the nearest known one."""
    best = max(known, key=lambda other: _likeness(key, other), default=None)
    hint = f" Did you mean {best}?" if best and _likeness(key, best) > 0.4 else ""
    return f"unknown config key {key}.{hint}"


def _likeness(key: str, other: str) -> float:
    score = SequenceMatcher(None, key.lower(), other).ratio()
    # The right name in the wrong section.
    names = SequenceMatcher(None, key.rpartition(".")[2].lower(), other.rpartition(".")[2]).ratio()
    if names > 0.8:
        score += names
    # The start of the right name, or some of its words.
    if other.startswith(key) or set(key.split("_")) < set(other.split("_")):
        score += 0.5
    return score


def _naming_advice(key: str, name: str) -> str:
    """verl names a reward by its file, and TRL a reward model by its name on the hub."""
    if name.endswith(".py"):
        path = PurePath(name).with_suffix("")
        module = path.name if path.is_absolute() or ".." in path.parts else ".".join(path.parts)
        return (
            f"Name a function in that file, as in {module}.FUNCTION. Modules are found from the "
            "folder that you run in, and from PYTHONPATH."
        )
    if "/" in name and key.startswith("rewards."):
        return f"For a model, write {{{COMPONENT}: rollout.rewards.classifier, model: {name}}}."
    return (
        "A component is a full dotted Python name, and its arguments go under it, as in "
        f"{key}.name=VALUE."
    )


def _is_wrong_name(error: BaseException) -> bool:
    """Whether an import failed for the name itself, and not in the code of a module."""
    frames = traceback.extract_tb(error.__traceback__)
    ran_a_module = any(frame.name == "<module>" for frame in frames)
    return isinstance(error, ImportError | AttributeError | ValueError) and not ran_a_module
