"""Training examples, and the randomness of a run.

All of it is a function of the seed and the step, so a resumed run needs no random state.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch


@dataclass(frozen=True)
class Example:
    prompt: str | list[dict[str, Any]]  # as typed
    tokens: list[int]
    columns: dict[str, Any]  # the dataset's other ones
    where: str  # such as "prompts.csv, line 7"


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed for one use."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def permutation(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def batch_at(examples: Sequence[Example], step: int, size: int, seed: int | None) -> list[Example]:
    """The batch that follows ``step`` others. Epochs run on end to end, shuffled given a seed."""
    places = (divmod(i, len(examples)) for i in range(step * size, (step + 1) * size))
    return [examples[_order(len(examples), seed, epoch)[i]] for epoch, i in places]


def fingerprint(examples: Sequence[Example]) -> str:
    """Changes with the prompts' tokens or their order."""
    digest = hashlib.sha256()
    for example in examples:
        digest.update(json.dumps(example.tokens).encode())
    return digest.hexdigest()


@lru_cache(maxsize=1)
def _order(count: int, seed: int | None, epoch: int) -> Sequence[int]:
    if seed is None:
        return range(count)
    return permutation(count, derive_seed(seed, "epoch", epoch)).tolist()
