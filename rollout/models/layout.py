"""What images change in a forward of sequences that lie end to end.

Their features take the place of their placeholders' embeddings. They may have positions on several
axes, which moves all later positions. And their tokens may attend to each other in both directions.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollout.models.images import Place


@dataclass(frozen=True)
class Layout:
    """The images of one sequence."""

    places: list[Place]
    # [axes, s]: each token's positions, less its index. Later tokens have those of the last column.
    shifts: np.ndarray
    blocks: list[range]  # the tokens of each attend to all of each other

    @property
    def shift(self) -> int:
        """That of the text after the last image."""
        return self.shifts.item(-1)

    def end_of_chunk(self, end: int) -> int:
        """``end``, or later if that would cut a block, whose keys are needed all at once."""
        return next((block.stop for block in self.blocks if block.start < end < block.stop), end)


class Piece(NamedTuple):
    """The tokens of one sequence that a forward computes."""

    layout: Layout | None
    start: int
    end: int


class Block(NamedTuple):
    """Tokens of a forward that attend to their sequence up to ``end``, later tokens included."""

    tokens: range  # in the forward
    piece: int
    end: int


@dataclass(frozen=True)
class ImageInput:
    """The images of one forward."""

    arguments: dict[str, Any]  # further ones of the model's forward
    blocks: list[Block]
    two_way_layers: Container[int]  # those in which the blocks count


class Vision(Protocol):
    """The part of a shadow that reads images."""

    def layout(self, tokens: Sequence[int]) -> Layout | None:
        """``None`` if there is no image."""

    def inputs(self, pieces: Sequence[Piece]) -> ImageInput | None:
        """Encode the images of these pieces, which are all the tokens of a forward, in order."""
