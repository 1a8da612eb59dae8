"""Attention, matrix products, norms and the log-softmax.

``reference`` has plain PyTorch for any device. ``cpu`` and ``cuda`` have faster twins of it. The
modules at this level choose among them, and ``tuning`` swaps a back end's modules into a shadow.
"""

from typing import Any

import torch


def to_device(integers: Any, device: torch.device) -> torch.Tensor:
    """An int64 tensor on ``device``. ``torch.tensor(device=...)`` would wait for a GPU's queue."""
    return torch.tensor(integers, dtype=torch.long).to(device, non_blocking=True)
