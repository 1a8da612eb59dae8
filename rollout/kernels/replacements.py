"""The forwards that tuning has replaced in a shadow."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Replacements:
    """A tuned module is the shadow's own module with another ``forward``.

    It keeps its type, its weights and its place, so the model's code runs as it is written.
    """

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []

    def add(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        module.forward = forward
        self._modules.append(module)

    def undo(self) -> None:
        """Give the modules their own forwards back, which frees any copies of their weights."""
        while self._modules:
            vars(self._modules.pop()).pop("forward", None)  # a module may have been tuned twice
