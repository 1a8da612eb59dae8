"""Linear layers with one input, as a kernel's argument: their weights, biases and adapters.

Shapes: ``x [m, k]`` and ``out [m, n]`` in fp32. The layers' outputs lie side by side in ``out``.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
from torch import Tensor

from rollout.kernels.cpu.jit.calls import caller_of, code_address, linked
from rollout.kernels.cpu.jit.compiler import Array, kernel, use_torch_threads
from rollout.kernels.cpu.jit.low_rank import NO_ADAPTERS, Adapter, Packed, add_low_rank, pack
from rollout.kernels.cpu.jit.matmul import SIGNATURE, matmul_for
from rollout.kernels.cpu.jit.matvec import matvec_for
from rollout.kernels.cpu.jit.tiles import Tile

_call_product, _add_low_rank = caller_of(SIGNATURE), linked(add_low_rank)


class Operands(NamedTuple):
    """All that ``project`` reads."""

    table: Array  # each weight's address and number of rows
    itemsize: int
    matvec_rows: int  # the most rows of ``x`` that go to ``matvec``
    matvec: int  # these two are the addresses of kernels
    matmul: int
    bias: Array  # [n], or empty
    adapters: Packed


class StackedProduct:
    """``out = x @ torch.cat(weights).T + bias``, on contiguous weights where they lie.

    Args:
        tile: That of the matmul kernel. Only the matvec kernel, with no adapters, needs none.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        tile: Tile | None,
        matvec_rows: int,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self._weights = [weight.detach() for weight in weights]  # the table has only addresses
        dtype, self._features = weights[0].dtype, weights[0].shape[1]
        self.operands = Operands(
            table=np.array([(weight.data_ptr(), len(weight)) for weight in weights], np.int64),
            itemsize=dtype.itemsize,
            matvec_rows=matvec_rows,
            matvec=code_address(matvec_for(dtype.itemsize)) if matvec_rows else 0,
            matmul=code_address(matmul_for(tile, dtype)) if tile else 0,
            bias=np.empty(0, np.float32) if bias is None else bias.float().numpy(),
            adapters=pack(adapters, tile) if adapters and tile else NO_ADAPTERS,
        )

    def __call__(self, x: Array, out: Array) -> None:
        if x.shape[1] != self._features:
            raise ValueError(f"a linear layer of {self._features} features got {x.shape[1]}")
        _project(x, self.operands, out, use_torch_threads())


@numba.njit
def project(x: Array, operands: Operands, out: Array, workers: int) -> None:
    product = operands.matvec if len(x) <= operands.matvec_rows else operands.matmul
    _call_product(product, (x, operands.table, operands.itemsize, out, workers))
    bias, adapters = operands.bias, operands.adapters
    for i in range(len(out)):
        for j in range(len(bias)):
            out[i, j] += bias[j]
    if adapters.ranks:
        down, up, numbers, ranks, product = adapters
        _add_low_rank((x, down, up, numbers, ranks, product, out, workers))


@kernel(calls_parallel=True)
def _project(x: Array, operands: Operands, out: Array, workers: int) -> None:
    project(x, operands, out, workers)
