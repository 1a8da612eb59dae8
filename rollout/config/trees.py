"""A config as plain nested dicts and lists."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import (
    GrammarParseError,
    InterpolationResolutionError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from rollout.config.components import COMPONENT
from rollout.errors import InputError
from rollout.files import read_text

Tree = dict[str, Any]

MAX_DEPTH = 32  # of a config's sections and lists
_REFERENCE = re.compile(r"\$\{\s*([\w.-]+)\s*\}")


def read_tree(path: Path) -> Tree:
    """A YAML file, with nothing in it resolved."""
    text = read_text(path)
    try:
        require_shallow_yaml(text, str(path))
        if not isinstance(yaml.safe_load(text), dict | None):
            raise InputError(f"{path} must hold keys and their values")
        return as_tree(cast(DictConfig, OmegaConf.create(text)))
    except OmegaConfBaseException as error:
        raise InputError(f"{path}, config key {error.full_key}: {explain(error)}") from error
    except InputError:
        raise
    # A ValueError is for a date such as 2024-02-30. Aliases can nest deeper than the text does.
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a valid config: {error}") from error


def require_shallow_yaml(text: str, where: str) -> None:
    """YAML's events come without recursion, unlike its values."""
    depth = 0
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1
            raise InputError(
                f"{where}, line {line}: it is nested more than {MAX_DEPTH} levels deep"
            )


def explain(error: OmegaConfBaseException) -> str:
    """OmegaConf's own first line, and how to write the text that it took for a reference."""
    if isinstance(error, MissingMandatoryValue):
        return "it is missing, and has no default"
    problem = str(error).splitlines()[0]
    if isinstance(error, GrammarParseError | InterpolationResolutionError):
        advice = "If you mean the text ${, write \\${ with a backslash, in single quotes."
        return f"{problem.removesuffix('.')}. {advice}"
    return problem


def as_tree(config: DictConfig) -> Tree:
    """The config with nothing resolved, from which OmegaConf would make the same config again."""
    tree = cast(Tree, OmegaConf.to_container(config))
    _restore_escapes(config, tree)
    return tree


def _restore_escapes(node: Any, plain: Any) -> None:
    """``to_container`` drops the backslash that tells the text ``???`` from a missing value."""
    for name, value in list(plain.items() if isinstance(plain, dict) else enumerate(plain)):
        if isinstance(value, dict | list):
            _restore_escapes(node[name], value)
        elif looks_missing(value) and not OmegaConf.is_missing(node, name):
            plain[name] = "\\" + value


def looks_missing(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip("\\") == MISSING


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """Each value that is no dict, under its dotted key."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no dict and no list, with its dotted key."""
    if isinstance(value, dict | list):
        for name, item in _entries(value).items():
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def select(tree: Any, key: str) -> Any:
    """The value under a dotted key, or ``None``."""
    for name in key.split("."):
        tree = _entries(tree).get(name)
    return tree


def set_key(tree: Tree, key: str, value: Any, *, replaces_components: bool = False) -> None:
    """Set a dotted key. A dict is merged into the section that is there.

    With ``replaces_components``, one that names a component takes that section's place instead.
    """

    def put(section: Any, name: str, new: Any, rest: list[str]) -> None:
        if isinstance(section, list) and name not in _entries(section):
            raise InputError(f"config key {key}: a list of {len(section)} has no entry {name}")
        place = int(name) if isinstance(section, list) else name
        old = _entries(section).get(name)
        if isinstance(old, str) and (reference := _REFERENCE.fullmatch(old)):
            # A copy, or after teacher_model: ${policy_model}, the policy would change too.
            old = map_text(select(tree, reference[1]), str)
        is_merged = isinstance(new, dict) and not (replaces_components and COMPONENT in new)
        if rest:
            section[place] = old if isinstance(old, dict | list) else {}
            put(section[place], rest[0], new, rest[1:])
        elif is_merged and isinstance(old, dict):
            section[place] = old
            for inner_name, item in new.items():
                put(old, inner_name, item, [])
        else:
            section[place] = new

    first, *others = key.split(".")
    put(tree, first, value, others)


def remove_key(tree: Any, key: str) -> bool:
    """Remove a dotted key, and say whether it was there."""
    entries, (first, _, rest) = _entries(tree), key.partition(".")
    if key not in entries:
        return first in entries and remove_key(entries[first], rest)
    del tree[int(key) if isinstance(tree, list) else key]
    return True


def _entries(value: Any) -> Tree:
    """What a section or a list holds, by the names that a dotted key gives it."""
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """The same tree, with each text changed."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
