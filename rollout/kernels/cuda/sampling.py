"""The sampler's kernels. ``reference/sampling.py`` has their plain twins."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.cuda import on_device_of
from rollout.kernels.reference.sampling import MULTIPLIERS, STEP

_SEGMENTS_PER_PROGRAM, _NUMBERS_PER_PROGRAM, _SCORES_PER_LOAD = 8, 1024, 2048
_STEP, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (
    tl.constexpr(signed % 2**64) for signed in (STEP, *MULTIPLIERS)
)


def segment_sums(
    scores: Tensor, highest: Tensor, temperature: float, segment: int
) -> tuple[Tensor, Tensor]:
    scores, (b, v) = scores.contiguous(), scores.shape
    segments = triton.cdiv(v, segment)
    weights, weighted_logs = (highest.new_empty(b, segments) for _ in range(2))
    with on_device_of(scores):
        _segment_sums[b, triton.cdiv(segments, _SEGMENTS_PER_PROGRAM)](
            scores, highest, weights, weighted_logs, float(temperature), v, SEGMENT=segment,
            SEGMENTS=_SEGMENTS_PER_PROGRAM,
        )  # fmt: skip
    return weights, weighted_logs.sum(1)


def top_p_threshold(scores: Tensor, p: float) -> Tensor:
    return _launch_threshold(scores, p, None)


def top_count_threshold(scores: Tensor, counts: Tensor) -> Tensor:
    return _launch_threshold(scores, 1, counts.contiguous())


def _launch_threshold(scores: Tensor, p: float, counts: Tensor | None) -> Tensor:
    scores, (b, v) = scores.contiguous(), scores.shape
    out = scores.new_empty(b, 1)
    with on_device_of(scores):
        _threshold[(b,)](scores, out, float(p), counts, v, BLOCK=_SCORES_PER_LOAD, num_warps=16)
    return out


def uniform(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    out = keys.new_empty((len(keys), count), dtype=torch.float32)
    with on_device_of(keys):
        _uniform[len(keys), triton.cdiv(count, _NUMBERS_PER_PROGRAM)](
            keys.contiguous(), positions.contiguous(), out, count, BLOCK=_NUMBERS_PER_PROGRAM
        )
    return out


@triton.jit
def _segment_sums(
    scores, highest, weight_sums, weighted_log_sums, temperature, v, SEGMENT: tl.constexpr,
    SEGMENTS: tl.constexpr,
):  # fmt: skip
    row, segments = tl.program_id(0).to(tl.int64), tl.cdiv(v, SEGMENT)
    segment = tl.program_id(1) * SEGMENTS + tl.arange(0, SEGMENTS)
    token = segment[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    x = tl.load(scores + row * v + token, mask=token < v, other=-float("inf")).to(tl.float32)
    log_weights = (x - tl.load(highest + row)) / temperature
    weights = tl.exp(log_weights)
    weighted_logs = tl.where(weights > 0, log_weights, 0.0) * weights  # 0 * -inf counts as 0
    place = row * segments + segment
    tl.store(weight_sums + place, tl.sum(weights, 1), mask=segment < segments)
    tl.store(weighted_log_sums + place, tl.sum(weighted_logs, 1), mask=segment < segments)


@triton.jit
def _threshold(scores, out, p, counts, v, BLOCK: tl.constexpr):
    """A radix search for one row's threshold, which sorts nothing.

    No score is above 0, so a better score has a smaller magnitude, and magnitudes are ordered as
    their 31 bits are. Each of eight passes finds four more bits of the threshold's magnitude. It
    sums the weight of the tokens up to each of 16 limits, and takes the first that has enough.
    With ``counts``, each token weighs 1.
    """
    row, digits = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    found = tl.full([], 0, tl.int32)
    enough = tl.full([], 0, tl.float32)
    for search_pass in range(8):
        shift = tl.maximum(27 - 4 * search_pass, 0)
        limits = found + (digits << shift) + ((1 << shift) - 1)
        sums = tl.zeros([16, BLOCK], tl.float32)
        for start in range(0, v, BLOCK):
            token = start + tl.arange(0, BLOCK)
            x = tl.load(scores + row * v + token, mask=token < v, other=-float("inf"))
            magnitude = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
            weight = tl.exp(x) if counts is None else tl.full([BLOCK], 1, tl.float32)
            sums += tl.where(magnitude[None, :] <= limits[:, None], weight[None, :], 0.0)
        weights = tl.sum(sums, 1)
        if search_pass == 0:  # its last limit takes in every token
            enough = (
                p * tl.max(weights, 0) if counts is None else tl.load(counts + row).to(tl.float32)
            )
        found += tl.sum((weights < enough).to(tl.int32), 0) << shift
    tl.store(out + row, -found.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize_on_alignment=["keys", "positions"])
def _uniform(keys, positions, out, count, BLOCK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + row).to(tl.uint64, bitcast=True)
    stream = _mix(key + tl.load(positions + row).to(tl.uint64) * _STEP)
    bits = _mix(stream + (i + 1).to(tl.uint64) * _STEP)
    number = ((bits >> 11).to(tl.float32) + 0.5) * 2.0**-53
    tl.store(out + row * count + i, tl.minimum(number, 1 - 2.0**-24), mask=i < count)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 27)) * _SECOND_MULTIPLIER
    return x ^ (x >> 31)
