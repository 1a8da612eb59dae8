"""Rollouts for RLHF, generated inside the trainer's process on its live weights."""

from rollout import compat
from rollout.engine import Engine, generate
from rollout.result import Rollouts
from rollout.train.scoring import score, values

__all__ = ["Engine", "Rollouts", "compat", "generate", "score", "values"]
