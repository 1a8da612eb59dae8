"""A request: the checked prompts and options of one ``generate``, ``stream`` or ``add`` call."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from rollout.cache.branch import Branch
from rollout.distributed.ranks import split_by_cost
from rollout.engine.noise import noise_key
from rollout.engine.prompts import TokenIds
from rollout.engine.row import Row, RowSettings
from rollout.models.chat import Message
from rollout.models.history import Chat


@dataclass(frozen=True)
class Request:
    """Each list has one entry per prompt. ``RequestChecker`` makes it."""

    prompts: list[TokenIds]
    negatives: list[TokenIds] | None  # with guidance
    max_new_tokens: list[int]  # cut to fit the model's context
    seeds: Sequence[int]
    settings: RowSettings
    selected: Sequence[int]  # the indices of the prompts to run: all, unless it has been split
    chats: Sequence[list[Message]] = ()  # a prompt's messages, if its turns follow the template

    def __len__(self) -> int:
        """The number of rows to run."""
        return len(self.selected) * self.n

    @property
    def n(self) -> int:
        return self.settings.options.n

    @property
    def branches_per_row(self) -> int:
        return 1 if self.negatives is None else 2

    def rows(self, first_id: int = 0, first_prompt_id: int = 0) -> Iterator[Row]:
        """Make the rows one by one, with ids that go on from those of earlier requests."""
        for i in self.selected:
            prompts = list(map(list, self._branch_prompts(i)))
            for j in range(self.n):
                completion: list[int] = []
                yield Row(
                    index=i * self.n + j,
                    prompt_index=i,
                    id=first_id + i * self.n + j,
                    prompt_id=first_prompt_id + i,
                    settings=self.settings,
                    first_key=noise_key(self.seeds[i], j),
                    chat=Chat(self.chats[i]) if self.chats and self.chats[i] else None,
                    branches=[Branch(x, completion, self.max_new_tokens[i]) for x in prompts],
                )

    def split(self, parts: int) -> list["Request"]:
        """Parts of about equal work, counting each row as if it ran to its limit."""
        costs = (
            (i, sum(self._prompt_lengths(i)) + self.n * self.max_new_tokens[i])
            for i in self.selected
        )
        return [replace(self, selected=indices) for indices in split_by_cost(costs, parts)]

    def max_cached(self, rows: int, new_tokens: int = sys.maxsize) -> int:
        """The most cached tokens that any ``rows`` rows can need at once, if they share nothing.

        Args:
            new_tokens: Count no row as having more than these.
        """
        needs = []
        for i in self.selected:
            new = min(self.max_new_tokens[i], new_tokens)
            needs.append(sum(length + new - 1 for length in self._prompt_lengths(i)))
        return self.largest_sum(needs, rows)

    def largest_row(self) -> int:
        """The fewest cached tokens that hold any one row, in either layout."""
        needs = (
            cache_for_row(self._prompt_lengths(i), self.max_new_tokens[i]) for i in self.selected
        )
        return max(needs, default=0)

    def largest_sum(self, needs: Iterable[int], rows: int) -> int:
        """The most that any ``rows`` rows need together, given the need of a row of each prompt."""
        total = 0
        for need in sorted(needs, reverse=True)[:rows]:
            count = min(self.n, rows)
            total, rows = total + need * count, rows - count
        return total

    def _branch_prompts(self, index: int) -> list[TokenIds]:
        if self.negatives is None:
            return [self.prompts[index]]
        return [self.prompts[index], self.negatives[index]]

    def _prompt_lengths(self, index: int) -> list[int]:
        return list(map(len, self._branch_prompts(index)))


def cache_for_row(prompt_lengths: Sequence[int], new_tokens: int) -> int:
    """The tokens that a row takes in the padded layout, which pads its branches to one length."""
    return len(prompt_lengths) * (max(prompt_lengths) + new_tokens - 1)
