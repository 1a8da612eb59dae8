"""The forwards of ``batch_invariant``, for generation and for training.

Generation runs ``FusedLayer``. Training runs ``_differentiable_layer``, which calls the same
kernels in the same order, and attaches a backward pass to each result. They must change together.

Autocast is ignored: both sides compute in the dtype of the weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rollout.kernels.cpu import linear
from rollout.kernels.cpu.jit import rowwise
from rollout.kernels.cpu.layers import RotaryTables, SharedByLayers, Stacks, fuse, readable_stacks
from rollout.kernels.cpu.projections import readable_projection, stacked_product
from rollout.kernels.forwards import Projection
from rollout.kernels.gradients import with_gradient_of, with_linear_gradient
from rollout.kernels.invariance import layer_modules, refuse
from rollout.kernels.reference.rowwise import rotate_heads
from rollout.models import structure
from rollout.models.shadow import Shadow

_UNREADABLE = "needs ordinary, contiguous weights in fp32 or bf16, which are not quantised"


def replace_forwards(shadow: Shadow) -> None:
    shared = SharedByLayers()
    for _, module in layer_modules(shadow):
        forward: Callable[..., Tensor]
        if not shadow.for_training:
            forward = _fused_forward(shadow, module, shared)
        else:
            forward = partial(_differentiable_layer, shadow, module, shared)
            if module in shadow.checkpointed_layers:
                forward = partial(checkpoint, forward, use_reentrant=False)
        module.forward = forward
    if shadow.has_head:
        norm = shadow.final_norm
        norm.forward = partial(_final_norm, shadow, norm)
        shadow.head.forward = partial(_head, shadow)


def _describe(shadow: Shadow, module: nn.Module) -> tuple[structure.DecoderLayer, Stacks]:
    layer = shadow.describe_layer(module)
    stacks = readable_stacks(shadow, layer) if layer else None
    if layer is None or stacks is None:
        refuse(_UNREADABLE)
    return replace(layer, spec=replace(layer.spec, is_invariant=True)), stacks


def _fused_forward(
    shadow: Shadow, module: nn.Module, shared: SharedByLayers
) -> Callable[..., Tensor]:
    layer, stacks = _describe(shadow, module)
    fused, dtype = fuse(layer, stacks, invariant=True), stacks.qkv[0].base.weight.dtype
    assert fused is not None
    attend = partial(shadow.attention.attend_unbatched, layer.spec)

    def forward(x: Tensor, **others: Any) -> Tensor:
        work = shared.workspace(x.shape[1], fused.sizes, dtype)
        return fused(x, work, _rotation(shared, layer, others), attend)

    return forward


def _differentiable_layer(
    shadow: Shadow, module: nn.Module, shared: SharedByLayers, x: Tensor, **others: Any
) -> Tensor:
    """``x [1, t, e]``. The layer is described now, as FSDP2 has only just gathered its weights."""
    layer, stacks = _describe(shadow, module)
    rows, dtype = x.squeeze(0).float(), stacks.qkv[0].base.weight.dtype

    projected = _project(stacks.qkv, _norm(layer.attention_norm, rows))
    q, k, v = (each.unflatten(1, (-1, layer.head_size)) for each in projected)
    if layer.head_norms:
        q, k = _norm(layer.head_norms[0], q), _norm(layer.head_norms[1], k)
    rotation = _rotation(shared, layer, others)
    rotary = layer.rotary_at(others[layer.positions_argument])
    q, k = _rotated(q, rotation, rotary), _rotated(k, rotation, rotary)
    heads = (each.to(dtype).transpose(0, 1) for each in (q, k, v))
    attended = shadow.attention.attend_unbatched(layer.spec, *heads)
    rows = _project(stacks.output, attended.flatten(1).float())[0] + rows

    gate, up = _project(stacks.gate_up, _norm(layer.mlp_norm, rows))
    rows = rows + _project(stacks.down, rowwise.SwiGLU.apply(gate, up))[0]
    return rows[None].to(x.dtype, copy=True)  # FSDP2 cannot hook a view


def _final_norm(shadow: Shadow, module: nn.Module, x: Tensor) -> Tensor:
    norm = shadow.describe(module)
    assert isinstance(norm, structure.RMSNorm)
    return _norm(norm, x.float()).to(x.dtype)


def _head(shadow: Shadow, x: Tensor) -> Tensor:
    """Logits in fp32. The weights are looked up at each call, as ``scoring/head.py`` swaps them."""
    projection = readable_projection(shadow, shadow.head)
    if projection is None:
        refuse(_UNREADABLE)
    return _project([projection], x.float())[0]


def _norm(norm: structure.RMSNorm, x: Tensor) -> Tensor:
    return rowwise.RMSNorm.apply(x, norm.weight.float(), norm.eps)


def _rotation(
    shared: SharedByLayers, layer: structure.DecoderLayer, arguments: dict[str, Any]
) -> RotaryTables:
    rotation = shared.rotation(layer, arguments[layer.positions_argument])
    if rotation is None:
        refuse("needs rotary embeddings that cover the whole of each head")
    return rotation


def _rotated(x: Tensor, rotation: RotaryTables, rotary: Any) -> Tensor:
    """``x [t, heads, d]``."""
    value = x.detach().clone(memory_format=torch.contiguous_format)
    rows = value.flatten(1).numpy()
    rowwise.rotate_into(rows, *rotation.arrays, rows)
    return with_gradient_of(value, partial(rotate_heads, rotary=rotary), x)


def _project(stack: Sequence[Projection], x: Tensor) -> Sequence[Tensor]:
    """Each projection of ``x``, from and to fp32."""
    kernel = stacked_product(stack, invariant=True)
    if kernel is None:
        refuse(_UNREADABLE)
    sizes = [len(each.base.weight) for each in stack]
    values = linear.run_on_tensor(kernel, x, sum(sizes)).split_with_sizes(sizes, dim=-1)
    if not torch.is_grad_enabled():
        return values
    rounded, outputs = x.to(stack[0].base.weight.dtype), []
    for value, (base, adapter) in zip(values, stack, strict=True):
        if adapter is not None:
            low_rank = partial(_low_rank_term, adapter.scale)
            value = with_gradient_of(value, low_rank, x, adapter.down, adapter.up)
        outputs.append(with_linear_gradient(value, rounded, *base, linear.training_product(base)))
    return outputs


def _low_rank_term(scale: float, x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return F.linear(scale * F.linear(x, down.float()), up.float())
