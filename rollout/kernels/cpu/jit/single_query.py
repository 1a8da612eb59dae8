"""The two loops of one token's attention, written as LLVM code so that sums have a fixed order.

Each serves a few query heads that share a key head, so that a key is loaded once for them all.
Slots lie in short runs, which the processor does not foresee. So each loop also prefetches the
slots that the loop after it will read.

Shapes: ``g`` query heads, ``s`` keys, ``d`` head size. A pool ``[slots, d]`` holds fp32 or bf16.
"""

import math
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rollout.kernels.cpu.jit.compiler import kernel
from rollout.kernels.cpu.jit.tiles import (
    CACHE_LINE,
    emit_broadcast,
    emit_multiply_add,
    emit_prefetch,
    emit_shuffle,
    float_pointer,
    i32,
    i64,
)

MAX_HEADS = 3  # four sums for each of them fill AVX2's registers
# Two runs of slots: the one to read and the one to prefetch. Each is a pool's address, the address
# of ``s`` slot numbers, and ``s``. Then come the address of ``[g, d]`` floats, that of the scores
# or weights ``[g, s]``, and the floats from one head's scores to the next's.
SIGNATURE = "void(UniTuple(i8, 3), UniTuple(i8, 3), i8, i8, i8)"


@cache
def loops_for(d: int, g: int, itemsize: int) -> tuple[Any, Any]:
    """The kernels ``score_keys`` and ``sum_values``, for these sizes."""

    @kernel(SIGNATURE, constants=(d, g, itemsize))
    def score_keys(keys, upcoming, queries, scores, stride):  # type: ignore[no-untyped-def]
        """``scores = queries @ keys.T``. It writes up to three more scores for each head."""
        _score_keys(d, g, itemsize, keys, upcoming, queries, scores, stride)

    @kernel(SIGNATURE, constants=(d, g, itemsize))
    def sum_values(values, upcoming, sums, weights, stride):  # type: ignore[no-untyped-def]
        """``sums = weights @ values``."""
        _sum_values(d, g, itemsize, values, upcoming, sums, weights, stride)

    return score_keys, sum_values


class _Slots:
    """Emits the reads of one run of slots."""

    def __init__(self, builder: ir.IRBuilder, d: int, itemsize: int, run: ir.Value) -> None:
        self._builder, self._d, self._itemsize = builder, d, itemsize
        self._pool, self._numbers, self.count = cgutils.unpack_tuple(builder, run)
        self.vector = ir.VectorType(ir.FloatType(), math.gcd(d, 8))

    def address(self, index: ir.Value) -> ir.Value:
        """That of a slot's features. An index past the end stands for the last slot."""
        builder, last = self._builder, self._builder.sub(self.count, i64(1))
        index = builder.select(builder.icmp_signed("<", index, last), index, last)
        numbers = builder.inttoptr(self._numbers, ir.PointerType())
        slot = builder.load(builder.gep(numbers, [index], source_etype=i64), typ=i64)
        return builder.add(self._pool, builder.mul(slot, i64(self._d * self._itemsize)))

    def load(self, address: ir.Value, feature: int) -> ir.Value:
        """One vector of a slot's features, in fp32."""
        builder, lanes = self._builder, self.vector.count
        pointer = float_pointer(builder, builder.add(address, i64(feature * self._itemsize)))
        if self._itemsize == 4:
            return builder.load(pointer, typ=self.vector, align=4)
        bits = builder.load(pointer, typ=ir.VectorType(ir.IntType(16), lanes), align=2)
        wide = ir.VectorType(i32, lanes)
        return builder.bitcast(builder.shl(builder.zext(bits, wide), wide(16)), self.vector)

    def prefetch(self, index: ir.Value, features: range) -> None:
        builder, address = self._builder, self.address(index)
        first, end = features.start * self._itemsize, features.stop * self._itemsize
        for offset in range(first, end, CACHE_LINE):
            emit_prefetch(builder, float_pointer(builder, builder.add(address, i64(offset))))


