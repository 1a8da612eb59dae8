"""Speculation: guesses at each row's next tokens, which one forward then checks.

A position is sampled as it would be without a draft, and a guess counts only if it equals that
sample. So a drafter can change the speed, and never the result. It goes by counts, not by a clock.
"""

from collections.abc import Sequence
from typing import Protocol

import torch

from rollout.engine.row import Row


class Drafter(Protocol):
    def propose(self, rows: Sequence[Row], width: int) -> list[list[int]]:
        """A draft for each decoding row. ``width`` is the forward's tokens without any."""

    def close(self) -> None:
        """Free what it holds."""


def step_overhead(device: torch.device) -> int:
    """A forward of ``t`` tokens takes about as long as ``step_overhead + t`` tokens of a large one.

    That is the reading of the weights. The CPU's figure is measured, and the other is an estimate.
    """
    return 20 if device.type == "cpu" else 256
