"""Linear layers with one input, as a kernel's argument: their weights, biases and adapters.

Shapes: ``x [m, k]`` and ``out [m, n]`` in fp32. The layers' outputs lie side by side in ``out``.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from rollout.kernels.cpu import MATVEC_ROWS
from rollout.kernels.cpu.jit.calls import caller_of, code_address, linked
from rollout.kernels.cpu.jit.compiler import Array, kernel, use_torch_threads
from rollout.kernels.cpu.jit.low_rank import Packed, add_low_rank, pack
from rollout.kernels.cpu.jit.matmul import SIGNATURE, matmul_for
from rollout.kernels.cpu.jit.matvec import matvec_for
from rollout.kernels.cpu.jit.tiles import PORTABLE_TILE, native_tile
from rollout.kernels.forwards import Projection, stacked_bias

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
    """``x @ torch.cat(weights).T + bias`` and any adapters. It reads contiguous weights in place.

    With ``invariant``, a row's output has the same bits with any other rows.
    """

    def __init__(self, projections: Sequence[Projection], invariant: bool = False) -> None:
        layers = [each.base for each in projections]
        self._weights = weights = [x.weight.detach() for x in layers]  # the table has addresses
        self._features, self._outputs = weights[0].shape[1], sum(map(len, weights))
        dtype, bias, tile = weights[0].dtype, stacked_bias(layers), native_tile()
        matvec_rows = MATVEC_ROWS if tile else sys.maxsize
        if invariant:
            matvec_rows, tile = 0, tile or PORTABLE_TILE
        self.operands = Operands(
            table=np.array([(weight.data_ptr(), len(weight)) for weight in weights], np.int64),
            itemsize=dtype.itemsize,
            matvec_rows=matvec_rows,
            matvec=code_address(matvec_for(dtype.itemsize)) if matvec_rows else 0,
            matmul=code_address(matmul_for(tile, dtype)) if tile else 0,
            bias=np.empty(0, np.float32) if bias is None else bias.float().numpy(),
            adapters=pack(projections, tile or PORTABLE_TILE),
        )

    def __call__(self, x: Tensor) -> Tensor:
        """From ``[..., k]`` to ``[..., n]``, in fp32 so that half precision is rounded once."""
        k, n = self._features, self._outputs
        if x.shape[-1] != k:
            raise ValueError(f"a linear layer of {k} features got {x.shape[-1]}")
        out = x.new_empty(*x.shape[:-1], n, dtype=torch.float32)
        if x.numel():
            rows = np.ascontiguousarray(x.float().numpy(force=True)).reshape(-1, k)
            _project(rows, self.operands, out.numpy().reshape(-1, n), use_torch_threads())
        return out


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
