"""A run's datasets: the parts that it trains on, their order, and the sets that it evaluates on."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache

from rollout.data.examples import Example, derive_seed, fingerprint, permutation
from rollout.data.task import Task
from rollout.engine.checker import RequestChecker
from rollout.engine.options import Options


@dataclass(frozen=True)
class Mix:
    """A run on one dataset has one part. All parts are sampled alike, and each evaluation apart."""

    parts: list[Task]
    evaluations: list[Task] = field(default_factory=list)

    @property
    def tasks(self) -> list[Task]:
        return [*self.parts, *self.evaluations]

    @property
    def sampling(self) -> Options:
        return self.parts[0].sampling

    @cached_property
    def examples(self) -> list[Example]:
        """Of all parts, with those that are left out."""
        return [example for part in self.parts for example in part.examples]

    @property
    def held_out(self) -> list[Example]:
        return [example for task in self.evaluations for example in task.examples]

    @property
    def left_out(self) -> list[int]:
        """The indices of the ``examples`` that are also held out."""
        indices, start = list[int](), 0
        for part in self.parts:
            indices += (start + index for index in part.left_out)
            start += len(part.examples)
        return indices

    @property
    def has_agent(self) -> bool:
        return any(part.environments.has_agent for part in self.parts)

    @property
    def has_turns(self) -> bool:
        return any(part.environments.has_turns for part in self.parts)

    @property
    def largest_row(self) -> int:
        return max(task.largest_row for task in self.tasks)

    @property
    def stop_tokens(self) -> list[int]:
        return sorted({token for part in self.parts for token in part.stop_tokens})

    def part_of(self, example: Example) -> Task:
        return next(part for part in self.parts if part.key == example.part)

    def encoded(self, checker: RequestChecker, batch_size: int = 0) -> "Mix":
        """With each prompt's tokens, if the model and the memory can take their rows."""
        advice = "Lower batch_size, n or max_generated_tokens.", "Lower eval.limit or eval.n."
        return Mix(
            [part.encoded(checker, batch_size, advice[0]) for part in self.parts],
            [task.encoded(checker, len(task.examples), advice[1]) for task in self.evaluations],
        )

    @cached_property
    def fingerprints(self) -> list[str]:
        """Of each part's prompts. Those that are left out count, as a stage may hold out others."""
        return [fingerprint(part.examples) for part in self.parts]

    @property
    def fingerprint(self) -> str:
        """Of all that decides which prompts an ``Order`` draws, but for the seed."""
        if len(self.parts) == 1:
            return self.fingerprints[0]
        return hashlib.sha256(repr((self.fingerprints, _shares(self.parts))).encode()).hexdigest()


class Order:
    """Which prompt a run draws at each place. A ``seed`` shuffles each epoch of each part.

    Parts take turns by the quota method of Balinski and Young. So after any number of draws, each
    part's count is its exact share, rounded up or down.
    """

    def __init__(self, parts: Sequence[Task], seed: int | None) -> None:
        self.examples = [part.to_train_on() for part in parts]
        self.firsts = [0] * len(parts)  # how many of each an earlier stage has drawn
        self._seed, self._shares = seed, _shares(parts)
        self._counts = [[0] * len(parts)]  # after each number of draws. The turns then repeat

    def example_at(self, place: int) -> Example:
        before, after = self.drawn(place), self.drawn(place + 1)
        part = next(index for index, count in enumerate(before) if after[index] > count)
        examples = self.examples[part]
        epoch, index = divmod(before[part], len(examples))
        return examples[_order_in_epoch(len(examples), self._seed, epoch)[index]]

    def drawn(self, place: int) -> list[int]:
        """How many prompts each part has given before this place."""
        shares, total = self._shares, sum(self._shares)
        rounds, rest = divmod(place, total)
        while (draws := len(self._counts)) <= rest:
            counts = list(self._counts[-1])
            have_room = [i for i, x in enumerate(shares) if counts[i] * total < x * draws]
            counts[min(have_room, key=lambda i: (counts[i] + 1) / shares[i])] += 1
            self._counts.append(counts)
        each = zip(self.firsts, shares, self._counts[rest], strict=True)
        return [first + rounds * share + count for first, share, count in each]


@lru_cache(maxsize=256)  # each part is in an epoch of its own
def _order_in_epoch(count: int, seed: int | None, epoch: int) -> Sequence[int]:
    if seed is None:
        return range(count)
    return permutation(count, derive_seed(seed, "epoch", epoch)).tolist()


def _shares(parts: Sequence[Task]) -> list[int]:
    """The smallest whole numbers in the ratio of the weights."""
    weights = [Fraction(str(part.weight)) for part in parts]
    whole = [int(x * math.lcm(*(each.denominator for each in weights))) for x in weights]
    return [x // math.gcd(*whole) for x in whole]
