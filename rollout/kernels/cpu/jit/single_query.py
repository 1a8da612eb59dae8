"""The inner loops of one query's attention, written as LLVM code so that sums have a fixed order.

Each call handles four slots of a pool ``[slots, d]``, which holds fp32 or the bits of bf16.
"""

import math
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rollout.kernels.cpu.jit.tiles import emit_multiply_add, emit_shuffle, float_pointer, i32, i64


class _SlotReader:
    """Emits the loads of a call whose first arguments are ``d``, the pool and four slots."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        d, pool_type = signature.args[0].literal_value, signature.args[1]
        self.builder, self.lanes = builder, math.gcd(d, 8)
        self.is_bf16 = pool_type.dtype.bitwidth == 16
        self.vector = ir.VectorType(ir.FloatType(), self.lanes)
        self.offsets = range(0, d, self.lanes)  # of the vectors that make up a head
        pool = context.make_array(pool_type)(context, builder, values[1]).data
        slots = cgutils.unpack_tuple(builder, values[2])
        self.heads = [builder.gep(pool, [builder.mul(slot, i64(d))]) for slot in slots]

    def load(self, head: ir.Value, offset: int) -> ir.Value:
        """One vector of a slot's features, in fp32."""
        builder = self.builder
        pointer = builder.bitcast(builder.gep(head, [i64(offset)]), ir.PointerType())
        if not self.is_bf16:
            return builder.load(pointer, typ=self.vector, align=4)
        bits = builder.load(pointer, typ=ir.VectorType(ir.IntType(16), self.lanes), align=2)
        wide = ir.VectorType(i32, self.lanes)
        return builder.bitcast(builder.shl(builder.zext(bits, wide), wide(16)), self.vector)


def _add_neighbours(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    even, odd = (emit_shuffle(builder, x, x, range(first, x.type.count, 2)) for first in (0, 1))
    return builder.fadd(even, odd)


@intrinsic(prefer_literal=True)
def score_four_keys(context, d, keys, slots, query, scores):  # type: ignore[no-untyped-def]
    """``scores[:4] = keys[slots] @ query``. The last two arguments are addresses."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        reader = _SlotReader(context, builder, signature, values)
        sums, lanes = [reader.vector(None)] * 4, reader.lanes
        for offset in reader.offsets:
            q = builder.load(float_pointer(builder, values[3], offset), typ=reader.vector, align=4)
            for i, head in enumerate(reader.heads):
                sums[i] = emit_multiply_add(builder, q, reader.load(head, offset), sums[i])
        # Join the four vectors into one, and add neighbours until each key has one lane left.
        first_two = emit_shuffle(builder, sums[0], sums[1], range(2 * lanes))
        last_two = emit_shuffle(builder, sums[2], sums[3], range(2 * lanes))
        joined = emit_shuffle(builder, first_two, last_two, range(4 * lanes))
        while joined.type.count > 4:
            joined = _add_neighbours(builder, joined)
        builder.store(joined, float_pointer(builder, values[4]), align=4)

    return types.void(d, keys, slots, types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def add_four_values(context, d, pool, slots, out, weights):  # type: ignore[no-untyped-def]
    """``out += weights[:4] @ pool[slots]``. The last two arguments are addresses."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        reader = _SlotReader(context, builder, signature, values)
        four_floats = ir.VectorType(ir.FloatType(), 4)
        four = builder.load(float_pointer(builder, values[4]), typ=four_floats, align=4)
        weights = [emit_shuffle(builder, four, four, [i] * reader.lanes) for i in range(4)]
        for offset in reader.offsets:
            pointer = float_pointer(builder, values[3], offset)
            total = builder.load(pointer, typ=reader.vector, align=4)
            for weight, head in zip(weights, reader.heads, strict=True):
                total = emit_multiply_add(builder, weight, reader.load(head, offset), total)
            builder.store(total, pointer, align=4)

    return types.void(d, pool, slots, types.int64, types.int64), generate
