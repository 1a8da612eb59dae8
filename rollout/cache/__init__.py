"""The cache layouts. Each owns the keys and values, and computes attention over them."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from rollout.engine.row import Row, Span
from rollout.kernels.reference.attention import AttentionSpec
from rollout.models.shadow import Batch


class Cache(Protocol):
    lockstep: bool  # whether all rows finish their prompts before any of them decodes

    def admit(self, rows: Sequence[Row], leaders: Sequence[Row | None]) -> bool:
        """Reserve all the room that ``rows`` can need and set their ``cached``, or return false.

        They are the halves of one sample. A leader has the same prompt and has not sampled yet.
        Given one, the whole prompt may count as cached, because its first logits will serve both.
        """

    def release(self, row: Row) -> None:
        """Give a finished row's room back."""

    def width(self, sequences: int) -> int:
        """The tokens that a decode step computes for so many live sequences."""

    def prepare(self, spans: Sequence[Span]) -> Batch:
        """The next forward's input. It keeps the logits that the spans ask for, in order."""

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store the prepared batch's keys and values, and attend. See ``Attend`` for shapes."""

    def close(self) -> None:
        """Free the keys and values."""
