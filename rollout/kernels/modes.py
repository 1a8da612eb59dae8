"""The modes that torch keeps for a thread: autocast, the default dtype and gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype to which autocast would cast ``x`` for a product, or else its own."""
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return x.dtype


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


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
