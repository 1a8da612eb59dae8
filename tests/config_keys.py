"""The recipes' keys. ``python -m tests.config_keys`` writes docs/keys.md from their schema."""

import json
from importlib import import_module
from pathlib import Path

from omegaconf import MISSING

from rollout.config.keys import keys_of
from rollout.files import RECIPES

PAGE = Path(__file__).parents[1] / "docs/keys.md"
_INTRODUCTION = """# Config keys

Set a key in a YAML config, on the command line as `key=value`, or as an argument of
[`fit`](python.md). A default applies where a config leaves the key out, and
[`algorithm`](algorithms.md) changes some. [Recipes](recipes.md), [training](training.md) and
[evaluation](evaluation.md) explain the keys. This page is made from the schema by
`python -m tests.config_keys`.
"""


def config_keys(recipe):
    return keys_of(import_module(f"rollout.recipes.{recipe}").Config)


def page():
    """A table for each set of recipes that share some keys."""
    recipes_by_key, tables = {}, {}
    for recipe in RECIPES:
        for name, (_, default, text) in config_keys(recipe).items():
            recipes_by_key.setdefault((name, default, text), []).append(recipe)
    for (name, default, text), recipes in recipes_by_key.items():
        shown = "required" if default == MISSING else f"`{json.dumps(default)}`".replace('"', "")
        line = f"| `{name}` | {shown} | {text.replace('*', '&ast;')} |"
        tables.setdefault(tuple(recipes), []).append(line)
    lines = [_INTRODUCTION]
    for recipes in sorted(tables, key=len, reverse=True):
        title = "Every recipe" if recipes == RECIPES else ", ".join(f"`{x}`" for x in recipes)
        lines += [f"## {title}\n", "| key | default | meaning |", "| --- | --- | --- |"]
        lines += [*tables[recipes], ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
