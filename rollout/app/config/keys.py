"""The config keys that come from the engine's options, and the list of a recipe's keys."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import NoneType
from typing import Any, TypeVar

from omegaconf import MISSING

from rollout.engine.options import EngineOptions, Options
from rollout.errors import BadInput
from rollout.schema import alternatives, declaration_of, help_entry

SchemaT = TypeVar("SchemaT", bound=type)


def with_keys_of(options: Any, only: Collection[str] | None = None) -> Callable[[SchemaT], SchemaT]:
    """A class decorator that gives a config's dataclass a key for each field of ``options``.

    The key has the option's type, default, range and help. ``only`` chooses options by name.
    """

    def decorate(schema: Any) -> Any:
        new_fields = []
        for key, option in _keyed_options(options).items():
            if only is None or option.name in only:
                default = MISSING if option.default is dataclasses.MISSING else option.default
                field = dataclasses.field(default=default, metadata=option.metadata)
                new_fields.append((key, _config_type(option.type), field))
        namespace = {"__module__": schema.__module__, "__doc__": schema.__doc__}
        return dataclasses.make_dataclass(
            schema.__name__, new_fields, bases=(schema,), namespace=namespace, kw_only=True
        )

    return decorate


def option_values(config: Any, options: Any) -> dict[str, Any]:
    """The values of the keys that ``with_keys_of(options)`` made, by the options' names."""
    return {
        option.name: getattr(config, key)
        for key, option in _keyed_options(options).items()
        if hasattr(config, key)
    }


@contextmanager
def naming_config_keys() -> Iterator[None]:
    """The engine's errors name its arguments. Make them name the config's keys instead."""
    try:
        yield
    except BadInput as error:
        error.rename({option.name: key for key, option in _keyed_options(Options).items()})
        error.rename({x.name: f"engine.{x.name}" for x in dataclasses.fields(EngineOptions)})
        error.rename({"sdpa_kernel": "attention_backend"})
        raise


def schema_fields(schema: Any, prefix: str = "") -> dict[str, dataclasses.Field[Any]]:
    """Every key and section of a schema, by its dotted name."""
    found = {}
    for field in dataclasses.fields(schema):
        found[prefix + field.name] = field
        if dataclasses.is_dataclass(field.type):
            found |= schema_fields(field.type, f"{prefix}{field.name}.")
    return found


def schema_defaults(schema: type) -> dict[str, Any]:
    """Each key's default, by its dotted name."""
    fields = schema_fields(schema).items()
    return {key: x.default for key, x in fields if not dataclasses.is_dataclass(x.type)}


def describe_keys(schema: type) -> str:
    """Each key with its default and its help, for ``--help``."""
    entries = []
    for key, field in schema_fields(schema).items():
        if not dataclasses.is_dataclass(field.type):
            default = "required" if field.default == MISSING else field.default
            entries.append(help_entry(f"{key} ({default})", declaration_of(field).help))
    return "\n".join(entries)


def _keyed_options(options: Any) -> dict[str, dataclasses.Field[Any]]:
    """The options that have a config key, by that key."""
    return {
        declaration_of(field).config_key or field.name: field
        for field in dataclasses.fields(options)
        if declaration_of(field).in_config
    }


def _config_type(kind: Any) -> Any:
    """A list stays untyped, or OmegaConf would turn the stop string 007 into "7"."""
    first, *others = alternatives(kind)
    if first not in (int, float, bool, str):
        return Any
    return first | None if NoneType in others else first
