"""Rollouts for RLHF, generated inside the trainer's process on its live weights."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from rollout import advantages, compat, losses
from rollout.api import Engine, generate
from rollout.engine.session import Session
from rollout.environments.pending import Turn
from rollout.fitting import Run, fit
from rollout.losses import LossInputs
from rollout.result import Rollouts
from rollout.scoring.score import score, values

__all__ = [
    "Engine", "LossInputs", "Rollouts", "Run", "Session", "Turn", "advantages", "compat", "fit",
    "generate", "losses", "score", "values",
]  # fmt: skip


def __getattr__(name: str) -> _ModuleType:
    """The other public modules are slow to import, so that waits until they are used."""
    if name in ("hub", "rewards", "tools"):
        return _import_module(f"rollout.{name}")
    raise AttributeError(f"module 'rollout' has no attribute {name!r}")
