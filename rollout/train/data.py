"""Training examples, their samples, and the randomness of a run.

All randomness is a function of the seed and the step, so a resumed run needs no random state.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import torch

from rollout.environments.transcript import Conversation
from rollout.result import Rollouts


@dataclass(frozen=True)
class Example:
    """One row of the dataset."""

    prompt: str | list[dict[str, Any]]  # as typed
    tokens: list[int]
    columns: dict[str, Any]  # the row's other cells
    where: str  # such as "prompts.csv, line 7"
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    """One completion of an example, as rewards and logs see it."""

    example: Example
    text: str
    tokens: list[int]
    conversation: Conversation | None = None  # with an environment


@dataclass(frozen=True)
class Position:
    """How far a run has come."""

    step: int  # the steps done
    steps: int  # in the whole run
    epoch: float  # the passes over the dataset so far


@dataclass
class Rewards:
    """What the rewards say of a batch. The first three have one entry per sample."""

    totals: list[float]  # the weighted sums
    parts: dict[str, list[float | None]] = field(default_factory=dict)  # by their metrics' names
    table_columns: dict[str, list[Any]] = field(default_factory=dict)  # for the table of samples
    logged: dict[str, list[float]] = field(default_factory=dict)  # what ``log_metric`` was given
    names: list[str] = field(default_factory=list)  # of the rewards

    @property
    def by_name(self) -> dict[str, list[float | None]]:
        """Each reward's own scores, without the other numbers that it returned."""
        return {name: self.parts[f"reward/{name}"] for name in self.names}


def samples_of(
    examples: Sequence[Example], out: Rollouts, conversations: Sequence[Conversation] = ()
) -> list[Sample]:
    """The rows of ``out``, whose prompts are ``examples``."""
    rows = zip(out.prompt_index.tolist(), out.texts or (), out.completions, strict=True)
    return [
        Sample(examples[index], text, tokens, conversation)
        for (index, text, tokens), conversation in zip_longest(rows, conversations)
    ]


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed that depends on the run's ``seed`` and on what it is for."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def permutation(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def batch_at(examples: Sequence[Example], step: int, size: int, seed: int | None) -> list[Example]:
    """The batch of a step, counted from 0. Epochs run end to end, and a ``seed`` shuffles each."""
    places = (divmod(i, len(examples)) for i in range(step * size, (step + 1) * size))
    return [examples[_order(len(examples), seed, epoch)[i]] for epoch, i in places]


def fingerprint(examples: Sequence[Example]) -> str:
    """A hash of the prompts' tokens and their order."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(example.tokens).encode())
    return digest.hexdigest()


@lru_cache(maxsize=1)
def _order(count: int, seed: int | None, epoch: int) -> Sequence[int]:
    if seed is None:
        return range(count)
    return permutation(count, derive_seed(seed, "epoch", epoch)).tolist()
