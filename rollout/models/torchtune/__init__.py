"""All that imports torchtune, which happens only for its own models and components."""

from torch import nn
from torchtune.data import Message

from rollout.models.images import Probe
from rollout.models.torchtune import export, training
from rollout.models.torchtune.shadow import TorchtuneShadow

__all__ = ["Message", "export", "make_shadow", "training"]


def make_shadow(
    model: nn.Module, *, for_training: bool, scalar: bool, probe: Probe | None
) -> TorchtuneShadow:
    return TorchtuneShadow(model, for_training=for_training, scalar=scalar)
