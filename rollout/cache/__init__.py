"""The cache layouts. Each owns the keys and values, and computes attention over them."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from rollout.cache.branch import Branch, Span
from rollout.models.attention import AttentionSpec
from rollout.models.shadow import ModelInput


class Cache(Protocol):
    lockstep: bool  # whether all rows finish their prefill before any of them decodes

    def expect(self, tokens: int) -> None:
        """A hint that it may soon hold so many tokens, so that it need not grow in small steps."""

    def admit(self, branches: Sequence[Branch], leaders: Sequence[Branch] | None) -> bool:
        """Reserve all that one row's branches can need, or return false if that does not fit.

        It sets each branch's ``cached`` to the tokens that it can reuse. ``leaders`` are the
        branches of a row that has the same prompts and is still in its prefill. That row's logits
        will serve both, so the whole prompt may then count as cached.
        """

    def release(self, branch: Branch) -> None:
        """Free a branch. First free any other that depends on this one's unfinished prefill."""

    def decode_width(self, branches: int) -> int:
        """The tokens that a decode step computes for so many branches, padding included."""

    def prepare(self, spans: Sequence[Span]) -> ModelInput:
        """The next forward's input. Its logits are those that the spans ask for, in order."""

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store the prepared forward's keys and values, and attend. ``Attend`` has the shapes."""

    def clear(self) -> None:
        """Free every branch and all memory. The cache can be used again afterwards."""
