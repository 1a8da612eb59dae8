"""How an option is declared and checked. The API's arguments and the config's keys both use it.

An option is a field of a dataclass. Its annotation is its type, and ``option`` gives the rest::

    top_p: float | None = option(None, above=0, at_most=1, help="Keep the fewest tokens that ...")
"""

import dataclasses
import inspect
import sys
import textwrap
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass
from difflib import get_close_matches
from itertools import islice
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from rollout.errors import InputTypeError, OptionError, OptionTypeError

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

MAX_LIST_LENGTH = 10**7  # of an option's value


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """All that is declared about an option beside its type and its default."""

    help: str = ""
    # The range of a number, or of each number in a list.
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    also: tuple[float, ...] = ()  # values that are allowed outside the range
    choices: tuple[str | int, ...] = ()
    # A check that replaces the one by type. It takes the name and the value, and returns the value.
    check: Callable[[str, Any], Any] | None = None
    # For the engine's options: whether configs get a key from it, and that key if its name differs.
    in_config: bool = True
    config_key: str | None = None


def option(default: Any = MISSING, *, help: str, **declaration: Any) -> Any:
    """Declare a dataclass field as an option. The keywords are the fields of ``Declaration``."""
    metadata = {"declaration": Declaration(help=help, **declaration)}
    return dataclasses.field(default=default, metadata=metadata)


def declaration_of(field: dataclasses.Field[Any]) -> Declaration:
    return field.metadata.get("declaration", Declaration())


class Checked:
    """The base of a dataclass of options. NumPy and tensor values become Python's."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is not None or field.default is not None:  # a default of None needs no check
                setattr(self, name, _checked(name, value, field.type, declaration_of(field)))


def checked(name: str, value: Any, kind: Any, **declaration: Any) -> Any:
    """Check one value that is no dataclass field, as ``option(**declaration)`` would."""
    return _checked(name, value, kind, Declaration(**declaration))


def from_arguments(schema: type[T], arguments: Mapping[str, Any]) -> T:
    """``schema(**arguments)``, with an error that names an unknown or a missing argument."""
    parameters = inspect.signature(schema).parameters
    problems = []
    for name in arguments:
        if name not in parameters:
            longer = [known for known in parameters if known.startswith(f"{name}_")]
            nearest = longer or get_close_matches(name, parameters, n=1)
            hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
            problems.append(f"unexpected keyword argument {name!r}.{hint}")
    if problems:
        raise InputTypeError("\n".join(problems))
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise OptionTypeError(name, "is required")
    return schema(**arguments)


def accepts(schema: Any, *, and_others: bool = False) -> Callable[[Function], Function]:
    """Show the fields of ``schema`` in a function's signature and docstring.

    They stand for its ``**options``, which stays in the signature only with ``and_others``. The
    docstring must end with its ``Args`` section.
    """

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *own, others = signature.parameters.values()
        declared = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(schema).parameters.values()
        ]
        parameters = [*own, *declared, others] if and_others else [*own, *declared]
        function.__signature__ = signature.replace(parameters=parameters)
        entries = [
            help_entry(field.name, declaration_of(field).help)
            for field in dataclasses.fields(schema)
        ]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", *entries])
        return function

    return decorate


def help_entry(name: str, text: str) -> str:
    return textwrap.fill(f"{name}: {text}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8)


def as_python(value: Any) -> Any:
    """A NumPy or tensor value as a Python number or list, and any other as it is."""
    return value.tolist() if hasattr(value, "tolist") and not callable(value) else value


def is_nested_deeper(value: Any, limit: int) -> bool:
    """Whether lists and dicts lie more than ``limit`` levels deep. It does not recurse."""
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, list | tuple | dict)]
        if not containers:
            return False
        level = [
            x for item in containers for x in (item.values() if isinstance(item, dict) else item)
        ]
    return True


def alternatives(kind: Any) -> list[Any]:
    """The types that the annotation ``kind`` allows."""
    return list(get_args(kind)) if get_origin(kind) in (Union, UnionType) else [kind]


def _checked(name: str, value: Any, kind: Any, declared: Declaration) -> Any:
    """The first type of a union is the value's. ``int | Sequence[int]`` allows one per prompt."""
    kinds = alternatives(kind)
    if value is None and NoneType in kinds:
        return None
    if declared.check is not None:
        return declared.check(name, value)
    if declared.choices:
        if value not in declared.choices:
            listed = ", ".join(map(str, declared.choices))
            raise OptionError(name, f"must be one of {listed}, not {value!r}")
        return value
    if Any in kinds:
        return value
    value = as_python(value)
    may_be_per_prompt = any(get_origin(each) is abc.Sequence for each in kinds[1:])
    if may_be_per_prompt and _is_list(value) and not isinstance(value, abc.Set):
        return [
            _checked_as(name, each, kinds[0], declared, f"of prompt {index} ")
            for index, each in enumerate(_entries(name, value))
        ]
    return _checked_as(name, value, kinds[0], declared)


def _checked_as(name: str, value: Any, kind: Any, declared: Declaration, part: str = "") -> Any:
    """Check a value against one type. ``part`` says which entry of a list it is."""
    value, origin = as_python(value), get_origin(kind)
    if origin is abc.Sequence:
        if not _is_list(value):
            raise OptionTypeError(name, f"must be a list, such as [{value!r}]")
        (entry_kind,) = get_args(kind)
        return [
            _checked_as(name, entry, entry_kind, declared, f"(entry {index}) ")
            for index, entry in enumerate(_entries(name, value))
        ]
    if kind is bool and not isinstance(value, bool):
        raise OptionTypeError(name, f"{part}must be True or False, not {value!r}")
    if origin is abc.Callable and not callable(value):
        raise OptionTypeError(name, f"{part}must be a callable, not {value!r}")
    if kind not in (int, float):
        return value
    base, expected = (Integral, "an integer") if kind is int else (Real, "a number")
    if isinstance(value, bool) or not isinstance(value, base):
        raise OptionTypeError(name, f"{part}must be {expected}, not {value!r}")
    if problem := _range_problem(value, kind, declared):
        raise OptionError(name, f"{part}must be {problem}, not {value}")
    return kind(value)


def _range_problem(value: Any, kind: type, declared: Declaration) -> str | None:
    """What ``value`` has to be, if it is outside the declared range."""
    if value in declared.also:
        return None
    if kind is float and not abs(value) <= sys.float_info.max:  # NaN fails every comparison
        return "a finite number"
    limits: dict[str, bool] = {}
    if declared.at_least is not None:
        limits[f"at least {_shown(declared.at_least)}"] = value >= declared.at_least
    if declared.above is not None:
        limits[f"above {_shown(declared.above)}"] = value > declared.above
    if declared.at_most is not None:
        limits[f"at most {_shown(declared.at_most)}"] = value <= declared.at_most
    if all(limits.values()):
        return None
    exceptions = "".join(f", or {each:g}" for each in declared.also)
    return " and ".join(limits) + exceptions


def _shown(limit: float) -> str:
    return str(limit) if isinstance(limit, int) else f"{limit:g}"


def _entries(name: str, value: Iterable[Any]) -> list[Any]:
    """A range or an iterator may stand for more entries than memory can hold."""
    is_known_too_long = isinstance(value, range) and bool(value[MAX_LIST_LENGTH:])
    entries = [] if is_known_too_long else list(islice(value, MAX_LIST_LENGTH + 1))
    if is_known_too_long or len(entries) > MAX_LIST_LENGTH:
        raise OptionError(name, f"has more than {MAX_LIST_LENGTH:,} entries")
    return entries


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)
