"""Tuning: one optional pass over a shadow that gives the modules it knows a faster forward.

A shadow gives the same results without it, up to rounding.
"""

from functools import partial

import torch.nn.functional as F

from rollout.internals import torch as torch_internals
from rollout.kernels import cuda
from rollout.kernels.cpu import require_own_threads
from rollout.kernels.cpu.tuning import tune_for_cpu
from rollout.kernels.head import fp32_head_forward
from rollout.kernels.lora import lora_forward
from rollout.kernels.replacements import Replacements
from rollout.models import structure
from rollout.models.copying import has_plain_weight, is_plain_linear
from rollout.models.shadow import Shadow


def tune(shadow: Shadow, *, prepack: bool = False, invariant: bool = False) -> Replacements:
    """Tune ``shadow`` for its device, until ``undo`` is called on the result.

    Args:
        prepack: Whether a product may keep a copy of its weights in a faster layout.
        invariant: Use the forwards of ``batch_invariant`` alone. ``require_invariance`` must have
            accepted the shadow.
    """
    if shadow.device.type == "cpu":
        require_own_threads()
    replacements = Replacements()
    if invariant:
        from rollout.kernels.cpu.invariant import replace_forwards

        replace_forwards(shadow, replacements)
        return replacements
    if _has_global_hooks(shadow):  # a tuned forward skips the calls that would run them
        return replacements
    has_plain_head = shadow.has_head and not shadow.scalar and is_plain_linear(shadow.head)
    if cuda.runs_triton(shadow.device) and not shadow.for_training:
        from rollout.kernels.cuda.tuning import tune_for_cuda

        tune_for_cuda(shadow, replacements)
    if shadow.device.type == "cpu" and not cuda.is_gpu(shadow.device):
        tune_for_cpu(shadow, replacements, prepack=prepack)
    else:
        _tune_lora(shadow, replacements)
    if has_plain_head:
        replacements.add(shadow.head, fp32_head_forward(shadow.head, shadow.for_training))
    return replacements


def _has_global_hooks(shadow: Shadow) -> bool:
    has_backward_hooks = shadow.for_training and torch_internals.has_global_backward_hooks()
    return has_backward_hooks or torch_internals.has_global_forward_hooks()


def _tune_lora(shadow: Shadow, replacements: Replacements) -> None:
    for module in shadow.root.modules():
        lora = shadow.describe(module)
        if isinstance(lora, structure.LoRA) and has_plain_weight(module):
            base = partial(F.linear, weight=lora.weight, bias=lora.bias)
            replacements.add(module, lora_forward(lora, base))
