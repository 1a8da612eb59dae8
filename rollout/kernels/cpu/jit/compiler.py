"""What the Numba kernels share: compiler options, torch's threads and a few instructions.

Numba compiles a kernel for the processor at hand, once, and caches it on disk. It notices a change
to the kernel's own file alone, so delete ``__pycache__`` after changing this one.

Numba optimises a kernel once more for its cache, and a first run must round as later ones do. So
only ``accumulate`` may be reordered, and a sum of constant length is written out as LLVM code.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, overload
from numpy import float32 as f32
from torch import Tensor

Array = np.ndarray

# NaN must still come through, to be reported.
OPTIONS: dict[str, Any] = {"fastmath": {"contract", "nsz"}, "error_model": "numpy"}


_shared = threading.local()  # as Numba's count is
_TURN = threading.Lock()


def share_threads() -> int:
    """Give Numba as many threads as torch has, and return the number."""
    threads = torch.get_num_threads()
    if getattr(_shared, "threads", None) != threads:
        _shared.threads, _shared.workers = threads, min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_shared.workers)
        if torch.get_num_threads() != threads:  # Numba's first use resets OpenMP, which is torch's
            torch.set_num_threads(threads)
    return _shared.workers


share_threads()  # loading a parallel kernel is a first use too


def threaded(kernel: Any, *signature: str) -> Any:
    """Compiles a kernel with a ``prange`` in it."""
    compiled = numba.njit(*signature, parallel=True, cache=True, **OPTIONS)(kernel)

    def in_turn(*arguments: Any) -> None:
        with _TURN:
            compiled(*arguments)

    # Without OpenMP, Numba uses a pool that aborts the process if two threads enter it at once.
    return in_turn if numba.threading_layer() == "workqueue" else compiled


def specialised(*constants: int) -> Callable[[Any], Any]:
    """``threaded``, for a kernel that closes over ``constants``, under a name that has them in it.

    Numba's symbols and cache files go by name, so one variant could be loaded for another.
    """

    def build(kernel: Any) -> Any:
        kernel.__qualname__ = "_".join(map(str, (kernel.__name__, *constants)))
        return threaded(kernel)

    return build


def as_array(x: Tensor) -> Array:
    """The same memory. NumPy has no bf16, so that comes as its bits, for ``widen``."""
    x = x.view(torch.uint16) if x.dtype == torch.bfloat16 else x
    return (x.detach() if x.requires_grad else x).numpy()  # force=True costs four more operations


def empty(*shape: int) -> tuple[Tensor, Array]:
    """fp32 room, both ways. NumPy's is aligned by chance, and MKL's rounding depends on that."""
    room = torch.empty(shape, dtype=torch.float32, device="cpu")
    return room, room.numpy()


def address_table(weights: Sequence[Tensor]) -> Array:
    """Where each one starts, and its rows. It is good only as long as the weights are held."""
    return np.array([(weight.data_ptr(), len(weight)) for weight in weights], np.int64)


def widen(x: Any) -> Any:
    """In a kernel: an fp32 number as it is, or a bf16 one from its bits."""


@overload(widen, inline="always")
def _widen(x):  # type: ignore[no-untyped-def]
    if x == types.uint16:
        return lambda x: np.uint32(np.uint32(x) << np.uint32(16)).view(f32)
    return lambda x: x


@intrinsic
def accumulate(context: Any, total: Any, x: Any) -> Any:
    """``total + x`` in fp32, as a reduction that vectorises."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.fadd(*values, flags=("reassoc", "contract", "nsz"))

    return types.float32(types.float32, types.float32), generate


@intrinsic
def maximum(context: Any, a: Any, b: Any) -> Any:
    """The larger of two fp32 numbers, as a reduction that vectorises. It may drop a NaN."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32")
        return builder.call(function, values, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), generate


@intrinsic
def _pointer(context: Any, address: Any, like: Any) -> Any:
    kind = types.CPointer(like.dtype)  # type: ignore[attr-defined]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(types.int64, like), generate


@numba.njit(inline="always")
def array_at(address: int, size: int, like: Array) -> Array:
    return numba.carray(_pointer(address, like), size)


@numba.njit(inline="always", **OPTIONS)
def exp(x: Any) -> Any:
    """``exp(x)`` for ``x <= 0``, in arithmetic that vectorises, which libm's does not."""
    x = f32(-87) if x < f32(-87) else x
    n = np.floor(x * f32(1.442695041) + f32(0.5))
    r = x - n * f32(0.693147181)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * np.int32((np.int32(n) + np.int32(127)) << np.int32(23)).view(f32)


def prefetch_code(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start loading a cache line into L2. Any address is safe."""
    i32 = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [ir.PointerType(), i32, i32, i32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, i32(0), i32(2), i32(1)])
