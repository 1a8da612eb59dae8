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
from rollout.kernels.cpu.jit.low_rank import add_low_rank
from rollout.kernels.cpu.jit.matmul import SIGNATURE, matmul_for
from rollout.kernels.cpu.jit.matvec import matvec_for
from rollout.kernels.cpu.jit.tiles import Tile

_call_product, _add_low_rank = caller_of(SIGNATURE), linked(add_low_rank)


class Matrices(NamedTuple):
    """Contiguous weights of one dtype, and the addresses of the kernels that multiply by them."""

    table: Array  # each weight's address and number of rows
    itemsize: int
    matvec_rows: int  # the most rows of ``x`` that go to ``matvec``
    matvec: int
    matmul: int


class Operands(NamedTuple):
    """All that ``project`` reads. Without adapters, ``blocks`` is empty."""

    base: Matrices
    bias: Array  # [n], or empty
    down: Matrices  # the adapters' first matrices, stacked into one
    up: Array  # this and the next are those of ``add_low_rank``
    blocks: Array


class StackedProduct:
    """``out = x @ torch.cat(weights).T + bias``, on the weights where they lie.

    Args:
        tile: That of the matmul kernel. It is not needed if every ``x`` goes to the matvec kernel.
    """

    def __init__(
        self, weights: Sequence[Tensor], bias: Tensor | None, tile: Tile | None, matvec_rows: int
    ) -> None:
        self._tile, self._matvec_rows = tile, matvec_rows
        self._features = weights[0].shape[1]
        self._tensors: list[Tensor] = []  # the operands hold only their addresses
        base = self._matrices(weights)
        self.operands = Operands(
            base=base,
            bias=np.empty(0, np.float32) if bias is None else bias.float().numpy(),
            down=base,  # it is not read
            up=np.empty((0, 0), np.float32),
            blocks=np.empty((0, 4), np.int64),
        )

    def add_adapters(self, down: Tensor, up: Array, blocks: Array) -> None:
        base, bias = self.operands.base, self.operands.bias
        self.operands = Operands(base, bias, self._matrices([down]), up, blocks)

    def __call__(self, x: Array, out: Array) -> None:
        if x.shape[1] != self._features:
            raise ValueError(f"a linear layer of {self._features} features got {x.shape[1]}")
        _project(x, self.operands, out, use_torch_threads())

    def _matrices(self, weights: Sequence[Tensor]) -> Matrices:
        self._tensors += [weight.detach() for weight in weights]
        dtype = weights[0].dtype
        return Matrices(
            table=np.array([(weight.data_ptr(), len(weight)) for weight in weights], np.int64),
            itemsize=dtype.itemsize,
            matvec_rows=self._matvec_rows,
            matvec=code_address(matvec_for(dtype.itemsize)) if self._matvec_rows else 0,
            matmul=code_address(matmul_for(self._tile, dtype)) if self._tile else 0,
        )


@numba.njit
def project(x: Array, operands: Operands, out: Array, workers: int) -> None:
    _multiply(x, operands.base, out, workers)
    bias = operands.bias
    for i in range(len(out)):
        for j in range(len(bias)):
            out[i, j] += bias[j]
    if len(operands.blocks):
        low = np.empty((len(x), operands.down.table[0, 1]), np.float32)
        _multiply(x, operands.down, low, workers)
        _add_low_rank((low, operands.up, operands.blocks, out))


@numba.njit
def _multiply(x: Array, matrices: Matrices, out: Array, workers: int) -> None:
    product = matrices.matvec if len(x) <= matrices.matvec_rows else matrices.matmul
    _call_product(product, (x, matrices.table, matrices.itemsize, out, workers))


@kernel(calls_parallel=True)
def _project(x: Array, operands: Operands, out: Array, workers: int) -> None:
    project(x, operands, out, workers)
