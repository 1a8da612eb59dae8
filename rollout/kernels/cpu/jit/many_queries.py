"""The steps of a group's attention to one chunk of keys, at the speed of a matrix product.

Each lane of a vector is one query, that is, one head of one token. So a key is read once for the
whole group, and the softmax runs down the keys with no work across lanes.

Shapes: ``d`` head size, and ``w`` queries, rounded up to whole vectors.
"""

from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import uint64 as u64

from rollout.kernels.cpu.jit.compiler import OPTIONS, Array, kernel
from rollout.kernels.cpu.jit.primitives import address, array_at, ceil_div, emit_exp, widen
from rollout.kernels.cpu.jit.tiles import (
    CACHE_LINE,
    Tile,
    emit_multiply_add,
    emit_splat,
    emit_tile,
    float_pointer,
    i64,
    prefetch,
)

MASKED = f32(-1e30)  # the score of a key that a query must not see
CHUNK = 96  # keys whose scores and values stay in the L1 cache. Every tile's rows divide it

# By the lanes of a vector. Their rows divide any usual head size.
TILES = {8: Tile(8, 4, 3), 16: Tile(16, 8, 3)}


class Group(NamedTuple):
    """A worker's memory for the group at hand."""

    positions: Array  # [w], of the queries' tokens
    queries: Array  # [d, w], or in pairs of bf16 features, [d / 2, w]
    highest: Array  # [w], the highest score so far
    weight_sums: Array  # [w]. It and the next are relative to the highest score
    sums: Array  # [d, w], of the weighted values. There is room for a tile's spare rows
    rescale: Array  # [w], by which a chunk corrects those two for its higher scores
    scores: Array  # [CHUNK, w], which become weights
    copies: Array  # [CHUNK, d], of keys or values that a tile cannot read in the pool
    offsets: Array  # [CHUNK], in words, at which a tile finds each key or value


_INTEGERS, _FLOATS = types.int64[::1], types.float32[::1]
_GROUP = types.NamedTuple([_INTEGERS, *[_FLOATS] * 7, _INTEGERS], Group)
_HEAD = types.UniTuple(types.int64, 3)  # its address in a pool, ``d``, and the itemsize
SIGNATURE = types.void(
    _GROUP, types.int64, _HEAD, _HEAD, _INTEGERS, _INTEGERS, types.int64,
    types.float32, types.float32, types.int64,
)  # fmt: skip


