"""Rollouts for RLHF, generated inside the trainer's process on its live weights."""

import rollout.startup  # noqa: F401 (it must come before the slow imports)
from rollout import advantages, compat, losses
from rollout.engine.api import Engine, generate
from rollout.engine.session import Session
from rollout.environments.calling import Turn
from rollout.fitting import Run, fit
from rollout.losses import LossInputs
from rollout.result import Rollouts
from rollout.train.scoring import score, values

__all__ = [
    "Engine", "LossInputs", "Rollouts", "Run", "Session", "Turn", "advantages", "compat", "fit",
    "generate", "losses", "score", "values",
]  # fmt: skip
