"""Calling the user's functions: rewards, environments, tools and losses.

This file reads their signatures. ``columns`` fills their arguments from a dataset's row,
``background`` runs them beside the main thread, and ``deadlines`` limits their time.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rollout.errors import InputError


def without_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, partial):
        function = function.func
    return function


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Its parameters, without ``*args`` and ``**kwargs``."""
    parameters = signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def kwargs_name(function: Callable[..., Any]) -> str | None:
    """The name of its ``**`` parameter, if it has one."""
    parameters = signature(function).parameters.values()
    return next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)


def missing_arguments(function: Callable[..., Any], given: Sequence[str]) -> list[str]:
    parameters = named_parameters(function).values()
    return [p.name for p in parameters if p.default is p.empty and p.name not in given]


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """That of an ``nn.Module`` says nothing, so an object's ``forward`` counts."""
    called = function if inspect.isclass(function) else getattr(function, "forward", function)
    try:
        return inspect.signature(called)
    except ValueError as error:  # some built-in functions and classes have none
        raise InputError(f"{function!r} cannot be a component: {error}") from error