def _signature(*constants: Any) -> Any:
    run = types.UniTuple(types.int64, 3)
    return types.void(*constants, run, run, types.int64, types.int64, types.int64)


@intrinsic(prefer_literal=True)
def _score_keys(context, d, g, itemsize, keys, upcoming, queries, scores, stride):  # type: ignore[no-untyped-def]
    size, heads, width = d.literal_value, g.literal_value, itemsize.literal_value

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        keys, upcoming = (_Slots(builder, size, width, run) for run in values[3:5])
        queries, scores, stride = values[5:]
        with cgutils.for_range_slice(builder, i64(0), keys.count, i64(4)) as (first, _):
            indices = [builder.add(first, i64(i)) for i in range(4)]
            for index in indices:
                upcoming.prefetch(index, range(size))
            addresses = list(map(keys.address, indices))
            sums = [[keys.vector(None)] * 4 for _ in range(heads)]
            for feature in range(0, size, keys.vector.count):
                places = [float_pointer(builder, queries, h * size + feature) for h in range(heads)]
                parts = [builder.load(place, typ=keys.vector, align=4) for place in places]
                for i, address in enumerate(addresses):
                    key = keys.load(address, feature)
                    for head, part in enumerate(parts):
                        sums[head][i] = emit_multiply_add(builder, part, key, sums[head][i])
            for head, four in enumerate(sums):
                target = float_pointer(builder, scores, builder.mul(stride, i64(head)), first)
                builder.store(_add_up_lanes(builder, four), target, align=4)

    return _signature(d, g, itemsize), generate


def _add_up_lanes(builder: ir.IRBuilder, four: list[ir.Value]) -> ir.Value:
    """The sum of each of four vectors of up to eight lanes."""
    lanes = four[0].type.count
    # Lane ``lanes`` of the two vectors end to end is the first zero.
    padded = [min(lane, lanes) for lane in range(8)]
    a, b, c, d = (emit_shuffle(builder, x, x.type(None), padded) for x in four)

    def add_neighbours(x: ir.Value, y: ir.Value) -> ir.Value:
        even = [0, 2, 8, 10, 4, 6, 12, 14]  # no lane leaves its half, which would be slow
        odd = [lane + 1 for lane in even]
        return builder.fadd(emit_shuffle(builder, x, y, even), emit_shuffle(builder, x, y, odd))

    sums = add_neighbours(add_neighbours(a, b), add_neighbours(c, d))
    return builder.fadd(*(emit_shuffle(builder, sums, sums, range(x, x + 4)) for x in (0, 4)))


@intrinsic(prefer_literal=True)
def _sum_values(context, d, g, itemsize, slots, upcoming, sums, weights, stride):  # type: ignore[no-untyped-def]
    size, heads, width = d.literal_value, g.literal_value, itemsize.literal_value

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        slots, upcoming = (_Slots(builder, size, width, run) for run in values[3:5])
        sums, weights, stride = values[5:]
        vector, lanes = slots.vector, slots.vector.count
        for start in range(0, size, 4 * lanes):  # as many features as the registers hold
            features = range(start, min(start + 4 * lanes, size), lanes)
            totals = {
                (head, feature): cgutils.alloca_once_value(builder, vector(None))
                for head in range(heads)
                for feature in features
            }
            with cgutils.for_range(builder, slots.count) as loop:
                upcoming.prefetch(loop.index, features)
                address, scales = slots.address(loop.index), []
                for head in range(heads):
                    row = builder.mul(stride, i64(head))
                    place = float_pointer(builder, weights, row, loop.index)
                    scales.append(emit_broadcast(builder, place, vector))
                for feature in features:
                    value = slots.load(address, feature)
                    for head, scale in enumerate(scales):
                        total = totals[head, feature]
                        added = emit_multiply_add(builder, scale, value, builder.load(total))
                        builder.store(added, total)
            for (head, feature), total in totals.items():
                target = float_pointer(builder, sums, head * size + feature)
                builder.store(builder.load(total), target, align=4)

    return _signature(d, g, itemsize), generate
