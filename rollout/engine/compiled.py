"""``compile=True``: the decode step as one graph, which a GPU replays.

This is the one place that uses the private names of torch's compiler.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel

from rollout.cache.padded import LaneStep, PaddedCache
from rollout.kernels.cuda.graphs import Graph
from rollout.models.shadow import Adapter, Batch

if TYPE_CHECKING:  # it imports Triton
    from rollout.cache.resident import ResidentCache

StaticCache: TypeAlias = "PaddedCache | ResidentCache"

_SETTINGS = {
    # All models in a process share one function's entries, and torch allows 8 by default.
    "recompile_limit": 256,
    "accumulated_recompile_limit": 256,
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
}


class CompiledDecode:
    """``model`` is a shadow of its own, with no tuned layer: the compiler cannot trace those."""

    def __init__(self, model: Adapter) -> None:
        model.prepare_to_compile()
        self.model = model

    def logits(self, batch: Batch, cache: StaticCache) -> Tensor:
        """Of the tokens that ``batch`` keeps. The cache has prepared it as a decode step."""
        step = cache.step
        assert step is not None
        if (shape := tuple(step.inputs.shape)) not in cache.graphs:
            if isinstance(step, LaneStep):
                _mark_dynamic(step)
                run = partial(self._run, step, _cur_sdpa_kernel_backends(with_priority=True))
            else:  # the packed layout's is recorded as it is, around its own kernel
                run = partial(self.model.all_logits, step.inputs[0], step.positions, step.attend)
            cache.graphs[shape] = _record(run, self.model.device, list(cache.graphs.values()))
        return cache.graphs[shape]()[batch.keep]  # a copy, so the next replay cannot change it

    def _run(self, step: LaneStep, backends: list[SDPBackend]) -> Tensor:
        try:
            with torch._dynamo.config.patch(_SETTINGS):
                return _compiled()(self.model, step, backends)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n\n")[0]
            raise ValueError(
                f"compile=True: the decode step of this {self.model.name} does not compile as one "
                f"graph: {cause}"
            ) from error


def decode(model: Adapter, step: LaneStep, backends: list[SDPBackend]) -> Tensor:
    """``[b * c, v]``. As an argument, the caller's choice of kernels is compiled in."""
    with sdpa_kernel(backends, set_priority=True):
        return model.all_logits(step.inputs[0].flatten(), step.inputs[1].flatten(), step.attend)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(decode, fullgraph=True, dynamic=False)


def _mark_dynamic(step: LaneStep) -> None:
    """One graph serves every number of lanes and columns, and a second every length of draft."""
    mark = torch._dynamo.maybe_mark_dynamic
    mark(step.inputs, [1, 2])
    mark(step.mask, [0, 1])
    for pair in step.layers.values():
        for stored in pair:
            mark(stored, [0, 2])


def _record(
    run: Callable[[], Tensor], device: torch.device, others: Sequence[Callable[[], Tensor]]
) -> Callable[[], Tensor]:
    """The warm-up only writes this step's own keys again, and sampling is no part of the step."""
    if device.type != "cuda":
        return run
    return Graph(run, device, next((x for x in others if isinstance(x, Graph)), None))
