"""LoRA's two products, which are too thin to repay packing. Their sums have a fixed order."""

import numba
import numpy as np
from numpy import float32 as f32

from rollout.kernels.cpu.jit.compiler import OPTIONS, Array, kernel
from rollout.kernels.cpu.jit.primitives import accumulate, address, array_at, ceil_div, row_of

BLOCK_COLUMNS = 256  # of the output. Their part of ``up`` stays in the L1 cache
RANK_STEP = 4  # ranks go so many at a time, so an adapter is padded with zeros to a multiple
_ROWS_AT_ONCE = 16


@numba.njit(**OPTIONS)
def _project_down(x: Array, down: Array, low: Array) -> None:
    """``low = x @ down.T``, in as many rows of ``low`` as ``x`` has."""
    for r in range(0, len(down), RANK_STEP):
        d0, d1 = row_of(down, r), row_of(down, r + 1)
        d2, d3 = row_of(down, r + 2), row_of(down, r + 3)
        for i in range(len(x)):
            row, s0, s1, s2, s3 = row_of(x, i), f32(0), f32(0), f32(0), f32(0)
            for j in range(len(row)):
                s0, s1 = accumulate(s0, row[j] * d0[j]), accumulate(s1, row[j] * d1[j])
                s2, s3 = accumulate(s2, row[j] * d2[j]), accumulate(s3, row[j] * d3[j])
            low[i, r], low[i, r + 1], low[i, r + 2], low[i, r + 3] = s0, s1, s2, s3


@numba.njit(**OPTIONS)
def _add_up(low: Array, up: Array, blocks: Array, out: Array) -> None:
    """``out[:, columns] += low[:, first : first + rank] @ up[:rank, columns]``, for each block."""
    n = out.shape[1]
    for index in range(len(blocks)):
        column, width = blocks[index, 0], blocks[index, 1]
        first, rank = blocks[index, 2], blocks[index, 3]
        for i in range(len(out)):
            row, scales = array_at(address(out, i * n + column), width, f32), row_of(low, i)[first:]
            for r in range(0, rank, RANK_STEP):
                s0, s1, s2, s3 = scales[r], scales[r + 1], scales[r + 2], scales[r + 3]
                u0 = array_at(address(up, r * n + column), width, f32)
                u1 = array_at(address(up, (r + 1) * n + column), width, f32)
                u2 = array_at(address(up, (r + 2) * n + column), width, f32)
                u3 = array_at(address(up, (r + 3) * n + column), width, f32)
                for j in range(width):
                    row[j] = row[j] + s0 * u0[j] + s1 * u1[j] + s2 * u2[j] + s3 * u3[j]


@kernel("void(f4[:, ::1], f4[:, ::1], f4[:, ::1], i8[:, ::1], f4[:, ::1], i8)", parallel=True)
def add_low_rank(x: Array, down: Array, up: Array, blocks: Array, out: Array, workers: int) -> None:
    """Add the adapters' outputs to ``out [m, n]``.

    Args:
        down: ``[ranks, k]``, the adapters' first matrices one below the other.
        up: ``[highest rank, n]``, their second ones transposed, side by side and scaled.
        blocks: A line has a first column of ``out``, a number of columns, and the first row in
            ``down`` and the rank of the adapter that adds to them.
    """
    # The workers share out the rows. With too few of those, each takes all, and some of the blocks.
    by_rows = len(x) >= workers
    share = ceil_div(len(x) if by_rows else len(blocks), workers)
    for worker in numba.prange(workers):
        start, low = share * np.int64(worker), np.empty((_ROWS_AT_ONCE, len(down)), f32)
        first_row, end_row = (start, min(start + share, len(x))) if by_rows else (0, len(x))
        own_blocks = blocks if by_rows else blocks[start : start + share]
        for top in range(first_row, end_row if len(own_blocks) else 0, _ROWS_AT_ONCE):
            bottom = min(top + _ROWS_AT_ONCE, end_row)
            _project_down(x[top:bottom], down, low)
            _add_up(low, up, own_blocks, out[top:bottom])
