"""Rewards. The names here are ready-made ones, as components for configs.

In a run, ``calling`` has the one type of reward, and runs those on ``episodes``. A user's function
becomes one through its adapter in ``conventions``, and ``results`` checks what it returns.
"""

from rollout.rewards.answers import exact_answer, math_answer
from rollout.rewards.judging import judge
from rollout.rewards.length import overlong_penalty
from rollout.rewards.models import classifier, reward_model

__all__ = ["classifier", "exact_answer", "judge", "math_answer", "overlong_penalty", "reward_model"]
