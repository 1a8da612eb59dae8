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

from rollout.kernels.jit import (
    OPTIONS,
    Array,
    accumulate,
    array_at,
    as_array,
    empty,
    share_threads,
    widen,
)


def dot_product(weights: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """``F.linear(x, torch.cat(weights))`` for fp32 ``x``, on contiguous weights in place."""
    held = [weight.detach() for weight in weights]
    k, n, like = held[0].shape[1], sum(map(len, held)), as_array(held[0].new_empty(1))
    table = np.array([(w.data_ptr(), len(w)) for w in held], np.int64)

    def product(x: Tensor) -> Tensor:
        if x.shape[-1] != held[0].shape[1]:  # naming ``held`` keeps the addresses in ``table`` good
            raise ValueError(f"a linear layer of {k} features got an input of {list(x.shape)}")
        rows = np.ascontiguousarray(as_array(x)).reshape(-1, k)
        result, out = empty(*x.shape[:-1], n)
        _kernel(rows, table, like, out.reshape(-1, n), share_threads())
        return result

    return product


@numba.njit(parallel=True, cache=True, **OPTIONS)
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
