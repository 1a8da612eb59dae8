"""What the Numba kernels share: their compiler options, and torch's threads.

Numba compiles a kernel for the processor at hand, once, and caches it on disk. It notices a change
to the kernel's own file alone, so delete ``__pycache__`` after changing this one.
"""

from typing import Any

import numba
import torch

# Sums may be reordered, so that they vectorise. NaN must still come through, to be reported.
OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def share_threads() -> int:
    """Give Numba as many threads as torch has, and return the number."""
    threads = torch.get_num_threads()
    workers = min(threads, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(workers)
    if torch.get_num_threads() != threads:  # Numba's first use resets OpenMP, which torch shares
        torch.set_num_threads(threads)
    return workers
