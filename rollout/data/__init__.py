"""Datasets of prompts, and the files that they come from."""
