"""One call's prompts and options, checked against the model and the budget."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from rollout.distributed import groups as ranks
from rollout.engine.budget import Budget
from rollout.engine.noise import noise_key, prompt_seeds
from rollout.engine.options import Options
from rollout.engine.prompts import Ids, PromptError
from rollout.engine.row import Row


class Request:
    def __init__(
        self,
        prompts: list[Ids],
        negatives: list[Ids] | None,
        options: Options,
        context: int,
        budget: Budget,
    ) -> None:
        self.prompts, self.n = prompts, options.n
        if len(prompts) * self.n > sys.maxsize:
            raise ValueError(f"n is too large: a call has at most {sys.maxsize:,} rows")
        if negatives is not None:
            self._require_one_each("negative_prompts", negatives)
        self.negatives = (negatives or [x[-1:] for x in prompts]) if options.is_guided else None
        wanted = options.max_new_tokens
        wanted = [wanted] * len(prompts) if isinstance(wanted, int) else wanted
        self._require_one_each("max_new_tokens", wanted)
        self.max_new_tokens = [
            _fit(index, self._lengths(index), most, context, budget.cache_tokens)
            for index, most in enumerate(wanted)
        ]
        self.seeds = prompt_seeds(options.seed, len(prompts))
        self._require_one_each("seed", self.seeds)

    def __len__(self) -> int:
        return len(self.prompts) * self.n

    def rows(self, prompts: Sequence[int]) -> Iterator[Row]:
        """The rows of these prompts in order, each made only when it is about to run."""
        for i in prompts:
            prompt, *negative = (ids.tolist() for ids in self._halves(i))
            for j in range(self.n):
                new, key = self.max_new_tokens[i], noise_key(self.seeds[i], j)
                row = Row(i * self.n + j, i, prompt, new, key)
                if negative:
                    row.negative = Row(row.index, i, negative[0], new, key, row.completion)
                yield row

    def share_out(self, prompts: Sequence[int], parts: int) -> list[list[int]]:
        """These prompts in shares of about equal tokens, counting the most that each may gain."""
        costs = ((i, sum(self._lengths(i)) + self.n * self.max_new_tokens[i]) for i in prompts)
        return ranks.share_out(costs, parts)

    def most_room(self) -> int:
        """The least cache that holds any one row in either layout."""
        needs = (_room(self._lengths(i), new) for i, new in enumerate(self.max_new_tokens))
        return max(needs, default=0)

    def most_cached(self, rows: int) -> int:
        """The most cache that any ``rows`` rows can need at once, with no sharing."""
        needs = (
            sum(length + new - 1 for length in self._lengths(index))
            for index, new in enumerate(self.max_new_tokens)
        )
        return self.largest_sum(needs, rows)

    def largest_sum(self, needs: Iterable[int], rows: int) -> int:
        """Over any ``rows`` rows, given what a row of each prompt needs."""
        total = 0
        for need in sorted(needs, reverse=True)[:rows]:
            total += need * min(self.n, rows)
            rows -= min(self.n, rows)
        return total

    def _halves(self, index: int) -> list[Ids]:
        """The prompt, and with guidance its negative."""
        return [each[index] for each in (self.prompts, self.negatives) if each is not None]

    def _lengths(self, index: int) -> list[int]:
        return list(map(len, self._halves(index)))

    def _require_one_each(self, name: str, values: Sequence[object]) -> None:
        if len(values) != len(self.prompts):
            raise ValueError(f"{name} has {len(values)} entries for {len(self.prompts)} prompts")


def _room(lengths: list[int], new: int) -> int:
    return len(lengths) * (max(lengths) + new - 1)


def _fit(index: int, lengths: list[int], wanted: int, context: int, cache_tokens: int) -> int:
    """The context cuts a completion. The budget never does: it must not change the result."""
    length = max(lengths)
    new = min(wanted, context - length)
    if (needed := _room(lengths, new)) > cache_tokens:
        twice = ", twice over for guidance" * (len(lengths) > 1)
        raise PromptError(
            index,
            f"needs {needed} tokens of cache for its {length} tokens and {new} new ones{twice}, "
            f"and max_cache_tokens is {cache_tokens}. Raise that, or ask for fewer new tokens.",
        )
    return new
