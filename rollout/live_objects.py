"""Objects from ``rollout.fit``'s caller, which stand where a config names a component or a file.

A config holds only text, so each gets a name such as ``live:rewards.0.my_reward``. The name is the
same in every run, so that a resumed run finds its config unchanged.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from rollout.errors import InputError

PREFIX = "live:"
_objects: ContextVar[Mapping[str, Any]] = ContextVar("live objects")


@dataclass(frozen=True, eq=False)
class Instance:
    """A component that gives an object which is built already."""

    value: Any

    def __call__(self, name: str | None = None) -> Any:
        """A model's ``name`` is in its node only for other keys to refer to."""
        return self.value


@contextmanager
def providing(objects: Mapping[str, Any]) -> Iterator[None]:
    token = _objects.set(objects)
    try:
        yield
    finally:
        _objects.reset(token)


def name_for(key: str, value: Any) -> str:
    is_named = inspect.isroutine(value) or inspect.isclass(value)
    return f"{PREFIX}{key}.{(value if is_named else type(value)).__name__}"


def is_name(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def find(key: str, name: str) -> Any:
    objects = _objects.get({})
    if name not in objects:
        raise InputError(
            f"{key} was a Python object that rollout.fit was given, and a config cannot hold "
            f"one. Set {key} again."
        )
    return objects[name]


def is_instance(node: Any) -> bool:
    """Whether ``node`` stands for an object that is built already."""
    name = node.get("_component_") if isinstance(node, dict) else None
    return is_name(name) and isinstance(_objects.get({}).get(str(name)), Instance)
