"""The second product of LoRA, whose inner size is too small for a tile. Its order is fixed."""

import numba
import numpy as np
from numpy import float32 as f32

from rollout.kernels.cpu.jit.compiler import Array, kernel
from rollout.kernels.cpu.jit.primitives import address, array_at

BLOCK_COLUMNS = 256  # of the output. Their part of ``up`` stays in the L1 cache


@kernel("void(f4[:, ::1], f4[:, ::1], i8[:, ::1], f4[:, ::1])", parallel=True)
def add_low_rank(low: Array, up: Array, blocks: Array, out: Array) -> None:
    """``out[:, columns] += low[:, first : first + rank] @ up[:rank, columns]``, for each block.

    A line of ``blocks`` has its first column, its number of columns, ``first`` and ``rank``.
    """
    n = out.shape[1]
    for index in numba.prange(len(blocks)):
        column, width = blocks[index, 0], blocks[index, 1]
        first, rank = blocks[index, 2], blocks[index, 3]
        for i in range(len(out)):
            row, scales = array_at(address(out, i * n + column), width, f32), low[i, first:]
            in_fours = rank - rank % 4
            for r in range(0, in_fours, 4):  # so that the row is loaded and stored less often
                s0, s1, s2, s3 = scales[r], scales[r + 1], scales[r + 2], scales[r + 3]
                u0 = array_at(address(up, r * n + column), width, f32)
                u1 = array_at(address(up, (r + 1) * n + column), width, f32)
                u2 = array_at(address(up, (r + 2) * n + column), width, f32)
                u3 = array_at(address(up, (r + 3) * n + column), width, f32)
                for j in range(width):
                    row[j] = row[j] + s0 * u0[j] + s1 * u1[j] + s2 * u2[j] + s3 * u3[j]
            for r in range(in_fours, rank):
                scale, line = scales[np.int64(r)], array_at(address(up, r * n + column), width, f32)
                for j in range(width):
                    row[j] += scale * line[j]
