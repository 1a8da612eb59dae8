"""Images among token ids.

A processor writes an image as placeholders, which have the same id for every image. Ours are
``ImageToken``s: that id, but equal only to the placeholders of the same image. So a list of tokens
carries its images, and whatever compares or hashes such lists tells two images apart.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from PIL import Image as pil
from torch import Tensor

from rollout.errors import InputError
from rollout.models.image_files import ImageFile

Inputs = dict[str, Tensor]  # a processor's output, which a model's forward takes
processors: WeakSet[Any] = WeakSet()  # each ``Processor`` of this process


@dataclass(unsafe_hash=True)
class Image:
    """A file as one processor prepares it. Its tensors are large, so they are made when needed."""

    file: ImageFile
    settings: str  # a hash of the processor's
    token_id: int = field(compare=False)
    tokens: int = field(compare=False)  # how many placeholders it has
    process: Callable[[ImageFile], Inputs] = field(compare=False, repr=False)

    def open(self) -> pil.Image:
        return self.file.open()

    def inputs(self) -> Inputs:
        """For a short chat that shows this image alone."""
        return self.process(self.file)

    def sample(self) -> "Sample":
        inputs = self.inputs()
        return Sample(with_images(inputs["input_ids"][0].tolist(), [self]), inputs)

    def saved(self) -> dict[str, Any]:
        """As plain data, which needs no processor."""
        names = "settings", "token_id", "tokens"
        return {x: getattr(self, x) for x in names} | {
            "file": self.file.data(),
            "inputs": self.inputs(),
        }

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "Image":
        sizes = saved["settings"], saved["token_id"], saved["tokens"]
        return cls(ImageFile.of(saved["file"]), *sizes, lambda _: saved["inputs"])

    def __deepcopy__(self, _: Any) -> "Image":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """For another rank, which has a processor with the same settings."""
        return vars(self) | {"process": partial(_process_with, self.settings)}


def _process_with(settings: str, file: ImageFile) -> Inputs:
    return next(x for x in processors if x.settings == settings).process(file)


class ImageToken(int):
    image: Image

    def __new__(cls, image: Image) -> "ImageToken":
        token = super().__new__(cls, image.token_id)
        token.image = image
        return token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and self.image == other.image

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.image.file)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (self.image,)


class Sample(NamedTuple):
    """A short chat with images: as our tokens, and as its processor gives it."""

    tokens: list[int]
    inputs: Inputs


Probe = Callable[[], Sample]  # gives one for the checks of a model that needs them


class Place(NamedTuple):
    """One image in a sequence."""

    image: Image
    indices: np.ndarray  # of its placeholders. Other tokens may stand between its tiles


def has_images(tokens: Iterable[int]) -> bool:
    return ImageToken in map(type, tokens)


def places_in(tokens: Sequence[Any]) -> list[Place]:
    if not has_images(tokens):
        return []
    indices, places = np.flatnonzero([type(x) is ImageToken for x in tokens]), []
    while len(indices):
        image = tokens[indices[0]].image
        places.append(Place(image, indices[: image.tokens]))
        indices = indices[image.tokens :]
    return places


def images_in(tokens: Sequence[int]) -> list[Image]:
    return [place.image for place in places_in(tokens)]


def plain_ids(tokens: list[int]) -> list[int]:
    return list(map(int, tokens)) if has_images(tokens) else tokens


def with_images(ids: list[int], images: Sequence[Image]) -> list[int]:
    """The inverse of ``plain_ids`` and ``images_in``."""
    if not images:
        return ids
    tokens = [token for image in images for token in [ImageToken(image)] * image.tokens]
    if (count := ids.count(images[0].token_id)) != len(tokens):
        raise InputError(f"has {count} placeholders of images, and its images need {len(tokens)}")
    rest = iter(tokens)
    return [next(rest) if x == images[0].token_id else x for x in ids]
