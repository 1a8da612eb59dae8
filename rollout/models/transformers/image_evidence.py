"""Whether a model's path is also right with images, by short checks against its own forward.

If it is not, the model takes the general path. If that is wrong too, its images are refused.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rollout.models.images import Probe, Sample, images_in
from rollout.models.transformers.evidence import Checks, checked_once, describe
from rollout.models.transformers.fast import FastPlan
from rollout.models.transformers.general import GeneralPlan, GeneralShadow
from rollout.models.transformers.vision import as_model_takes

_REASON = "its images need more than their features, their positions and causal attention"


class ImagePlan(NamedTuple):
    path: FastPlan | GeneralPlan | None  # as a shadow takes it
    most_images: float = math.inf  # in one row
    problem: str | None = None  # why it can read none


def choose_image_path(
    model: nn.Module, scalar: bool, for_text: FastPlan | GeneralPlan, probe: Probe
) -> ImagePlan:
    def refused(error: Exception) -> ImagePlan:
        return ImagePlan(for_text, problem=f"fails on encoded images ({describe(error)})")

    def check() -> ImagePlan:
        try:
            return _ImageChecks(model, scalar).plan(for_text, sample)
        except Exception as error:  # such as with a processor that is not the model's
            return refused(error)

    try:
        images = images_in((sample := probe()).tokens)
        # A check vouches only for its processor, and for as many images as it had.
        subject = f"{len(images)} images of {images[0].settings}"
    except Exception as error:  # the processor's own. Text can still run
        return refused(error)
    return checked_once(model, scalar, subject, check)


class _ImageChecks(Checks):
    def plan(self, for_text: FastPlan | GeneralPlan, sample: Sample) -> ImagePlan:
        one, text = images_in(sample.tokens)[0].sample(), self._sequences[1]
        own, start = self._outputs_of(one), one.tokens[:-1]
        expected = torch.cat([own, self._expected[1], own[:-1]])
        if not self._agrees(self._padded_outputs([one.tokens, text, start]), expected):
            problem = "lets a token beside an image read later text, or the batch's other rows"
            return ImagePlan(for_text, problem=problem)
        most: float = 1
        with suppress(Exception):  # the model's code may do anything with another's inputs
            if self._agrees(self._padded_outputs([sample.tokens]), self._outputs_of(sample)):
                most = math.inf
        # Later, and twice, an image must still get its right positions.
        self._sequences = [text + one.tokens * int(min(most, 2)), one.tokens]
        self._expected = [self._padded_outputs(self._sequences[:1]), own]
        if isinstance(for_text, GeneralPlan):
            return ImagePlan(self._general_plan(for_text.reason), most)
        with suppress(Exception):  # as above
            if self._agrees(self._fast_outputs(for_text, self._sequences[:1]), self._expected[0]):
                return ImagePlan(for_text, most)
        return ImagePlan(self._general_plan(_REASON), most)

    def _outputs_of(self, sample: Sample) -> Tensor:
        inputs = as_model_takes(sample.inputs, self._shadow.device, torch.float32)
        return self._own_forward(sample.tokens, **inputs)

    def _general_shadow(self, plan: GeneralPlan) -> GeneralShadow:
        shadow = super()._general_shadow(plan)
        shadow.read_images(self._twin)
        return shadow
