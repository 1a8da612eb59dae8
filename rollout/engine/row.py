"""One sample in the making."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor


def _floats() -> "array[float]":
    return array("f")  # an eighth of a list's memory


@dataclass(eq=False, slots=True)
class Row:
    """Logits processors may read ``index``, ``prompt_index``, ``prompt`` and ``completion``."""

    index: int
    prompt_index: int
    prompt: list[int]
    max_new_tokens: int
    noise_key: int
    completion: list[int] = field(default_factory=list)
    logprobs: "array[float]" = field(default_factory=_floats)
    sampling_logprobs: "array[float]" = field(default_factory=_floats)
    entropy: "array[float]" = field(default_factory=_floats)
    logits: list[Tensor] = field(default_factory=list)
    negative: "Row | None" = None  # with guidance: another prompt, and the very same completion
    cached: int = 0  # leading tokens whose keys and values need no more computing
    finish_reason: str | None = None
    text: str | None = None
    replies: list[range] = field(default_factory=list)  # where in the completion each one stands
    is_waiting: bool = False  # for its environment
    error: str | None = None  # of its environment

    @property
    def halves(self) -> "list[Row]":
        """The sequences that it keeps in the cache."""
        return [self] if self.negative is None else [self, self.negative]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)

    @property
    def turn_start(self) -> int:
        """Where in the completion the policy's latest turn begins."""
        return self.replies[-1].stop if self.replies else 0

    @property
    def is_sampled(self) -> list[bool]:
        """For each token of the completion."""
        mask = [True] * len(self.completion)
        for reply in self.replies:
            mask[reply.start : reply.stop] = [False] * len(reply)
        return mask

    @property
    def room(self) -> int:
        """The tokens that it may still gain."""
        return self.max_new_tokens - len(self.completion)

    @property
    def most_cached(self) -> int:
        """The cache that this row can come to need. Its last token is never fed to the model."""
        return len(self.prompt) + self.max_new_tokens - 1

    def tokens(self, start: int, end: int) -> list[int]:
        """A slice of the prompt and the completion, end to end."""
        p = len(self.prompt)
        return self.prompt[start:end] + self.completion[max(start - p, 0) : max(end - p, 0)]


@dataclass(frozen=True, slots=True)
class Span:
    """The positions ``start`` to ``end`` of a row, which one forward computes."""

    row: Row
    start: int
    end: int
    keep: int  # the last so many positions give their logits
    draft: Sequence[int] = ()  # the tokens past the row's end

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def is_decoding(self) -> bool:
        """Whether it holds no prompt or reply, so that each of its tokens gives logits."""
        return bool(self.row.completion) and self.keep == len(self)

    @property
    def tokens(self) -> list[int]:
        return [*self.row.tokens(self.start, self.end), *self.draft]
