"""``_component_`` nodes: checked before anything loads, and built with errors that name them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher
from pkgutil import resolve_name
from typing import Any

from rollout.errors import located

COMPONENT = "_component_"
Node = dict[str, Any]

# These take **kwargs, and either drop them or hand them to the function named here.
_KWARGS_GO_TO = {"DiskLogger": None, "TensorBoardLogger": None, "WandBLogger": "wandb.init"}


def unknown_key(key: str, known: Sequence[str]) -> ValueError:
    """The error for a mistyped or misplaced key, with the nearest known one."""

    def likeness(other: str) -> float:
        pairs = ((key, other), (key.rpartition(".")[2], other.rpartition(".")[2]))
        whole, last = (SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)
        # The right name in the wrong section, or the start or some words of the right one.
        has_words = set(key.split("_")) < set(other.split("_"))
        return whole + last * (last > 0.8) + (other.startswith(key) or has_words) / 2

    best = max(known, key=likeness, default=None)
    hint = f" Did you mean {best}?" if best and likeness(best) > 0.4 else ""
    return ValueError(f"unknown config key {key}.{hint}")


def check(
    key: str,
    node: Node,
    *,
    supplied: Sequence[str] = (),
    also: Sequence[str] = (),
    named_only: bool = False,
) -> None:
    """Refuse a component that does not exist, and any argument of it that is unknown or missing.

    ``supplied`` are the arguments that the recipe gives where the config does not. ``also`` are
    keys that the recipe takes from the same node, to suggest.
    """
    component = resolve(key, node)
    parameters = _parameters(component)
    known = [*parameters, *also]
    takes_any = inspect.getfullargspec(component).varkw is not None and not named_only
    if (name := getattr(component, "__name__", "")) in _KWARGS_GO_TO:
        target, takes_any = _KWARGS_GO_TO[name], False
        known += _parameters(resolve_name(target)) if target else []
    for argument in node:
        if argument not in (COMPONENT, *known) and not takes_any:
            error = unknown_key(f"{key}.{argument}", [f"{key}.{each}" for each in known])
            raise ValueError(f"{error} {node[COMPONENT]} takes {', '.join(known) or 'nothing'}.")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in (*node, *supplied):
            raise ValueError(f"config key {key}.{name} is missing, and {node[COMPONENT]} needs it")


def require_numbers(key: str, node: Node) -> None:
    """Refuse text for an argument whose default is a number."""
    for name, parameter in _parameters(resolve(key, node)).items():
        if type(parameter.default) in (int, float) and isinstance(node.get(name), str):
            raise ValueError(f"{key}.{name} must be a number, not {node[name]!r}")


def build(key: str, node: Node, **supplied: Any) -> Any:
    """Call the component. Of ``supplied``, it gets what it takes and the config does not set."""
    component = resolve(key, node)
    given = {name: value for name, value in supplied.items() if name in _parameters(component)}
    with blamed(key, node):
        return component(**given | arguments(node))


def arguments(node: Node) -> Node:
    return {name: value for name, value in node.items() if name != COMPONENT}


def listed(key: str, nodes: Node | list[Node]) -> dict[str, Node]:
    """One node or a list of them, by the keys that errors give them."""
    return (
        {f"{key}.{i}": x for i, x in enumerate(nodes)} if isinstance(nodes, list) else {key: nodes}
    )


@contextmanager
def blamed(key: str, node: Node) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it is any code at all
        cause = error if isinstance(error, ValueError | TypeError | OSError) else located(error)
        raise ValueError(f"{key} ({node[COMPONENT]}): {cause}") from error


def resolve(key: str, node: Node) -> Callable[..., Any]:
    if not isinstance(node, dict) or COMPONENT not in node:
        raise ValueError(f"config key {key} needs a {COMPONENT}: the dotted name of what builds it")
    try:
        component = resolve_name(str(node[COMPONENT]))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"{key}.{COMPONENT}: cannot import {node[COMPONENT]} ({error}). A component is a full "
            f"dotted Python name, and its arguments go under it, as in {key}.name=VALUE."
        ) from error
    except Exception as error:  # from the module's own code
        raise ValueError(
            f"{key}.{COMPONENT}: importing {node[COMPONENT]} raised {located(error)}"
        ) from error
    if not callable(component):
        raise ValueError(f"{key}.{COMPONENT}: {node[COMPONENT]} is not a function or a class")
    return component


def _parameters(component: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(component).parameters.values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
