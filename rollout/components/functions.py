"""A function that a config names and that the trainer calls, such as a loss."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout import components, live_objects
from rollout.components import COMPONENT, Node
from rollout.errors import InputError


@dataclass(frozen=True)
class FunctionSource:
    """The component is the function itself, or a class whose instance is."""

    key: str
    node: Node
    offered: Mapping[str, Any]  # top-level keys, of which it gets those that it names
    positional: Sequence[str] = ()  # what the trainer passes at each call, under any name
    keywords: Sequence[str] = ()  # and what it passes by name

    @property
    def component(self) -> Callable[..., Any]:
        component = components.resolve(self.key, self.node)
        return component() if live_objects.is_instance(self.node) else component

    @property
    def is_ours(self) -> bool:
        return self.node[COMPONENT].startswith("rollout.")

    def check(self) -> None:
        supplied = list(self.offered)
        if not inspect.isclass(self.component):
            self._require_takes_inputs(self.component)
            first_names = list(self._parameters())[: len(self.positional)]
            if clashes := [name for name in (*first_names, *self.keywords) if name in self.node]:
                raise InputError(f"{self.key}.{clashes[0]} comes from the trainer, not the config")
            supplied += [*first_names, *self.keywords]
        components.check(self.key, self.node, supplied=supplied)
        components.require_numbers(self.key, self.node)

    def build(self) -> Callable[..., Any]:
        offered = {key: x for key, x in self.offered.items() if key not in self.unused_keys()}
        if not inspect.isclass(self.component):
            return partial(self.component, **offered | components.arguments(self.node))
        function = components.build(self.key, self.node, **offered)
        self._require_takes_inputs(function)
        return function

    def unused_keys(self) -> list[str]:
        """Those of ``offered`` that it does not take, or that its own node sets."""
        already_set = {*self.node, *getattr(self.component, "keywords", ())}  # of a partial
        return [key for key in self.offered if key not in self._parameters() or key in already_set]

    def _parameters(self) -> dict[str, inspect.Parameter]:
        component = self.component
        if not inspect.isclass(component):
            component = components.with_real_signature(component)
        return components.named_parameters(component)

    def _require_takes_inputs(self, function: Callable[..., Any]) -> None:
        try:
            signature = inspect.signature(components.with_real_signature(function))
            signature.bind_partial(*self.positional, **dict.fromkeys(self.keywords))
        except TypeError as error:
            call = ", ".join([*self.positional, *(f"{name}=..." for name in self.keywords)])
            raise InputError(
                f"{self.key}: {self.node[COMPONENT]} is called as f({call}), and does not take that"
            ) from error
