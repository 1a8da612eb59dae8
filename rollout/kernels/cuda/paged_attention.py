"""Paged attention on a GPU, reading the cache where it lies.

A program takes one key/value head and a *tile*, which is a run of one sequence's tokens, with all
the query heads that share that head. It walks the sequence's slots with an online softmax. A
decoding sequence is a tile of one token.

A few decoding sequences would leave most of the GPU idle. Then each one's keys are split among
several programs, and a second kernel merges their softmaxes. That is known as split-K.

Decoding sequences with one prompt form a *group*. It is a tile too, and reads the prompt's keys
once for all its tokens. That is merged as further splits are.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.cuda import on_device_of
from rollout.models.attention import AttentionSpec

_MIN_SIZE = 16  # of each dimension of tl.dot
_QUERIES = 64  # in a prompt's tile
_NO_WINDOW = 2**30
_MAX_SPLITS, _MIN_KEYS_PER_SPLIT = 32, 128
_PROGRAMS_PER_PROCESSOR = 8  # with fewer than this, keys are split


class Tiling(NamedTuple):
    """Where a forward's tokens stand in the cache."""

    slots: Tensor  # [lines, width] in int32: each line has one sequence's slots, in position order
    # [4, n]. For each tile: its first token in the forward, its number of tokens, its line, and its
    # first position. A tile of 0 tokens is idle: nothing is stored, and its one result is 0. One
    # of -1 tokens does nothing at all.
    tiles: Tensor
    tokens: int  # the most in one tile
    # [5, t], if tiles are single tokens. Four lines are as in ``tiles``, for groups, whose "first
    # position" is the number of keys that they share. The fifth has that number for each token.
    groups: Tensor | None = None


def tile_tokens(h: int, kv: int) -> int:
    """The most tokens in a prompt's tile."""
    return max(_QUERIES // triton.next_power_of_2(h // kv), 1)


def store(keys: Tensor, values: Tensor, tiling: Tiling, k: Tensor, v: Tensor) -> None:
    """Write ``k, v [kv, t, d]`` to their slots of the pools ``keys, values [kv, slots, d]``."""
    (kv, size, d), (slots, tiles, tokens, _) = keys.shape, tiling
    k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (k, v))
    with on_device_of(k):
        _store[tiles.shape[1], kv](
            k, v, keys, values, slots, tiles, slots.shape[1], size, *k.stride()[:2],
            *v.stride()[:2], D=d, FEATURES=triton.next_power_of_2(d), TOKENS=tokens,
        )  # fmt: skip


