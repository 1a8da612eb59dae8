"""What a cache holds, and what one forward computes of it."""

from collections.abc import Sequence
from dataclasses import dataclass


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

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)

    @property
    def max_cached(self) -> int:
        """The most tokens that it can come to hold. Its last token is never fed to the model."""
        return len(self.prompt) + self.max_new_tokens - 1

    def tokens(self, start: int, end: int) -> list[int]:
        """A slice of the prompt and the completion, end to end."""
        p = len(self.prompt)
        return self.prompt[start:end] + self.completion[max(start - p, 0) : max(end - p, 0)]


@dataclass(frozen=True, slots=True)
class Span:
    """The positions of a branch from ``start`` up to ``end``, which one forward computes."""

    branch: Branch
    start: int
    end: int
    logits: int  # how many of its last positions must give their logits
    is_decode: bool = False  # whether it is the newest sampled token, perhaps with a draft
    draft: Sequence[int] = ()  # guessed tokens past the branch's end

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def tokens(self) -> list[int]:
        return [*self.branch.tokens(self.start, self.end), *self.draft]
