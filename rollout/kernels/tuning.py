"""Tuning: one optional pass over a shadow that gives the modules it knows a faster forward.

A shadow gives the same results without it, up to rounding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch.nn.functional as F

from rollout.internals import torch as torch_internals
from rollout.kernels import cuda
from rollout.kernels.cpu import require_own_threads
from rollout.kernels.cpu.tuning import tune_for_cpu
from rollout.kernels.forwards import fp32_head_forward, lora_forward
from rollout.models import structure
from rollout.models.copying import has_plain_weight, is_plain_linear
from rollout.models.shadow import Shadow


def tune(shadow: Shadow, *, prepack: bool = False, invariant: bool = False) -> None:
    """Tune ``shadow`` for its device. A module keeps its type, its weights and its place.

    Args:
        prepack: Whether a product may keep a copy of its weights in a faster layout.
        invariant: Use the forwards of ``batch_invariant`` alone. ``require_invariance`` must have
            accepted the shadow.
    """
    if shadow.device.type == "cpu":
        require_own_threads()
    if invariant:
        from rollout.kernels.cpu.invariant import replace_forwards

        replace_forwards(shadow)
        return
    if _has_global_hooks(shadow):  # a tuned forward skips the calls that would run them
        return
    has_plain_head = shadow.has_head and not shadow.scalar and is_plain_linear(shadow.head)
    if cuda.runs_triton(shadow.device) and not shadow.for_training:
        from rollout.kernels.cuda.tuning import tune_for_cuda

        tune_for_cuda(shadow)
    elif shadow.device.type == "cpu" and not cuda.is_gpu(shadow.device):
        tune_for_cpu(shadow, prepack=prepack)
    else:
        _tune_lora(shadow)
    if has_plain_head:
        shadow.head.forward = fp32_head_forward(shadow)


@contextmanager
def tuned(shadow: Shadow, **options: bool) -> Iterator[None]:
    """``tune`` for the block. Its end frees any copies of the weights."""
    plain = [module for module in shadow.root.modules() if "forward" not in vars(module)]
    try:
        tune(shadow, **options)
        yield
    finally:
        for module in plain:
            vars(module).pop("forward", None)


def _has_global_hooks(shadow: Shadow) -> bool:
    has_backward_hooks = shadow.for_training and torch_internals.has_global_backward_hooks()
    return has_backward_hooks or torch_internals.has_global_forward_hooks()


def _tune_lora(shadow: Shadow) -> None:
    for module in shadow.root.modules():
        lora = shadow.describe(module)
        if isinstance(lora, structure.LoRA) and has_plain_weight(module):
            base = partial(F.linear, weight=lora.weight, bias=lora.bias)
            module.forward = lora_forward(lora, base)
