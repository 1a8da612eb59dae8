"""Paged attention on a GPU, reading the cache where it lies.

A program takes one key/value head and a tile of one sequence's tokens, with all the query heads
that share that head. It walks the sequence's slots with an online softmax. A decoding sequence is a
tile of one token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.models.attention import AttentionSpec

_MIN_SIZE = 16  # of each dimension of tl.dot
_QUERIES = 64  # in a prompt's tile
_NO_WINDOW = 2**30


def tile_tokens(h: int, kv: int) -> int:
    """The most tokens in a prompt's tile."""
    return max(_QUERIES // triton.next_power_of_2(h // kv), 1)


def constants(h: int, kv: int, d: int, tokens: int, itemsize: int) -> dict[str, int]:
    """The compile-time arguments of ``attend``, for tiles of up to so many ``tokens``."""
    group = triton.next_power_of_2(h // kv)
    features = max(triton.next_power_of_2(d), _MIN_SIZE)
    return {
        "GROUP": h // kv,
        "D": d,
        "HEADS": group,
        "QUERIES": max(group * tokens, _MIN_SIZE),
        "FEATURES": features,
        "KEYS": min(max(2**14 // (features * itemsize), _MIN_SIZE), 64),  # to fit shared memory
    }


def attention(
    spec: AttentionSpec,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    tiles: Tensor,
    tokens: int,
) -> Tensor:
    """``q [t, h, d]`` over the pools ``keys, values [kv, slots, d]``. Returns ``[t, h, d]``.

    ``tiles [4, n]`` has four numbers for each tile: its first token in ``q``, its number of tokens,
    which is at most ``tokens``, where its sequence starts in ``slots``, and its first position.
    """
    (_, h, d), q = q.shape, q.contiguous()
    out = torch.empty_like(q)
    arguments = (q, keys, values, out, slots, *tiles, keys.stride(0), float(spec.scale))
    with torch.cuda.device(q.device if q.is_cuda else -1):
        attend[tiles.shape[1], len(keys)](
            *arguments,
            float(spec.softcap or 0),
            spec.window or _NO_WINDOW,
            **constants(h, len(keys), d, tokens, q.dtype.itemsize),
        )
    return out


@triton.jit
def attend(  # type: ignore[no-untyped-def]
    q, keys, values, out, slots, firsts, counts, starts, positions, pool_stride, scale, softcap,
    window, GROUP: tl.constexpr, D: tl.constexpr, HEADS: tl.constexpr, QUERIES: tl.constexpr,
    FEATURES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    count, start = tl.load(counts + tile), tl.load(starts + tile)
    first_position = tl.load(positions + tile)
    token, g = tl.arange(0, QUERIES) // HEADS, tl.arange(0, QUERIES) % HEADS
    f = tl.arange(0, FEATURES)[None, :]
    is_query = ((token < count) & (g < GROUP))[:, None] & (f < D)
    heads = (tl.load(firsts + tile) + token) * tl.num_programs(1) * GROUP + head * GROUP + g
    query = tl.load(q + heads[:, None] * D + f, mask=is_query, other=0.0)
    position = first_position + tl.minimum(token, count - 1)  # a spare query sees some key too

    highest = tl.full([QUERIES], -1e30, tl.float32)
    weight_sum = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, FEATURES], tl.float32)
    end = first_position + count
    for j0 in range(tl.maximum(first_position - window + 1, 0), end, KEYS):
        j = j0 + tl.arange(0, KEYS)
        slot = tl.load(slots + start + j, mask=j < end, other=0).to(tl.int64)
        place, is_key = head * pool_stride + slot[:, None] * D + f, (j < end)[:, None] & (f < D)
        k = tl.load(keys + place, mask=is_key, other=0.0)
        # "ieee" keeps fp32 from being rounded to TF32.
        scores = tl.dot(query, tl.trans(k), input_precision="ieee") * scale
        if softcap > 0:
            scores = softcap * _tanh(scores / softcap)
        behind = position[:, None] - j[None, :]
        scores = tl.where((behind >= 0) & (behind < window), scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        rescale, weights = tl.exp(highest - new_highest), tl.exp(scores - new_highest[:, None])
        v = tl.load(values + place, mask=is_key, other=0.0)
        total = total * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        highest, weight_sum = new_highest, weight_sum * rescale + tl.sum(weights, 1)
    result = (total / weight_sum[:, None]).to(out.dtype.element_ty)
    tl.store(out + heads[:, None] * D + f, result, mask=is_query)


@triton.jit
def _tanh(x):  # type: ignore[no-untyped-def]
    """Near 0 it uses the series, as the plain formula loses digits that a large cap magnifies."""
    small, square = tl.exp(-2 * tl.abs(x)), x * x
    plain = tl.where(x < 0, -1.0, 1.0) * (1 - small) / (1 + small)
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(square < 0.04, series, plain)
