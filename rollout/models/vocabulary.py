"""Which tokens and images a model can read."""

from collections.abc import Sequence
from typing import NamedTuple

from rollout.errors import InputError
from rollout.models.images import ImageToken, images_in


class ImageLimits(NamedTuple):
    most: float = 0  # in one row
    reason: str = "has no vision tower"  # why no more, with the model as its subject
    token_id: int | None = None  # of their placeholders


class Vocabulary(NamedTuple):
    model: str  # its name
    size: int
    placeholder_ids: Sequence[int]
    images: ImageLimits

    def require_has(self, tokens: Sequence[int], images_before: int = 0) -> None:
        """An error's message has no subject, so that the caller can put "prompt 3" first."""
        images = images_in(tokens)
        ids = [x for x in tokens if type(x) is not ImageToken] if images else tokens
        if ids and (min(ids) < 0 or max(ids) >= self.size):
            outside = next(token for token in ids if not 0 <= token < self.size)
            raise InputError(
                f"holds the id {outside}, outside the vocabulary of {self.size} tokens"
            )
        if alone := [x for x in self.placeholder_ids if x in ids]:
            raise InputError(
                f"holds the placeholder {alone[0]} with no image for it. An image must come as a "
                "part of a message."
            )
        if (count := images_before + len(images)) > self.images.most:
            has = f"brings the row to {count} images" if self.images.most else "has an image"
            raise InputError(f"{has}, and this {self.model} {self.images.reason}")
        if other := {image.token_id for image in images} - {self.images.token_id}:
            raise InputError(
                f"has an image whose placeholder is {min(other)}, and that of this {self.model} is "
                f"{self.images.token_id}. Is the processor the model's own?"
            )
