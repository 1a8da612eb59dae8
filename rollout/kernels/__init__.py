"""Tuned linear layers, attention and norms: tensors in, tensors out."""

from importlib.util import find_spec
from typing import Any

import torch

# Numba takes a second to import, so the kernels that need it are imported on first use.
HAS_NUMBA = find_spec("numba") is not None


def to_device(integers: Any, device: torch.device) -> torch.Tensor:
    """``torch.tensor(integers, device=device)`` would wait for all that a GPU has yet to do."""
    return torch.tensor(integers, dtype=torch.long).to(device, non_blocking=True)
