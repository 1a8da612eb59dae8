"""How the kernels are compiled and cached, and how they get torch's threads and tensors."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor

from rollout.errors import log_once
from rollout.kernels.device import compilation

Array = np.ndarray

# NaN must still come through, to be reported. Numba optimises a kernel once more for its cache,
# and a first run must round as later ones do, so sums may not be reordered either.
OPTIONS: dict[str, Any] = {"fastmath": {"contract", "nsz"}, "error_model": "numpy"}

_COMPILING = "Compiling the CPU kernels. That takes up to a minute, the first time only."
_NO_CACHE = (
    "The CPU kernels cannot be cached, so each process compiles them again. Set NUMBA_CACHE_DIR to "
    "a folder that can be written to."
)
_this_thread = threading.local()  # Numba keeps a thread count for each calling thread
_POOL_LOCK = threading.Lock()


def use_torch_threads() -> int:
    """Give Numba as many threads as torch has, and return the number."""
    threads = torch.get_num_threads()
    if getattr(_this_thread, "torch_threads", None) != threads:
        _this_thread.torch_threads = threads
        _this_thread.workers = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_this_thread.workers)
        if torch.get_num_threads() != threads:  # Numba's first use resets OpenMP, which is torch's
            torch.set_num_threads(threads)
    return _this_thread.workers


use_torch_threads()  # loading a parallel kernel counts as a first use too
OPENMP_PROCESS = os.getpid() if numba.threading_layer() == "omp" else None


class _CompilationListener(event.Listener):
    """Says that our kernels are compiling, and times it. Loading one from the disk is no event."""

    def __init__(self) -> None:
        self._starts: list[float] = []  # a kernel's helpers compile inside it. Numba holds a lock

    def on_start(self, compile_event: Any) -> None:
        if self._is_ours(compile_event):
            self._starts.append(time.perf_counter())
            log_once("compiling", _COMPILING)

    def on_end(self, compile_event: Any) -> None:
        if self._is_ours(compile_event):
            start = self._starts.pop()
            if not self._starts:
                compilation.seconds += time.perf_counter() - start

    def _is_ours(self, compile_event: Any) -> bool:
        return str(compile_event.data["dispatcher"].py_func.__module__).startswith(__package__)


event.register("numba:compile", _CompilationListener())


def kernel(
    *signatures: str,
    parallel: bool = False,
    calls_parallel: bool = False,
    constants: Sequence[int] = (),
) -> Callable[[Any], Any]:
    """Compile a function that Python calls, and cache it on disk.

    Args:
        signatures: Without them, it is compiled again for each new kind of strides.
        parallel: Whether it has a ``prange`` in it.
        calls_parallel: Whether it calls a kernel that has.
        constants: The values that it closes over, which tell its variants apart. It must close
            over no compiled function, or no other process will find it in the cache.
    """

    def decorate(function: Any) -> Any:
        # Numba's symbols and cache files go by name, and it notices a change only in the function's
        # own file. So the name says which variant this is, and from which source it was built.
        name_parts = (function.__name__, *constants, _source_digest())
        function.__qualname__ = "_".join(map(str, name_parts))
        arguments = [list(signatures)] if signatures else []
        try:
            compiled = numba.njit(*arguments, parallel=parallel, cache=True, **OPTIONS)(function)
        except RuntimeError:  # Numba found no folder that it can write to
            log_once("no cache", _NO_CACHE)
            compiled = numba.njit(*arguments, parallel=parallel, **OPTIONS)(function)
        # Without OpenMP, Numba uses a pool that aborts the process if two threads enter it at once.
        needs_lock = (parallel or calls_parallel) and numba.threading_layer() == "workqueue"
        return _locked(compiled) if needs_lock else compiled

    return decorate


@cache
def _source_digest() -> str:
    """A hash of all the files in this folder."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.blake2b(b"".join(sources), digest_size=6).hexdigest()


def _locked(function: Callable[..., None]) -> Callable[..., None]:
    @wraps(function, updated=())
    def call(*arguments: Any) -> None:
        with _POOL_LOCK:
            function(*arguments)

    return call


def empty(*shape: int) -> tuple[Tensor, Array]:
    """New fp32 memory, as a tensor and as an array.

    torch allocates it, because NumPy's alignment varies and MKL's rounding depends on that.
    """
    tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
    return tensor, tensor.numpy()
