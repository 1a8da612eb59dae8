"""Rewards. The names here are ready-made ones, as components for configs.

For the recipes, ``building`` makes a config's rewards, ``function`` gives each its arguments,
``calling`` runs them on a batch, and ``results`` checks what they return.
"""

from rollout.rewards.answers import exact_answer
from rollout.rewards.length import overlong_penalty
from rollout.rewards.models import classifier, reward_model
from rollout.rewards.symbolic import math_answer

__all__ = ["classifier", "exact_answer", "math_answer", "overlong_penalty", "reward_model"]
