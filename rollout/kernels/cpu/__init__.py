"""The back end for CPUs. ``tuning`` is its pass over a shadow, and ``jit`` has its Numba kernels.

Numba takes a second to import, so the modules that need it are imported on first use.
"""

from importlib.util import find_spec

import torch
from torch import Tensor, nn

HAS_NUMBA = find_spec("numba") is not None


def is_plain_fp32(x: Tensor) -> bool:
    """Whether the fp32 kernels can read ``x``, which rules out shards and quantised tensors."""
    return HAS_NUMBA and type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32
