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

from rollout.kernels.cpu import layers, linear
from rollout.kernels.cpu.jit import rowwise
from rollout.kernels.cpu.jit.products import StackedProduct
from rollout.kernels.cpu.layers import FusedLayer, ReadableLayer, RotaryTables, SharedByLayers
from rollout.kernels.forwards import Projection
from rollout.kernels.gradients import with_gradient_of, with_linear_gradient
from rollout.kernels.invariance import layer_modules, refuse
from rollout.kernels.reference.rowwise import rotate_heads
from rollout.models import structure
from rollout.models.shadow import Shadow

_UNREADABLE = "needs ordinary, contiguous weights in fp32 or bf16, which are not quantised"


def replace_forwards(shadow: Shadow) -> None:
    shared = SharedByLayers(shadow)
    for _, module in layer_modules(shadow):
        forward: Callable[..., Tensor]
        if not shadow.for_training:
            forward = _fused_forward(_read(shadow, module), shared)
        else:
            forward = partial(_differentiable_layer, shadow, module, shared)
            if module in shadow.checkpointed_layers:
                forward = partial(checkpoint, forward, use_reentrant=False)
        module.forward = forward
    if shadow.has_head:
        norm = shadow.final_norm
        norm.forward = partial(_final_norm, shadow, norm)
        shadow.head.forward = partial(_head, shadow)


def _read(shadow: Shadow, module: nn.Module) -> ReadableLayer:
    layer = layers.readable_layer(shadow, module) or refuse(_UNREADABLE)
    spec = replace(layer.described.spec, is_invariant=True)
    return layer._replace(described=replace(layer.described, spec=spec))


def _fused_forward(layer: ReadableLayer, shared: SharedByLayers) -> Callable[..., Tensor]:
    fused = FusedLayer(layer, shared, invariant=True)
    return lambda x, **others: fused(x, _rotation(shared, layer.described, others))


def _differentiable_layer(
    shadow: Shadow, module: nn.Module, shared: SharedByLayers, x: Tensor, **others: Any
) -> Tensor:
    """``x [1, t, e]``. The layer is described now, as FSDP2 has only just gathered its weights."""
    layer, (qkv, output, gate_up, down), _, dtype = _read(shadow, module)
    rows = x.squeeze(0).float()

    projected = _project(qkv, _norm(layer.attention_norm, rows))
    q, k, v = (each.unflatten(1, (-1, layer.head_size)) for each in projected)
    if layer.head_norms:
        q, k = _norm(layer.head_norms[0], q), _norm(layer.head_norms[1], k)
    rotation = _rotation(shared, layer, others)
    rotary = layer.rotary_at(others[layer.positions_argument])
    q, k = _rotated(q, rotation, rotary), _rotated(k, rotation, rotary)
    heads = (each.to(dtype).transpose(0, 1) for each in (q, k, v))
    attended = shared.attend(layer.spec, *heads)
    rows = _project(output, attended.flatten(1).float())[0] + rows

    gate, up = _project(gate_up, _norm(layer.mlp_norm, rows))
    rows = rows + _project(down, rowwise.SwiGLU.apply(gate, up))[0]
    return rows[None].to(x.dtype, copy=True)  # FSDP2 cannot hook a view


def _final_norm(shadow: Shadow, module: nn.Module, x: Tensor) -> Tensor:
    norm = shadow.describe(module)
    assert isinstance(norm, structure.RMSNorm)
    return _norm(norm, x.float()).to(x.dtype)


def _head(shadow: Shadow, x: Tensor) -> Tensor:
    """Logits in fp32. The weights are looked up at each call, as ``scoring/head.py`` swaps them."""
    projection = layers.readable_projection(shadow, shadow.head) or refuse(_UNREADABLE)
    return _project([projection], x.float())[0]


def _norm(norm: structure.RMSNorm, x: Tensor) -> Tensor:
    return rowwise.RMSNorm.apply(x, norm.weight.float(), norm.eps)


def _rotation(
    shared: SharedByLayers, layer: structure.DecoderLayer, arguments: dict[str, Any]
) -> RotaryTables:
    tables = shared.rotary.tables(layer, arguments)
    return tables or refuse("needs rotary embeddings that cover the whole of each head")


def _rotated(x: Tensor, rotation: RotaryTables, rotary: Any) -> Tensor:
    """``x [t, heads, d]``."""
    value = x.detach().clone(memory_format=torch.contiguous_format)
    rows = value.flatten(1).numpy()
    rowwise.rotate_into(rows, *rotation.arrays, rows)
    return with_gradient_of(value, partial(rotate_heads, rotary=rotary), x)


def _project(stack: Sequence[Projection], x: Tensor) -> Sequence[Tensor]:
    """Each projection of ``x``, from and to fp32."""
    sizes = [len(each.base.weight) for each in stack]
    values = StackedProduct(stack, invariant=True)(x).split_with_sizes(sizes, dim=-1)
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
