"""Rollouts for RLHF, generated inside the trainer's process on its live weights."""

from rollout import compat
from rollout.engine import Engine, generate
from rollout.result import Rollouts
from rollout.train.scoring import score, values
from rollout.turns import Turn

__all__ = ["Engine", "Rollouts", "Turn", "compat", "generate", "score", "values"]
