"""One call's prompts and options, checked against the model and the budget."""

from collections.abc import Iterator, Sequence

from rollout.budget import Budget
from rollout.noise import noise_key, prompt_seeds
from rollout.options import Options
from rollout.prompts import PromptError
from rollout.row import Row


class Request:
    def __init__(
        self, prompts: list[list[int]], options: Options, context: int, budget: Budget
    ) -> None:
        self.prompts, self.n = prompts, options.n
        wanted = options.max_new_tokens
        wanted = [wanted] * len(prompts) if isinstance(wanted, int) else wanted
        self._require_one_each("max_new_tokens", wanted)
        self.max_new_tokens = [
            _fit(index, len(prompt), most, context, budget.cache_tokens)
            for index, (prompt, most) in enumerate(zip(prompts, wanted, strict=True))
        ]
        self.seeds = prompt_seeds(options.seed, len(prompts))
        self._require_one_each("seed", self.seeds)

    def __len__(self) -> int:
        return len(self.prompts) * self.n

    def rows(self, first_prompt: int = 0) -> Iterator[Row]:
        """Rows in order, each made only when it is about to run."""
        for i in range(first_prompt, len(self.prompts)):
            for j in range(self.n):
                key = noise_key(self.seeds[i], j)
                yield Row(i * self.n + j, i, self.prompts[i], self.max_new_tokens[i], key)

    def most_cached(self, rows: int) -> int:
        """The most cache that any ``rows`` rows can need at once, with no sharing."""
        needs = (len(p) + new - 1 for p, new in zip(self.prompts, self.max_new_tokens, strict=True))
        total = 0
        for need in sorted(needs, reverse=True)[:rows]:
            total += need * min(self.n, rows)
            rows -= min(self.n, rows)
        return total

    def _require_one_each(self, name: str, values: Sequence[int]) -> None:
        if len(values) != len(self.prompts):
            raise ValueError(f"{name} has {len(values)} entries for {len(self.prompts)} prompts")


def _fit(index: int, length: int, wanted: int, context: int, cache_tokens: int) -> int:
    """The context cuts a completion. The budget never does: it must not change the result."""
    if length >= context:
        raise PromptError(
            index, f"has {length} tokens, which leaves no room in the model's context of {context}"
        )
    new = min(wanted, context - length)
    if length + new - 1 > cache_tokens:
        raise PromptError(
            index,
            f"needs {length + new - 1} tokens of cache for its {length} tokens and {new} new ones, "
            f"and max_cache_tokens is {cache_tokens}. Raise that, or ask for fewer new tokens.",
        )
    return new