def attention(
    spec: AttentionSpec,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tiling: Tiling,
    splits: int | None = None,
) -> Tensor:
    """``q [t, h, d]`` over the pools ``keys, values [kv, slots, d]``. Returns ``[t, h, d]``."""
    (t, h, d), (kv, size, _), (slots, tiles, tokens, groups) = q.shape, keys.shape, tiling
    if spec.window is not None:  # it hides other keys of the prompt from each token
        groups = None
    q = q.contiguous()
    out, group_tokens = torch.empty_like(q), tile_tokens(h, kv)
    own_splits = splits or _split_count(t * kv, q.device)
    group_splits = splits or _split_count(triton.cdiv(t, group_tokens) * kv, q.device)
    all_splits = own_splits + (0 if groups is None else group_splits)
    # Each split leaves a weighted sum of values, its highest score and its sum of weights.
    partial = q.new_empty((t, h, all_splits, d + 2), dtype=torch.float32) if all_splits > 1 else out
    heads, shared = triton.next_power_of_2(h // kv), None if groups is None else groups[4]
    features = max(triton.next_power_of_2(d), _MIN_SIZE)

    def launch(tiles: Tensor, tokens: int, splits: int, *, is_group: bool) -> None:
        queries = max(heads * tokens, _MIN_SIZE)
        # Smaller blocks and more warps keep large heads within shared memory and registers. In half
        # precision, four warps cover 64 queries, and any more would repeat their work.
        key_block = min(max(2**13 // (features * q.dtype.itemsize), _MIN_SIZE), 64)
        is_large = queries * features * q.dtype.itemsize > 2**14
        _attend[tiles.shape[1], kv, splits](
            q, keys, values, partial, slots, tiles, None if is_group else shared, slots.shape[1],
            size, float(spec.scale), spec.window or _NO_WINDOW, all_splits,
            SOFTCAP=float(spec.softcap or 0), GROUP=h // kv, D=d, HEADS=heads, QUERIES=queries,
            FEATURES=features, KEYS=key_block, MIN_KEYS=_MIN_KEYS_PER_SPLIT,
            IS_SPLIT=all_splits > 1, IS_GROUP=is_group, num_warps=8 if is_large else 4,
        )  # fmt: skip

    with on_device_of(q):
        launch(tiles, tokens, own_splits, is_group=False)
        if groups is not None:
            launch(groups, group_tokens, group_splits, is_group=True)
        if all_splits > 1:
            _merge[t, h](
                partial, out, shared, own_splits, all_splits, D=d, FEATURES=features,
                SPLITS=2 * _MAX_SPLITS,
            )  # fmt: skip
    return out


def _split_count(programs: int, device: torch.device) -> int:
    """It depends on shapes alone, so that a graph can be replayed as its rows grow."""
    wanted = _PROGRAMS_PER_PROCESSOR * processor_count(device)
    return min(max(wanted // programs, 1), _MAX_SPLITS)


@cache
def processor_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit
def _read_tile(tiles):
    tile, n = tiles + tl.program_id(0), tl.num_programs(0)
    first, count = tl.load(tile), tl.load(tile + n).to(tl.int32)
    return first, count, tl.load(tile + 2 * n), tl.load(tile + 3 * n).to(tl.int32)


# By default, Triton would compile again whenever a size became 1 or a multiple of 16.
@triton.jit(do_not_specialize=["width", "pool_size"])
def _store(
    k, v, keys, values, slots, tiles, width, pool_size, k_head_stride, k_token_stride,
    v_head_stride, v_token_stride, D: tl.constexpr, FEATURES: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    first, count, line, first_position = _read_tile(tiles)
    head, i, f = tl.program_id(1).to(tl.int64), tl.arange(0, TOKENS), tl.arange(0, FEATURES)
    slot = tl.load(slots + line * width + first_position + i, mask=i < count, other=0)
    place = (head * pool_size + slot)[:, None] * D + f[None, :]
    token, is_real = (first + i)[:, None], (i < count)[:, None] & (f < D)[None, :]
    key = tl.load(k + head * k_head_stride + token * k_token_stride + f[None, :], mask=is_real)
    value = tl.load(v + head * v_head_stride + token * v_token_stride + f[None, :], mask=is_real)
    tl.store(keys + place, key, mask=is_real)
    tl.store(values + place, value, mask=is_real)


@triton.jit(do_not_specialize=["width", "pool_size", "window", "all_splits"])
def _attend(
    q, keys, values, out, slots, tiles, shared, width, pool_size, scale, window, all_splits,
    SOFTCAP: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, HEADS: tl.constexpr,
    QUERIES: tl.constexpr, FEATURES: tl.constexpr, KEYS: tl.constexpr, MIN_KEYS: tl.constexpr,
    IS_SPLIT: tl.constexpr, IS_GROUP: tl.constexpr,
):  # fmt: skip
    first, count, line, first_position = _read_tile(tiles)
    head, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    token, g = tl.arange(0, QUERIES) // HEADS, tl.arange(0, QUERIES) % HEADS
    f = tl.arange(0, FEATURES)[None, :]
    is_query = (token < tl.where(count == 0, 1, count)) & (g < GROUP)
    heads = (first + token) * tl.num_programs(1) * GROUP + head * GROUP + g
    query = tl.load(q + heads[:, None] * D + f, mask=is_query[:, None] & (f < D), other=0.0)
    position = first_position + token

    start, end = tl.maximum(first_position - window + 1, 0), first_position + count
    if IS_GROUP:  # all its tokens see what the last of the shared ones does
        end, position = first_position, tl.zeros_like(token) + first_position - 1
    if shared is not None:  # its group reads the keys before these
        start = tl.load(shared + first).to(tl.int32)
    if IS_SPLIT:
        share = tl.cdiv(tl.cdiv(end - start, splits), MIN_KEYS) * MIN_KEYS
        start += split * share
        end = tl.minimum(start + share, end)
    highest = tl.full([QUERIES], -1e30, tl.float32)
    weight_sum = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, FEATURES], tl.float32)
    for j0 in range(start, end, KEYS):
        j = j0 + tl.arange(0, KEYS)
        slot = tl.load(slots + line * width + j, mask=j < end, other=0)
        place, is_key = (head * pool_size + slot)[:, None] * D + f, (j < end)[:, None] & (f < D)
        k = tl.load(keys + place, mask=is_key, other=0.0)
        # "ieee" keeps fp32 from being rounded to TF32.
        scores = tl.dot(query, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * _tanh(scores / SOFTCAP)
        behind = position[:, None] - j[None, :]
        scores = tl.where((behind >= 0) & (behind < window), scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        rescale, weights = tl.exp(highest - new_highest), tl.exp(scores - new_highest[:, None])
        v = tl.load(values + place, mask=is_key, other=0.0)
        total = total * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        highest, weight_sum = new_highest, weight_sum * rescale + tl.sum(weights, 1)

    if IS_SPLIT:
        if IS_GROUP:  # a group's splits come last
            split += all_splits - splits
        partial = out + (heads * all_splits + split) * (D + 2)
        tl.store(partial[:, None] + f, total, mask=is_query[:, None] & (f < D))
        tl.store(partial + D, highest, mask=is_query)
        tl.store(partial + D + 1, weight_sum, mask=is_query)
    else:
        result = total / tl.where(weight_sum == 0, 1.0, weight_sum)[:, None]
        tl.store(out + heads[:, None] * D + f, result, mask=is_query[:, None] & (f < D))


@triton.jit(do_not_specialize=["splits", "all_splits"])
def _merge(
    partials, out, shared, splits, all_splits, D: tl.constexpr, FEATURES: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """One query's result, from those of its own splits, and those of any group that it is in."""
    token, split, f = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, FEATURES)
    query = token * tl.num_programs(1) + tl.program_id(1)
    if shared is not None:
        splits = tl.where(tl.load(shared + token) > 0, all_splits, splits)
    partial, is_split = partials + (query * all_splits + split) * (D + 2), split < splits
    highest = tl.load(partial + D, mask=is_split, other=-1e30)
    rescale = tl.exp(highest - tl.max(highest, 0))
    weight_sum = tl.sum(rescale * tl.load(partial + D + 1, mask=is_split, other=0.0), 0)
    is_real = is_split[:, None] & (f < D)[None, :]
    totals = tl.load(partial[:, None] + f[None, :], mask=is_real, other=0.0)
    result = tl.sum(totals * rescale[:, None], 0) / tl.where(weight_sum == 0, 1.0, weight_sum)
    tl.store(out + query * D + f, result, mask=f < D)


@triton.jit
def _tanh(x):
    """Near 0 it uses the series, as the plain formula loses digits that a large cap magnifies."""
    small, square = tl.exp(-2 * tl.abs(x)), x * x
    plain = tl.where(x < 0, -1.0, 1.0) * (1 - small) / (1 + small)
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(square < 0.04, series, plain)
