"""The shadows of transformers' causal language models, with or without peft.

A model takes one of two paths. On the fast one (``fast.py``), its attention calls our paged cache.
On the general one (``general.py``), it keeps its own attention and its own cache. ``evidence.py``
chooses between them for a model whose type we do not list.
"""

import warnings
from weakref import WeakSet

from torch import nn

from rollout.models import stages
from rollout.models.shadow import Shadow
from rollout.models.transformers import export, training  # noqa: F401
from rollout.models.transformers.base import find_decoder
from rollout.models.transformers.evidence import choose_path
from rollout.models.transformers.fast import FastShadow
from rollout.models.transformers.general import GeneralPlan, GeneralShadow
from rollout.models.transformers.listed import (
    HYBRID_TYPES,
    MODEL_TYPES,
    is_listed,
    require_splittable,
)

_announced: WeakSet[nn.Module] = WeakSet()  # models whose user knows of the general path


def make_shadow(model: nn.Module, *, for_training: bool, scalar: bool) -> Shadow:
    """A shadow on the fastest path that is right for ``model``, or an error that says why not."""
    decoder = find_decoder(model, scalar)
    layers = stages.layers_of(decoder)
    # A model that was loaded as one stage must be refused before ``choose_path`` tries to run it.
    # A whole model becomes a stage later, in ``keep_only``, which makes the same check.
    if len(stages.own_layers(layers)) < len(layers):
        require_splittable(decoder)
    if is_listed(decoder, MODEL_TYPES + HYBRID_TYPES):
        return FastShadow(model, None, for_training=for_training, scalar=scalar)
    plan = choose_path(model, scalar)
    if not isinstance(plan, GeneralPlan):
        return FastShadow(model, plan, for_training=for_training, scalar=scalar)
    if model not in _announced:
        _announced.add(model)
        warnings.warn(f"{type(decoder).__name__} {plan.explanation}", stacklevel=2)
    return GeneralShadow(model, plan, for_training=for_training, scalar=scalar)
