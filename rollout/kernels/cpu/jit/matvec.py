"""Matrix products for so few rows that reading the weights is all their cost.

Each thread reads four long streams of the weights, in fp32 or bf16. The processor fetches four 1.5
times as fast as one, and hints to prefetch only slow it down. All sums are fp32.
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np
from numpy import float32 as f32
from numpy import uint64 as u64

from rollout.kernels.cpu.jit.compiler import Array, kernel
from rollout.kernels.cpu.jit.matmul import SIGNATURE
from rollout.kernels.cpu.jit.primitives import accumulate, array_at, ceil_div, widen


@cache
def matvec_for(itemsize: int) -> Callable[..., None]:
    """The kernel for weights of this itemsize. It takes the arguments of the matmul kernel."""
    dtype = np.float32 if itemsize == 4 else np.uint16

    @kernel(SIGNATURE, parallel=True, constants=(itemsize,))
    def matvec(x: Array, table: Array, _: int, out: Array, workers: int) -> None:
        m, k = x.shape
        for worker in numba.prange(workers):
            column = 0  # of the output, at which this weight starts
            for index in range(len(table)):
                n = table[index, 1]
                weight = array_at(table[index, 0], n * k, dtype)
                length = ceil_div(n, 4 * workers)  # of a stream, in rows of the weight
                start = 4 * length * np.int64(worker)
                for j in range(start, min(start + length, n)):
                    # Past the weight's end, a stream repeats the first stream's row.
                    j1 = j + length if j + length < n else j
                    j2 = j + 2 * length if j + 2 * length < n else j
                    j3 = j + 3 * length if j + 3 * length < n else j
                    for i in range(m):
                        s0 = s1 = s2 = s3 = f32(0)
                        for f in range(k):
                            value = x[u64(i), u64(f)]
                            s0 = accumulate(s0, value * widen(weight[u64(j * k + f)]))
                            s1 = accumulate(s1, value * widen(weight[u64(j1 * k + f)]))
                            s2 = accumulate(s2, value * widen(weight[u64(j2 * k + f)]))
                            s3 = accumulate(s3, value * widen(weight[u64(j3 * k + f)]))
                        out[i, column + j3], out[i, column + j2] = s3, s2
                        out[i, column + j1], out[i, column + j] = s1, s0
                column += n

    return matvec
