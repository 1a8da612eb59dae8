"""Keeps the caller's gradient mode, whenever an exception comes."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def keeping_grad_mode(function: Callable[P, T]) -> Callable[P, T]:
    """A Ctrl-C that lands as ``function`` leaves a ``no_grad`` would leave gradients off."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        was_enabled = torch.is_grad_enabled()
        try:
            return function(*arguments, **keywords)
        except BaseException:
            torch.set_grad_enabled(was_enabled)
            raise

    return call
