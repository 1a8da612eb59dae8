"""``batch_invariant``: which models can have it. ``cpu/invariant.py`` has its forwards.

Every sum behind a logprob is then one of our CPU kernels, whose order depends on that token alone.
Generation and scoring call the same kernels. Nothing falls back on a library, so what the kernels
cannot run is refused.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from rollout.errors import OptionError
from rollout.internals import torch as torch_internals
from rollout.kernels import cpu, cuda
from rollout.kernels.forwards import as_projection
from rollout.models import structure
from rollout.models.copying import has_plain_children
from rollout.models.shadow import Shadow


def refuse(problem: str) -> NoReturn:
    raise OptionError("batch_invariant", problem)


def require_invariance(shadow: Shadow) -> None:
    """Refuse by the model's structure. FSDP2 need not have gathered its weights."""
    if shadow.device.type != "cpu" or cuda.is_gpu(shadow.device):
        refuse(f"runs only on a CPU, and the model is on {shadow.device}")
    if not cpu.HAS_NUMBA:
        refuse("needs Numba: pip install numba")
    if shadow.dtype not in cpu.READABLE_DTYPES:
        refuse(f"needs weights in fp32 or bf16, and these are {shadow.dtype}")
    if torch_internals.has_global_forward_hooks():
        refuse("cannot run a forward hook that is registered for all modules")
    for index, module in layer_modules(shadow):
        layer = shadow.describe_layer(module)
        if layer is None:
            refuse(
                f"covers Llama, Mistral, Qwen2 and Qwen3. Layer {index} of this {shadow.name}, a "
                f"{type(module).__name__}, is not built as theirs are."
            )
        is_patched = "forward" in vars(module) and module not in shadow.checkpointed_layers
        if is_patched or not has_plain_children(module):
            refuse(f"cannot run the hook or the replaced forward inside layer {index}")
        for projection in layer.all_projections:
            _require_linear(shadow, projection, f"a projection in layer {index}")
    if shadow.has_head:
        _require_linear(shadow, shadow.head, "the output layer")
        if "forward" in vars(shadow.head) or not has_plain_children(shadow.head):
            refuse("cannot run the replaced forward, or the hook inside, of the output layer")
        norm = shadow.final_norm
        if not isinstance(shadow.describe(norm), structure.RMSNorm) or "forward" in vars(norm):
            refuse(f"needs an ordinary RMSNorm after the layers, not this {type(norm).__name__}")


def layer_modules(shadow: Shadow) -> Iterator[tuple[int, nn.Module]]:
    """Each layer that the shadow holds, with its index and without any checkpointing wrapper."""
    for index in shadow.own_layers:
        yield index, torch_internals.inside_checkpoint_wrapper(shadow.layers[index])


def _require_linear(shadow: Shadow, module: Any, where: str) -> None:
    if as_projection(shadow, module) is None:
        kind = f"{type(module).__module__}.{type(module).__name__}"
        refuse(
            f"covers linear layers with at most one plain LoRA adapter, and not {where}, a {kind}"
        )
