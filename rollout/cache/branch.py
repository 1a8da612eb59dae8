"""What a cache holds, and what one forward computes of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout.kernels.device import to_device
from rollout.models.layout import ImageInput, Layout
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
    layout: Layout | None = None  # of its images, while it is in the cache

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)

    @property
    def max_cached(self) -> int:
        """The most tokens that it can come to hold. Its last token is never fed to the model."""
        return len(self.prompt) + self.max_new_tokens - 1

    @property
    def likely_cached(self) -> int:
        """The tokens to plan for."""
        return len(self.prompt) + int(likely_completion(len(self.completion), self.max_new_tokens))

    def tokens(self, start: int, end: int) -> list[int]:
        """A slice of the prompt and the completion, end to end."""
        p = len(self.prompt)
        return self.prompt[start:end] + self.completion[max(start - p, 0) : max(end - p, 0)]

    def span(self, start: int, end: int, *, logits: int) -> "Span":
        return Span(self, start, self.tokens(start, end), logits)


def likely_completion(length: Any, limit: Any) -> Any:
    """A completion may double, or grow by a page if that is more. It takes numbers or arrays."""
    return np.minimum(length + np.maximum(length, PAGE), limit - 1)


@dataclass(slots=True)
class Span:
    """The tokens of a branch from position ``start`` on, which one forward computes.

    They may go past the branch's end, with a draft or with the placeholder of a token that is still
    being sampled.
    """

    branch: Branch
    start: int
    tokens: Sequence[int]
    logits: int  # how many of its last positions must give their logits

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(slots=True)
class Spans:
    """All the spans of one forward, as arrays. Iterating gives each as a ``Span``."""

    branches: list[Branch]
    starts: np.ndarray
    counts: np.ndarray  # of tokens
    logits: np.ndarray
    tokens: np.ndarray  # [t], end to end
    is_decode: bool  # whether each span is a newest sampled token, perhaps with a draft
    # The runner sets these two, if any of the branches has an image.
    shifts: np.ndarray | int = 0  # of each span's positions, in a decode step
    images: ImageInput | None = None  # in any other

    @classmethod
    def of(cls, spans: Sequence[Span], *, is_decode: bool = False) -> "Spans":
        sizes = np.array([(x.start, len(x), x.logits) for x in spans], np.int64).reshape(-1, 3)
        tokens = np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int64)
        starts, counts, logits = sizes.T
        return cls([span.branch for span in spans], starts, counts, logits, tokens, is_decode)

    def __len__(self) -> int:
        return len(self.branches)

    def __iter__(self) -> Iterator[Span]:
        tokens, columns = self.tokens.tolist(), (self.starts, self.firsts, self.counts, self.logits)
        rows = zip(self.branches, *(column.tolist() for column in columns), strict=True)
        for branch, start, first, count, logits in rows:
            yield Span(branch, start, tokens[first : first + count], logits)

    def __add__(self, other: "Spans") -> "Spans":
        names = "starts", "counts", "logits", "tokens"
        arrays: Any = {x: np.concatenate([getattr(self, x), getattr(other, x)]) for x in names}
        is_decode = self.is_decode and other.is_decode
        return Spans(self.branches + other.branches, **arrays, is_decode=is_decode)

    @property
    def firsts(self) -> np.ndarray:
        """Where each span starts among the forward's tokens."""
        return self.counts.cumsum() - self.counts

    @property
    def positions(self) -> np.ndarray:
        """``[t]``."""
        return ranges(self.starts + self.shifts, self.counts)

    @property
    def logit_indices(self) -> np.ndarray:
        """``[k]``: the tokens whose logits are wanted."""
        return ranges(self.counts.cumsum() - self.logits, self.logits)

    def as_input(self, device: torch.device) -> ModelInput:
        parts = self.tokens, self.positions, self.logit_indices
        data = to_device(np.concatenate(parts), device)  # one transfer
        tokens, positions, logit_indices = data.split(list(map(len, parts)))
        arguments = self.images.arguments if self.images else {}
        return ModelInput(tokens, positions, logit_indices, arguments=arguments)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each ``range(start, start + count)``, end to end."""
    shifts = (starts - counts.cumsum() + counts).repeat(counts)
    return shifts + np.arange(len(shifts))


class Demand(NamedTuple):
    """The most that a cache may soon be asked to hold."""

    tokens: int
    branches: int
    longest: int  # the tokens of one branch
    logits: int  # of one forward
