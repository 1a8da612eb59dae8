"""The GPU's pass over a shadow: whole layers first, then the norms and MLPs of any others.

The linear layers are called as they are, so they read the live weights and any adapters.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from rollout.kernels.cuda import checks, rowwise
from rollout.kernels.reference import rowwise as reference
from rollout.models import structure
from rollout.models.attention import AttentionHandler
from rollout.models.copying import is_plain, is_plain_linear
from rollout.models.shadow import Shadow
from rollout.models.structure import Rotary


def tune_for_cuda(shadow: Shadow) -> None:
    rotaries = _RotaryOfForward()
    for index, module in enumerate(shadow.layers):
        layer = shadow.describe_layer(module) if index in shadow.own_layers else None
        if layer and _can_fuse(module, layer):
            forward = _layer_forward(module, index, layer, rotaries, shadow.attention)
            module.forward = forward
    for module in shadow.root.modules():
        description = shadow.describe(module) if is_plain(module) else None
        if isinstance(description, structure.RMSNorm) and _is_readable(description):
            module.forward = partial(_norm_forward, module, description)
        elif isinstance(description, structure.SwiGLU) and is_plain(description.silu):
            module.forward = partial(_mlp_forward, description)


class _RotaryOfForward:
    """The rotation that a forward's first layer looks up, and the others use again."""

    def __init__(self) -> None:
        self._index = -1  # of the layer that asked last
        self._rotary_at: Any = None
        self._rotary: Rotary | None = None

    def at(self, index: int, layer: structure.DecoderLayer, positions: Any) -> Rotary:
        # A graph's positions are one tensor at every step, so only the order shows a new forward.
        is_new_forward = index <= self._index
        if self._rotary is None or is_new_forward or layer.rotary_at != self._rotary_at:
            self._rotary_at, self._rotary = layer.rotary_at, layer.rotary_at(positions)
        self._index = index
        return self._rotary


def _layer_forward(
    module: nn.Module,
    index: int,
    layer: structure.DecoderLayer,
    rotaries: _RotaryOfForward,
    handler: AttentionHandler,
) -> Callable[..., Tensor]:
    def forward(x: Tensor, **others: Any) -> Tensor:
        rotary = rotaries.at(index, layer, others[layer.positions_argument])
        covers_head = _rotated_features(rotary) == layer.head_size
        if covers_head and _norm_suits(x, layer.attention_norm):
            return _fused_layer(layer, x, rotary, handler)
        return type(module).forward(module, x, **others)

    return forward


def _fused_layer(
    layer: structure.DecoderLayer, x: Tensor, rotary: Rotary, handler: AttentionHandler
) -> Tensor:
    """``x [1, t, e]``. Seven matrix products, and at most seven kernels of ours."""
    (to_q, to_k, to_v, to_output), t = layer.projections, x.shape[1]
    hidden = rowwise.rms_norm(x, layer.attention_norm)
    q, k, v = (project(hidden).view(t, -1, layer.head_size) for project in (to_q, to_k, to_v))
    shape = q.shape[1], k.shape[1], layer.head_size, bool(layer.head_norms)
    kernels = rowwise if checks.rotation_works(q.device, q.dtype, *shape) else reference
    q, k = kernels.rotate(q, k, rotary, layer.head_norms)
    attended = handler.attend_unbatched(
        layer.spec, *(each.to(v.dtype).transpose(0, 1) for each in (q, k, v))
    )
    x, hidden = rowwise.add_and_norm(x, to_output(attended.reshape(1, t, -1)), layer.mlp_norm)
    return _add_product(x, layer.mlp.down, _activation(layer.mlp, hidden))


def _add_product(x: Tensor, linear: Any, inputs: Tensor) -> Tensor:
    """``x + linear(inputs)``. A bare product does the sum itself, and overwrites ``x``."""
    is_bare = is_plain_linear(linear) and linear.bias is None
    if is_bare and x.dtype == inputs.dtype == linear.weight.dtype:
        return x[0].addmm_(inputs[0], linear.weight.T)[None]
    return x + linear(inputs)


def _norm_forward(module: nn.Module, norm: structure.RMSNorm, x: Tensor) -> Tensor:
    return rowwise.rms_norm(x, norm) if _norm_suits(x, norm) else type(module).forward(module, x)


def _mlp_forward(mlp: structure.SwiGLU, x: Tensor) -> Tensor:
    return mlp.down(_activation(mlp, x))


def _activation(mlp: structure.SwiGLU, x: Tensor) -> Tensor:
    gate, up = mlp.gate(x), mlp.up(x)
    is_alike = gate.shape == up.shape and gate.dtype == up.dtype
    if is_alike and checks.swiglu_works(gate.device, gate.dtype):
        return rowwise.swiglu(gate, up)
    return mlp.silu(gate) * up


def _can_fuse(module: nn.Module, layer: structure.DecoderLayer) -> bool:
    """Only the linear layers are still called, so no other module inside may have a hook."""
    called = {inner for each in layer.all_projections for inner in each.modules()}
    _, *children = module.modules()
    norms = layer.all_norms
    e, d = len(layer.attention_norm.weight), layer.head_size
    return (
        "forward" not in vars(module)
        and all(is_plain(child) for child in children if child not in called)
        and all(map(_is_readable, norms))
        and [len(norm.weight) for norm in norms] in ([e, e], [e, e, d, d])
    )


def _is_readable(norm: structure.RMSNorm) -> bool:
    weight = norm.weight
    return isinstance(weight, nn.Parameter) and weight.ndim == 1 and weight.is_contiguous()


def _norm_suits(x: Tensor, norm: structure.RMSNorm) -> bool:
    """With a weight of another dtype, the libraries differ in the dtype that they return."""
    e = len(norm.weight)
    fits = x.shape[-1] == e and x.dtype == norm.weight.dtype and x.numel() > 0
    return fits and checks.norm_works(x.device, x.dtype, e)


def _rotated_features(rotary: Rotary) -> int:
    if isinstance(rotary, structure.SplitRotary):
        return rotary.cos.shape[-1]
    return 2 * rotary.table.shape[1]
