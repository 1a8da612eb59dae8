"""The sampler's kernels, each on the back end that suits its tensors.

``reference/sampling.py`` says what they compute.
"""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from rollout.kernels import cpu, cuda
from rollout.kernels.cuda import checks
from rollout.kernels.reference import sampling as reference


def segment_sums(
    scores: Tensor, highest: Tensor, temperature: float, segment: int
) -> tuple[Tensor, Tensor]:
    kernels = _back_end(scores.device, scores.dtype)
    if kernels is reference and cpu.HAS_NUMBA and scores.is_cpu:
        from rollout.kernels.cpu.jit import rowwise

        kernels = rowwise
    return kernels.segment_sums(scores, highest, temperature, segment)


def top_p_threshold(scores: Tensor, p: float) -> Tensor:
    """``scores`` are fp32, and none is above 0."""
    return _back_end(scores.device, scores.dtype).top_p_threshold(scores, p)


def top_count_threshold(scores: Tensor, counts: Tensor) -> Tensor:
    """``scores`` are fp32, and none is above 0."""
    kernels = _back_end(scores.device, scores.dtype)
    if kernels is not reference or not scores.is_cpu:
        return kernels.top_count_threshold(scores, counts)
    # NumPy selects with SIMD. torch's topk of thousands takes ten times as long.
    pairs = zip(scores.numpy(), counts.tolist(), strict=True)
    return scores.new_tensor([[np.partition(row, -count)[-count]] for row, count in pairs])


def uniform(keys: Tensor, positions: Tensor, count: int) -> Tensor:
    return _back_end(keys.device, torch.float32).uniform(keys, positions, count)


def _back_end(device: torch.device, dtype: torch.dtype) -> ModuleType:
    if not (cuda.runs_triton(device) and checks.sampling_works(device, dtype)):
        return reference
    from rollout.kernels.cuda import sampling

    return sampling
