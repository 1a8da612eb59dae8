"""A config as plain nested dicts and lists."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollout.app.data.tables import read_text
from rollout.components import COMPONENT
from rollout.errors import InputError

Tree = dict[str, Any]


def read_tree(path: Path) -> Tree:
    """A YAML file, with nothing in it resolved."""
    text = read_text(path)
    try:
        if not isinstance(yaml.safe_load(text), dict | None):
            raise InputError(f"{path} must hold keys and their values")
        return as_tree(cast(DictConfig, OmegaConf.create(text)))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path} is not a valid config: {error}") from error


def as_tree(config: DictConfig) -> Tree:
    return cast(Tree, OmegaConf.to_container(config))


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """Each value that is no dict, under its dotted key."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """The same tree, with each text changed."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def is_in_component(key: str, flat: Tree) -> bool:
    """Whether the dotted ``key`` lies in a top-level section that names a component."""
    return f"{key.partition('.')[0]}.{COMPONENT}" in flat
