"""All that imports torchtune, which happens only for its own models and components."""

from rollout.models.torchtune import export, training
from rollout.models.torchtune.shadow import TorchtuneShadow as make_shadow

__all__ = ["export", "make_shadow", "training"]
