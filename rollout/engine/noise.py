"""Counter-based random numbers.

A sample's noise is a pure function of its key and its position in the completion. It is made with
integer arithmetic alone, so it is the same on every device and in every batch.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.distributed.groups import global_rank

# The constants of SplitMix64, as signed 64-bit numbers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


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
    streams = _mix(keys + positions * _STEP)
    bits = _mix(streams[:, None] + torch.arange(1, count + 1, device=keys.device) * _STEP)
    # The large values, which let rare tokens win, come from near 0, where fp32 is finest.
    uniform = ((_shift(bits, 11).float() + 0.5) * 2.0**-53).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _MULTIPLIERS[0]
    x = (x ^ _shift(x, 27)) * _MULTIPLIERS[1]
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    """A logical right shift: ``>>`` on int64 copies the sign."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
