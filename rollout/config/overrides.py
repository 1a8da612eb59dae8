"""``key=value`` and ``~key`` on the command line, in torchtune's dialect."""

import re
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rollout.config import trees
from rollout.config.components import COMPONENT
from rollout.config.keys import Key, keys_of, plain_key
from rollout.config.trees import MAX_DEPTH, Tree
from rollout.errors import InputError

# Untyped keys whose values stay as typed, so that 007 is no number and No is no boolean,
_TEXT_KEYS = ("max_filename", "negative_prompts", "dataset.source", "eval.source")
# unless the value is a list, a component or in quotes.
_YAML = re.compile(r"""\[.*\]|\{.*_component_.*\}|".*"|'.*'""", re.DOTALL)


def apply_override(tree: Tree, override: str, schema: type) -> None:
    key, equals, text = override.partition("=")
    key = re.sub(r"\[(\d+)\]", r".\1", key)  # rewards[0] is rewards.0
    if key.count(".") >= MAX_DEPTH:
        raise InputError(f"config key {key:.80}...: it is nested more than {MAX_DEPTH} levels deep")
    if key.startswith("~"):
        if not trees.remove_key(tree, key[1:]):
            raise InputError(f"{key}: the config has no such key to remove")
        return
    if not (key and equals):
        raise InputError(f"an override must be key=value, with no space around =, not {override!r}")
    declared = keys_of(schema).get(plain_key(key), Key([Any], None, ""))
    is_text_key = plain_key(key).endswith(_TEXT_KEYS) and not _YAML.fullmatch(text)
    value: Any = text
    if text in ("None", "null"):
        value = None
    elif not is_text_key and _names_a_component(tree, key, declared, text):
        key += f".{COMPONENT}"
    elif declared.types[0] is not str and not is_text_key:
        value = _parse(key, text)
    trees.set_key(tree, key, value)


def _names_a_component(tree: Tree, key: str, declared: Key, text: str) -> bool:
    """Whether ``key=text`` is short for ``key._component_=text``."""
    if text.startswith(("{", "[")):
        return False
    if key == "engine.draft":  # it also takes one plain word
        return "." in text and "/" not in text
    return declared.is_component or trees.select(tree, f"{key}.{COMPONENT}") is not None


def _parse(key: str, text: str) -> Any:
    try:
        trees.require_shallow_yaml(text, f"config key {key}")
        return trees.as_tree(OmegaConf.from_dotlist([f"value={text}"]))["value"]
    except InputError:
        raise
    except OmegaConfBaseException as error:
        raise InputError(f"config key {key}: {trees.explain(error)}") from error
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"config key {key}: cannot read {text!r:.200} as YAML") from error
