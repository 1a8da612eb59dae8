"""``compile=True`` with the padded layout: the decode step as one graph, which a GPU replays."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rollout.cache.padded import PaddedCache, PaddedStep
from rollout.errors import InputError, OptionName
from rollout.internals import torch as torch_internals
from rollout.kernels.reference.attention import attention_backends
from rollout.models.shadow import ModelInput, Shadow


def compiled_logits(shadow: Shadow, inputs: ModelInput, cache: PaddedCache) -> Tensor:
    """``[k, v]``, for the decode step that the cache has prepared. ``shadow`` must not be tuned."""
    step = cache.step
    assert step is not None
    _mark_dynamic(step)
    run = partial(_run, shadow, step, attention_backends())
    # Indexing copies, so the next replay cannot change the result.
    return cache.compiled_graphs.run(step.inputs.shape, run)[inputs.logit_indices]


def _run(shadow: Shadow, step: PaddedStep, backends: list[SDPBackend]) -> Tensor:
    try:
        with torch_internals.compiler_settings():
            return _compiled()(shadow, step, backends)
    except torch_internals.compile_error_type() as error:
        cause = str(error).strip().partition("\n\n")[0]
        raise InputError(
            OptionName("compile"),
            f"=True: the decode step of this {shadow.name} does not compile as one graph: {cause}",
        ) from error


def decode(shadow: Shadow, step: PaddedStep, backends: list[SDPBackend]) -> Tensor:
    """``[b * c, v]``. ``backends`` is an argument so that another choice compiles another graph."""
    with sdpa_kernel(backends, set_priority=True):
        return shadow.all_logits(step.inputs[0].flatten(), step.inputs[1].flatten(), step.attend)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(decode, fullgraph=True, dynamic=False)


def _mark_dynamic(step: PaddedStep) -> None:
    """Let one graph serve every size of batch, and a second one every length of draft."""
    torch_internals.mark_dynamic(step.inputs, [1, 2])
    torch_internals.mark_dynamic(step.mask, [0, 1])
    for pair in step.layers.values():
        for stored in pair:
            torch_internals.mark_dynamic(stored, [0, 2])
