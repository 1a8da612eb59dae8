"""Recipes for ``rollout run NAME``."""
