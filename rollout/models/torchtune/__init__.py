"""All that imports torchtune, which happens only for its own models and components."""

from torchtune.data import Message

from rollout.models.torchtune import export, training
from rollout.models.torchtune.shadow import TorchtuneShadow as make_shadow

__all__ = ["Message", "export", "make_shadow", "training"]
