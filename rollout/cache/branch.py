"""What a cache holds, and what one forward computes of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rollout.kernels.device import to_device
from rollout.models.shadow import ModelInput

PAGE = 32  # a branch grows by at least so many tokens at a time


@dataclass(eq=False, slots=True)
class Branch:
    """One sequence of tokens in a cache: a prompt and a growing completion.

    A row has one branch. With guidance it has a second, with another prompt and the very same
    ``completion`` list.
    """

    prompt: list[int]
    completion: list[int]
    max_new_tokens: int
    cached: int = 0  # how many of its first tokens prefill need not compute
    capacity: int = 0  # how many tokens the cache has made room for
    counted: int = 0  # how many of its first tokens the stats have as prefilled or reused

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)

    @property
    def max_cached(self) -> int:
        """The most tokens that it can come to hold. Its last token is never fed to the model."""
        return len(self.prompt) + self.max_new_tokens - 1

    @property
    def likely_cached(self) -> int:
        """The tokens to plan for: its completion may double, or grow by a page if that is more."""
        return min(self.length + max(len(self.completion), PAGE), self.max_cached)

    def tokens(self, start: int, end: int) -> list[int]:
        """A slice of the prompt and the completion, end to end."""
        p = len(self.prompt)
        return self.prompt[start:end] + self.completion[max(start - p, 0) : max(end - p, 0)]

    def span(self, start: int, end: int, *, logits: int) -> "Span":
        return Span(self, start, self.tokens(start, end), logits)


@dataclass(slots=True)  # a step makes one per row, and a frozen one takes three times as long
class Span:
    """The tokens of a branch from position ``start`` on, which one forward computes.

    They may go past the branch's end, with a draft or with the placeholder of a token that is still
    being sampled.
    """

    branch: Branch
    start: int
    tokens: Sequence[int]
    logits: int  # how many of its last positions must give their logits
    is_decode: bool = False  # whether it is the newest sampled token, perhaps with a draft

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Demand:
    """The most that a cache may soon be asked to hold."""

    tokens: int
    branches: int
    longest: int  # the tokens of one branch


def concatenate(spans: Sequence[Span], device: torch.device) -> ModelInput:
    tokens: list[int] = []
    positions: list[int] = []
    logit_indices: list[int] = []
    for span in spans:
        tokens += span.tokens
        positions += range(span.start, span.end)
        logit_indices += range(len(tokens) - span.logits, len(tokens))
    data = to_device(tokens + positions + logit_indices, device)  # one transfer
    return ModelInput(*data.split([len(tokens), len(positions), len(logit_indices)]))
