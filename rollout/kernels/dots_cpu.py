"""Matrix products for so few rows that reading the weights is all their cost.

Each weight row is read once, in the order of memory, in fp32 or bf16. All sums are fp32.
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
    array_at,
    as_array,
    empty,
    prefetch,
    share_threads,
    widen,
)

_AHEAD = 4096  # bytes. The processor's own prefetcher stops at each page's end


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
    (m, k), line = x.shape, 64 // like.itemsize
    for worker in numba.prange(workers):
        column = 0
        for part in range(len(table)):
            n = table[part, 1]
            weight, share = array_at(table[part, 0], n * k, like), -(-n // workers)
            start = share * np.int64(worker)
            for j in range(start, min(start + share, n)):
                for f in range(0, k, line):
                    prefetch(weight, j * k + f + _AHEAD // like.itemsize)
                for i in range(m):
                    total = f32(0)
                    for f in range(k):
                        total += x[u64(i), u64(f)] * widen(weight[u64(j * k + f)])
                    out[i, column + j] = total
            column += n
