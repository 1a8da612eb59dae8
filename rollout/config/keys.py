"""A recipe's keys. Each is an option that some object of the run declares.

A config is a dataclass. A field that is itself a dataclass of options is a section, such as
``engine``. If it is ``inline``, its keys stand beside the others, as ``temperature`` does. Either
way the object that declares them gets them whole.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import NoneType
from typing import Any, NamedTuple, TypeVar

from omegaconf import MISSING, BooleanNode, FloatNode, IntegerNode, StringNode

from rollout.config.components import Node
from rollout.config.trees import Tree
from rollout.data.dataset import DatasetOptions
from rollout.engine.options import EngineOptions, Options
from rollout.errors import BadInput
from rollout.files import local_path, read_text
from rollout.schema import alternatives, declaration_of

T = TypeVar("T")

DATASET_KEYS = [field.name for field in dataclasses.fields(DatasetOptions)]
_PART = re.compile(r"(?:eval\.)?datasets\.[^.]+(?:\.|$)")
# A list stays untyped, or OmegaConf would turn the stop string 007 into "7".
_NODES: dict[Any, Any] = {int: IntegerNode, float: FloatNode, bool: BooleanNode, str: StringNode}


class Key(NamedTuple):
    types: list[Any]
    default: Any
    help: str

    @property
    def is_component(self) -> bool:
        return Node in self.types


def inline() -> Any:
    return dataclasses.field(metadata={"inline": True})


def keys_of(schema: Any, prefix: str = "") -> dict[str, Key]:
    """Every key, by its dotted name. A schema's ``defaults`` replace those that are declared."""
    keys: dict[str, Key] = {}
    for name, field in _fields(schema).items():
        if dataclasses.is_dataclass(field.type):
            section = "" if "inline" in field.metadata else f"{name}."
            keys |= keys_of(field.type, prefix + section)
        else:
            default = MISSING if field.default is dataclasses.MISSING else field.default
            keys[prefix + name] = Key(alternatives(field.type), default, declaration_of(field).help)
    defaults = getattr(schema, "defaults", {})
    return keys | {name: keys[name]._replace(default=x) for name, x in defaults.items()}


def defaults_of(schema: type) -> Tree:
    return {name: key.default for name, key in keys_of(schema).items()}


def typed_defaults(schema: type) -> Tree:
    """For OmegaConf, which then converts whatever is merged into them to each key's type."""
    tree: Tree = {}
    for name, (types, default, _) in keys_of(schema).items():
        section, _, last = name.rpartition(".")
        if node := _NODES.get(types[0]):
            default = node(default, is_optional=NoneType in types)
        (tree.setdefault(section, {}) if section else tree)[last] = default
    return tree


def instantiate(schema: Any, values: Tree, prefix: str = "") -> Any:
    """The dataclass with these values, and with each of its sections."""
    arguments = {}
    for name, field in _fields(schema).items():
        if "inline" in field.metadata:
            arguments[field.name] = instantiate(field.type, values, prefix)
        elif dataclasses.is_dataclass(field.type):
            arguments[field.name] = instantiate(field.type, values.get(name, {}), f"{name}.")
        elif name in values:
            arguments[field.name] = values[name]
    with _naming_keys(schema, prefix):
        return schema(**arguments)


def with_keys(options: T, values: Mapping[str, Any]) -> T:
    """A copy of a dataclass of options, with those of ``values`` that are its config keys."""
    changes = {x.name: values[key] for key, x in _fields(options).items() if key in values}
    with _naming_keys(options):
        return dataclasses.replace(options, **changes)  # type: ignore[type-var]


def plain_key(key: str) -> str:
    """For a key of a part or of an evaluation's set: the like key of a run on one dataset."""
    if not (part := _PART.match(key)):
        return key
    rest = key[part.end() :]
    return f"dataset.{rest}" if rest.partition(".")[0] in DATASET_KEYS else rest or "dataset"


@contextmanager
def naming_engine_keys() -> Iterator[None]:
    with (
        _naming_keys(EngineOptions, "engine.", sdpa_kernel="attention_backend"),
        _naming_keys(Options),
    ):
        yield


@contextmanager
def _naming_keys(schema: Any, prefix: str = "", **others: str) -> Iterator[None]:
    """An object's errors name its options. Make them name the config's keys instead."""
    try:
        yield
    except BadInput as error:
        fields = dataclasses.fields(schema)
        error.rename({x.name: prefix + _key_name(x) for x in fields} | others)
        raise


def _fields(schema: Any) -> dict[str, dataclasses.Field[Any]]:
    return {_key_name(x): x for x in dataclasses.fields(schema) if declaration_of(x).in_config}


def _key_name(field: dataclasses.Field[Any]) -> str:
    return declaration_of(field).config_key or field.name


@cache
def foreign_keys() -> dict[str, tuple[str, str]]:
    """For each key of TRL's and verl's: our name for it, and a message that says so."""
    found, lines = {}, read_text(local_path("rollout://foreign_keys.md")).splitlines()
    for cells in (line.split("|")[1:5] for line in lines if line.startswith("| `")):
        (ours,), trl, verl = (re.findall("`(.*?)`", cell) for cell in cells[:3])
        verl = [re.sub(r"^(?=actor\.|rollout\.|model\.)", "actor_rollout_ref.", x) for x in verl]
        for key in trl + verl:
            library = "TRL" if key in trl else "verl"
            found[key] = ours, f"config key {key} is {library}'s. Here, use {ours}.{cells[3]}"
    return found
