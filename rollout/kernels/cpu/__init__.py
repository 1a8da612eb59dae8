"""The back end for CPUs. ``tuning`` is its pass over a shadow, and ``jit`` has its Numba kernels.

Numba takes a second to import, so the modules that need it are imported on first use.
"""

import os
import sys
from importlib.util import find_spec

import torch
from torch import Tensor, nn

HAS_NUMBA = find_spec("numba") is not None
READABLE_DTYPES = (torch.float32, torch.bfloat16)
# Up to this many rows, the cost is all in reading the weights, and our matvec kernel is fastest.
MATVEC_ROWS = 4


def require_own_threads() -> None:
    """GNU OpenMP's threads do not survive a fork. Numba would kill this process for using them."""
    compiler = sys.modules.get("rollout.kernels.cpu.jit.compiler")
    if compiler is not None and compiler.OPENMP_PROCESS not in (None, os.getpid()):
        raise RuntimeError(
            "this process was forked from one that had run rollout on a CPU, and cannot use its "
            'threads. Start it with multiprocessing.get_context("spawn").'
        )


def is_readable(x: Tensor) -> bool:
    """Whether our kernels can read ``x``, which rules out shards and quantised tensors."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu
    return HAS_NUMBA and is_plain and x.dtype in READABLE_DTYPES


def is_plain_fp32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and is_readable(x)