@cache
def attend_chunk_for(lanes: int, rows: int, max_vectors: int, in_pairs: int) -> Any:
    """The kernel for one shape of tile. ``in_pairs`` multiplies bf16 keys as they are."""

    @kernel(SIGNATURE, constants=(lanes, rows, max_vectors, in_pairs))
    def attend_chunk(  # type: ignore[no-untyped-def]
        group, w, keys, values, slots, next_slots, first, scale, softcap, window
    ):
        """Add the keys in ``slots``, which start at the position ``first``, to the group's sums.

        Each product prefetches what the one after it will read.
        """
        _, d, itemsize = keys
        vectors, offsets, scores = w // lanes, address(group.offsets, 0), address(group.scores, 0)

        source = _locate(keys, slots, group, itemsize == 4 or in_pairs)
        queries, words = address(group.queries, 0), d // 2 if in_pairs else d
        for j in range(0, len(slots), rows):
            _prefetch(values, slots, j, rows)
            tile = source, offsets + 8 * j, queries, words, scores + 4 * j * w
            _score_tile(lanes, rows, max_vectors, in_pairs, vectors, tile, scale)

        _cap_and_mask(group, w, len(slots), first, softcap, window)
        for i in range(0, w, lanes):
            state = address(group.highest, i), address(group.weight_sums, i)
            _softmax(lanes, scores + 4 * i, len(slots), w, state, address(group.rescale, i))

        source = _locate(values, slots, group, itemsize == 4 and d % rows == 0)
        share = ceil_div(len(next_slots), ceil_div(d, rows))
        for f in range(0, d, rows):
            _prefetch(keys, next_slots, f // rows * share, share)
            tile = source + 4 * f, offsets, scores, len(slots), address(group.sums, f * w)
            _value_tile(lanes, rows, max_vectors, vectors, tile, address(group.rescale, 0))

    return attend_chunk


@numba.njit(inline="always", **OPTIONS)
def _locate(head: Any, slots: Array, group: Group, in_place: bool) -> int:
    """Set the group's ``offsets`` for these slots, and return the address that they count from."""
    start, d, itemsize = head
    offsets, copies = group.offsets, group.copies
    for j in range(CHUNK):  # the last tile's spare rows repeat the last key
        key = min(j, len(slots) - 1)
        offsets[j] = slots[key] * (d * itemsize // 4) if in_place else key * d
    if in_place:
        return start
    for j in range(len(slots)):
        source, target = start + slots[j] * d * itemsize, array_at(address(copies, j * d), d, f32)
        if itemsize == 2:
            bits = array_at(source, d, np.uint16)
            for f in range(d):
                target[u64(f)] = widen(bits[u64(f)])
        else:
            floats = array_at(source, d, f32)
            for f in range(d):
                target[u64(f)] = floats[u64(f)]
    return address(copies, 0)


@numba.njit(inline="always", **OPTIONS)
def _prefetch(head: Any, slots: Array, first: int, count: int) -> None:
    start, d, itemsize = head
    for j in range(first, min(first + count, len(slots))):
        for offset in range(0, d * itemsize, CACHE_LINE):
            prefetch(start + slots[u64(j)] * d * itemsize + offset)


@numba.njit(inline="always", **OPTIONS)
def _cap_and_mask(group: Group, w: int, count: int, first: int, softcap: f32, window: int) -> None:
    scores, positions = group.scores, group.positions
    if softcap:
        for j in range(count * w):
            scores[j] = np.tanh(scores[j] / softcap) * softcap
    earliest, latest = positions[:w].min(), positions[:w].max()
    for j in range(count):
        if first + j > earliest or first + j <= latest - window:  # some query must not see it
            for i in range(w):
                if not 0 <= positions[u64(i)] - first - j < window:
                    scores[u64(j * w + i)] = MASKED


# What a tile multiplies: the address of keys or values, that of their offsets, that of a panel with
# a column for each query, its number of lines, and the address of the result.
_OPERANDS = types.UniTuple(types.int64, 5)


def _emit_offset(builder: ir.IRBuilder, offsets: ir.Value, key: ir.Value) -> ir.Value:
    first = builder.inttoptr(offsets, ir.PointerType())
    return builder.load(builder.gep(first, [key], source_etype=i64), typ=i64)


@intrinsic(prefer_literal=True)
def _score_tile(context, lanes, rows, max_vectors, in_pairs, vectors, operands, scale):  # type: ignore[no-untyped-def]
    """``scores[:rows] = keys[:rows] @ queries * scale``."""
    tile = Tile(lanes.literal_value, rows.literal_value, max_vectors.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        vectors, operands, scale = values[4:]
        keys, offsets, queries, words, scores = cgutils.unpack_tuple(builder, operands)
        starts = [_emit_offset(builder, offsets, i64(r)) for r in range(tile.rows)]

        def features(i: ir.Value, u: int) -> list[ir.Value]:
            return [float_pointer(builder, keys, start, i, u) for start in starts]

        def store(row: int, column: int, width: int, sums: ir.Value) -> None:
            scaled = builder.fmul(sums, emit_splat(builder, scale, sums.type))
            builder.store(scaled, float_pointer(builder, scores, row * width + column), align=4)

        emit_tile(builder, tile, vectors, features, queries, words, store, in_pairs.literal_value)

    constants = lanes, rows, max_vectors, in_pairs
    return types.void(*constants, types.int64, _OPERANDS, types.float32), generate


@intrinsic(prefer_literal=True)
def _value_tile(context, lanes, rows, max_vectors, vectors, operands, rescale):  # type: ignore[no-untyped-def]
    """``sums[:rows] = sums[:rows] * rescale + values.T[:rows] @ weights``."""
    tile = Tile(lanes.literal_value, rows.literal_value, max_vectors.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vectors, operands, rescale = arguments[3:]
        values, offsets, weights, count, totals = cgutils.unpack_tuple(builder, operands)

        def features(i: ir.Value, u: int) -> list[ir.Value]:
            start = _emit_offset(builder, offsets, builder.add(i, i64(u)))
            return [float_pointer(builder, values, start, r) for r in range(tile.rows)]

        def store(row: int, column: int, width: int, sums: ir.Value) -> None:
            target = float_pointer(builder, totals, row * width + column)
            factor = builder.load(float_pointer(builder, rescale, column), typ=sums.type, align=4)
            earlier = builder.load(target, typ=sums.type, align=4)
            builder.store(emit_multiply_add(builder, earlier, factor, sums), target, align=4)

        emit_tile(builder, tile, vectors, features, weights, count, store)

    return types.void(lanes, rows, max_vectors, types.int64, _OPERANDS, types.int64), generate


@intrinsic(prefer_literal=True)
def _softmax(context, lanes, scores, count, w, state, rescale):  # type: ignore[no-untyped-def]
    """Turn one vector's column of ``scores [count, w]`` into weights. The arrays are addresses.

    It brings ``state``, the highest scores and the weights' sums, up to date, and sets ``rescale``.
    """
    vector = ir.VectorType(ir.FloatType(), lanes.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        scores, count, w, state, rescale = values[1:]
        highest, sums = (float_pointer(builder, x) for x in cgutils.unpack_tuple(builder, state))

        def load(pointer: ir.Value) -> ir.Value:
            return builder.load(pointer, typ=vector, align=4)

        running = cgutils.alloca_once_value(builder, load(highest))
        with cgutils.for_range(builder, count) as key:
            score = load(float_pointer(builder, scores, builder.mul(key.index, w)))
            is_higher = builder.fcmp_ordered(">", score, so_far := builder.load(running))
            builder.store(builder.select(is_higher, score, so_far), running)
        new_highest = builder.load(running)
        factor = emit_exp(builder, builder.fsub(load(highest), new_highest))

        total = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, count) as key:
            place = float_pointer(builder, scores, builder.mul(key.index, w))
            weight = emit_exp(builder, builder.fsub(load(place), new_highest))
            builder.store(weight, place, align=4)
            builder.store(builder.fadd(builder.load(total), weight), total)
        new_sums = emit_multiply_add(builder, load(sums), factor, builder.load(total))
        builder.store(new_highest, highest, align=4)
        builder.store(new_sums, sums, align=4)
        builder.store(factor, float_pointer(builder, rescale), align=4)

    integer = types.int64
    return types.void(lanes, *[integer] * 3, types.UniTuple(integer, 2), integer), generate
