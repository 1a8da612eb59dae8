"""Speculation: guesses at each row's next tokens, which one forward then checks.

A position is sampled as it would be without a draft, and a guess counts only if it equals that
sample. So a drafter can change the speed, and never the result. Its choices depend on counts and
not on a clock, so a rerun makes the same ones.
"""

from collections.abc import Sequence
from typing import Protocol

import torch

from rollout.cache import Cache
from rollout.engine.row import Row


class Drafter(Protocol):
    caches: Sequence[Cache]  # any of its own, which the runner sizes as it does the policy's

    def propose(self, rows: Sequence[Row], width: int) -> list[list[int]]:
        """A draft for each decoding row. Without drafts, the forward has ``width`` tokens."""

    def clear(self) -> None:
        """Free what it holds. It can be used again afterwards."""


def step_overhead(device: torch.device) -> int:
    """The fixed cost of a forward, which is reading the weights, as a number of tokens.

    The CPU's figure is measured, and the other is an estimate.
    """
    return 20 if device.type == "cpu" else 256
