"""One query against four slots of a pool ``[slots, d]``, written as LLVM code.

Each sum has a fixed order. Delete ``__pycache__`` after changing this file, as for ``jit``.
"""

import math
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from rollout.kernels.cpu.jit.tiles import at, i32, i64


class _Code:
    """What both operations share. ``starts`` are those of the vectors that make up a head."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        d, kind = signature.args[0].literal_value, signature.args[1]
        self.builder, self.lanes = builder, math.gcd(d, 8)
        self.is_narrow = kind.dtype.bitwidth == 16
        self.vector = ir.VectorType(ir.FloatType(), self.lanes)
        self.starts = range(0, d, self.lanes)
        pool = context.make_array(kind)(context, builder, values[1]).data
        slots = cgutils.unpack_tuple(builder, values[2])
        self.lines = [builder.gep(pool, [builder.mul(slot, i64(d))]) for slot in slots]

    def load(self, line: ir.Value, start: int) -> ir.Value:
        """In fp32, from a pool of fp32 or of bf16's bits."""
        builder, place = self.builder, self.builder.gep(line, [i64(start)])
        place = builder.bitcast(place, ir.PointerType())
        if not self.is_narrow:
            return builder.load(place, typ=self.vector, align=4)
        bits = builder.load(place, typ=ir.VectorType(ir.IntType(16), self.lanes), align=2)
        wide = ir.VectorType(i32, self.lanes)
        return builder.bitcast(builder.shl(builder.zext(bits, wide), wide(16)), self.vector)

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        kind = ir.FunctionType(self.vector, [self.vector] * 3)
        name = f"llvm.fmuladd.v{self.lanes}f32"
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, [a, b, c])

    def pick(self, a: ir.Value, b: ir.Value, lanes: Any) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(i32, len(lanes))(list(lanes)))

    def add_neighbours(self, x: ir.Value) -> ir.Value:
        even, odd = (self.pick(x, x, range(first, x.type.count, 2)) for first in (0, 1))
        return self.builder.fadd(even, odd)


@intrinsic(prefer_literal=True)
def dot_four(context, d, pool, slots, query, scores):  # type: ignore[no-untyped-def]
    """``scores[:4] = pool[slots] @ query``. The last two come as addresses."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        code = _Code(context, builder, signature, values)
        sums, lanes = [code.vector(None)] * 4, code.lanes
        for start in code.starts:
            x = builder.load(at(builder, values[3], start), typ=code.vector, align=4)
            keys = (code.load(line, start) for line in code.lines)
            sums = [code.multiply_add(x, *pair) for pair in zip(keys, sums, strict=True)]
        halves = [code.pick(sums[i], sums[i + 1], range(2 * lanes)) for i in (0, 2)]
        whole = code.pick(halves[0], halves[1], range(4 * lanes))
        while whole.type.count > 4:
            whole = code.add_neighbours(whole)
        builder.store(whole, at(builder, values[4]), align=4)

    return types.void(d, pool, slots, types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def add_four(context, d, pool, slots, out, weights):  # type: ignore[no-untyped-def]
    """``out += weights[:4] @ pool[slots]``. The last two come as addresses."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        code = _Code(context, builder, signature, values)
        four = builder.load(at(builder, values[4]), typ=ir.VectorType(ir.FloatType(), 4), align=4)
        weights = [code.pick(four, four, [i] * code.lanes) for i in range(4)]
        for start in code.starts:
            total = builder.load(place := at(builder, values[3], start), typ=code.vector, align=4)
            for weight, line in zip(weights, code.lines, strict=True):
                total = code.multiply_add(weight, code.load(line, start), total)
            builder.store(total, place, align=4)

    return types.void(d, pool, slots, types.int64, types.int64), generate
