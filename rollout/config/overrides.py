"""``key=value`` and ``~key`` on the command line, in torchtune's dialect."""

import re
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollout.config.components import COMPONENT
from rollout.config.keys import Key, keys_of, plain_key
from rollout.config.trees import MAX_DEPTH, as_tree, explain, require_shallow_yaml
from rollout.errors import InputError

# Untyped keys whose values stay as typed, so that 007 is no number and No is no boolean,
_TEXT_KEYS = ("max_filename", "negative_prompts", "dataset.source", "eval.source")
# unless the value is a list or in quotes.
_LIST_OR_QUOTED = re.compile(r"""\[.*\]|".*"|'.*'""", re.DOTALL)


def apply_override(config: DictConfig, override: str, schema: type) -> None:
    key, equals, text = override.partition("=")
    if key.count(".") + key.count("[") >= MAX_DEPTH:
        raise InputError(f"config key {key:.80}...: it is nested more than {MAX_DEPTH} levels deep")
    try:
        if key.startswith("~"):
            _remove(config, key[1:])
        elif key and equals:
            _set(config, key, text, schema)
        else:
            problem = f"must be key=value, with no space around =, not {override!r}"
            raise InputError(f"an override {problem}")
    except InputError:
        raise
    except OmegaConfBaseException as error:
        raise InputError(f"config key {key}: {explain(error)}") from error
    except (ValueError, TypeError) as error:  # OmegaConf's, for a path that leads nowhere
        raise InputError(f"config key {key}: {str(error).splitlines()[0]}") from error


def _remove(config: DictConfig, key: str) -> None:
    parent_key, _, name = key.rpartition(".")
    parent = OmegaConf.select(config, parent_key)
    if isinstance(parent, ListConfig) and name.isdecimal() and int(name) < len(parent):
        del parent[int(name)]
    elif isinstance(parent, DictConfig) and name in list(parent):
        del parent[name]
    else:
        raise InputError(f"~{key}: the config has no such key to remove")


def _set(config: DictConfig, key: str, text: str, schema: type) -> None:
    declared = keys_of(schema).get(plain_key(key), Key([Any], None, ""))
    is_text_key = plain_key(key).endswith(_TEXT_KEYS) and not _LIST_OR_QUOTED.fullmatch(text)
    value: Any = text
    if text in ("None", "null"):
        value = None
    elif not is_text_key and _names_a_component(config, key, declared, text):
        key += f".{COMPONENT}"
    elif declared.types[0] is not str and not is_text_key:
        value = _parse(key, text)
    OmegaConf.update(config, key, value, force_add=True)


def _names_a_component(config: DictConfig, key: str, declared: Key, text: str) -> bool:
    """Whether ``key=text`` is short for ``key._component_=text``."""
    if text.startswith(("{", "[")):
        return False
    if key == "engine.draft":  # it also takes one plain word
        return "." in text and "/" not in text
    node = OmegaConf.select(config, key, throw_on_resolution_failure=False)
    is_component_now = isinstance(node, DictConfig) and COMPONENT in node
    return is_component_now or declared.is_component


def _parse(key: str, text: str) -> Any:
    try:
        require_shallow_yaml(text, f"config key {key}")
        return as_tree(OmegaConf.from_dotlist([f"value={text}"]))["value"]
    except yaml.YAMLError as error:
        raise InputError(f"config key {key}: cannot read {text!r:.200} as YAML") from error
