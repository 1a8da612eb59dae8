"""The recipes, and the configs that come with the package."""

from importlib.resources import files
from pathlib import Path

RECIPES = ("generate", "grpo", "ppo", "eleuther_eval")


def bundled_configs(recipe: str) -> dict[str, Path]:
    """A recipe's configs, by names such as ``smollm2/grpo``."""
    paths = sorted(Path(str(files("rollout.configs"))).glob(f"*/{recipe}*.yaml"))
    return {f"{path.parent.name}/{path.stem}": path for path in paths}


def recipe_of(config_name: str) -> str:
    return next(recipe for recipe in RECIPES if config_name in bundled_configs(recipe))
