"""Recipes for ``tune run rollout/recipes/NAME``."""
