"""Counter-based random numbers.

A sample's noise is a pure function of its key and its position in the completion. It is made with
integer arithmetic alone, so it is the same on every device and in every batch.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.distributed.ranks import global_rank
from rollout.kernels.sampling import uniform


def prompt_seeds(seed: int | Sequence[int] | None, count: int) -> Sequence[int]:
    """One seed for each of ``count`` prompts."""
    if seed is None:
        # Ranks often share the global seed, and must not share samples.
        seed = draw_seed() * 2**32 + global_rank()
    return range(seed * 2**32, seed * 2**32 + count) if isinstance(seed, int) else seed


def draw_seed(generator: torch.Generator | None = None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


def noise_key(seed: int, sample: int) -> int:
    """The int64 key of one sample of a prompt. A seed may have any number of bits."""
    digest = hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def gumbel(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    """``[b, count]`` standard Gumbel noise. A larger ``count`` adds columns and changes none."""
    # The large values, which let rare tokens win, come from near 0, where fp32 is finest.
    return -torch.log(-torch.log1p(-uniform(keys, positions, count)))
