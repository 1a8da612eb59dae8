"""Rewards. The names here are ready-made ones, as components for configs.

For the recipes, ``building`` makes a config's rewards, and ``calling`` runs them on a batch.
"""

from rollout.rewards.answers import exact_answer
from rollout.rewards.models import classifier, reward_model

__all__ = ["classifier", "exact_answer", "reward_model"]
