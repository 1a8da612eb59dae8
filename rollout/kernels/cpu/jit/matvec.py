"""Matrix products for so few rows that reading the weights is all their cost.

Each thread reads four long streams of the weights, in fp32 or bf16. The processor fetches those
half as fast again as one stream, and hints to prefetch only slow it. All sums are fp32.
"""

from collections.abc import Callable, Sequence

import numba
import numpy as np
from numpy import float32 as f32
from numpy import uint64 as u64
from torch import Tensor

from rollout.kernels.cpu.jit.compiler import (
    Array,
    accumulate,
    address_table,
    array_at,
    as_array,
    share_threads,
    threaded,
    widen,
)


def dot_product(weights: Sequence[Tensor]) -> Callable[[Array, Array], None]:
    """``out = x @ torch.cat(weights).T`` for fp32 ``x``, on contiguous weights in place."""
    table, like = address_table(weights), as_array(weights[0].new_empty(1))
    return lambda x, out: _kernel(x, table, like, out, share_threads())


@threaded
def _kernel(x: Array, table: Array, like: Array, out: Array, workers: int) -> None:
    m, k = x.shape
    for worker in numba.prange(workers):
        column = 0
        for part in range(len(table)):
            n = table[part, 1]
            weight, length = array_at(table[part, 0], n * k, like), -(-n // (4 * workers))
            start = 4 * length * np.int64(worker)
            for j in range(start, min(start + length, n)):
                # Past the end, a stream repeats this one's row.
                j1, j2, j3 = j + length, j + 2 * length, j + 3 * length
                j1, j2, j3 = j1 if j1 < n else j, j2 if j2 < n else j, j3 if j3 < n else j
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
