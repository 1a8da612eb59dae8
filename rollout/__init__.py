"""Rollouts for RLHF, generated inside the trainer's process on its live weights."""

import rollout.startup  # noqa: F401 (it must come before the slow imports)
from rollout import compat
from rollout.engine.api import Engine, generate
from rollout.engine.session import Session
from rollout.environments.calling import Turn
from rollout.result import Rollouts
from rollout.train.scoring import score, values

__all__ = ["Engine", "Rollouts", "Session", "Turn", "compat", "generate", "score", "values"]
