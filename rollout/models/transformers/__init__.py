"""The shadows of transformers' causal language models, with or without peft.

A model takes one of two paths. On the fast one (``fast.py``), its attention calls our paged cache.
On the general one (``general.py``), it keeps its own attention and its own cache. ``evidence.py``
chooses between them for a model whose type we do not list.
"""

import warnings
from weakref import WeakSet

from torch import nn

from rollout.models import stages
from rollout.models.images import Probe
from rollout.models.shadow import Shadow
from rollout.models.transformers import export, training  # noqa: F401
from rollout.models.transformers.base import TransformersShadow, find_decoder
from rollout.models.transformers.evidence import choose_path
from rollout.models.transformers.fast import FastPlan, FastShadow
from rollout.models.transformers.general import GeneralPlan, GeneralShadow
from rollout.models.transformers.image_evidence import ImagePlan, choose_image_path
from rollout.models.transformers.listed import (
    HYBRID_TYPES,
    MODEL_TYPES,
    VISION_TYPES,
    is_listed,
    require_splittable,
)
from rollout.models.transformers.towers import towers, vision_holder
from rollout.models.vocabulary import ImageLimits

_announced: WeakSet[nn.Module] = WeakSet()  # models whose user knows of the general path


def make_shadow(
    model: nn.Module, *, for_training: bool, scalar: bool, probe: Probe | None
) -> Shadow:
    """A shadow on the fastest path that is right for ``model``, or an error that says why not."""
    decoder = find_decoder(model, scalar)
    layers = stages.layers_of(decoder)
    # A model that was loaded as one stage must be refused before ``choose_path`` tries to run it.
    # A whole model becomes a stage later, in ``keep_only``, which makes the same check.
    if len(stages.own_layers(layers)) < len(layers):
        require_splittable(decoder)
    is_known = is_listed(decoder, MODEL_TYPES + HYBRID_TYPES)
    plan = None if is_known else choose_path(model, scalar)
    images = _plan_images(model, scalar, plan, probe) if probe else None
    plan = images.path if images else plan
    shadow: TransformersShadow
    if isinstance(plan, GeneralPlan):
        if model not in _announced:
            _announced.add(model)
            slower = f"{type(decoder).__name__} takes the general path, which is slower"
            warnings.warn(f"{slower}, because {plan.reason}.{plan.cache_use.value}", stacklevel=2)
        shadow = GeneralShadow(model, plan, for_training=for_training, scalar=scalar)
    else:
        shadow = FastShadow(model, plan, for_training=for_training, scalar=scalar)
    if images and images.problem:
        shadow.image_limits = ImageLimits(reason=images.problem)
    elif images:
        shadow.read_images(model, images.most_images)
    return shadow


def _plan_images(
    model: nn.Module, scalar: bool, for_text: FastPlan | GeneralPlan | None, probe: Probe
) -> ImagePlan | None:
    decoder = find_decoder(model, scalar)
    if not towers(decoder):
        return None
    if vision_holder(decoder) is None:
        return ImagePlan(for_text, problem="does not take images in the place of placeholders")
    if for_text is None or (isinstance(for_text, FastPlan) and is_listed(decoder, VISION_TYPES)):
        return ImagePlan(for_text)
    return choose_image_path(model, scalar, for_text, probe)
