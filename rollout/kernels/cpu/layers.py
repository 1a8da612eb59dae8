"""Swaps ``FusedLayer`` in for the decoder layers that it can stand for."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollout.kernels.cpu import is_plain_fp32, linear
from rollout.kernels.cpu.decoder_layer import FusedLayer, Norm, Sizes, Workspace, rotation
from rollout.kernels.cpu.jit.rowwise import weight_array
from rollout.kernels.cpu.linear import ArrayKernel, Weights
from rollout.kernels.replacements import Replacements
from rollout.models import structure
from rollout.models.attention import AttentionHandler
from rollout.models.copying import is_plain
from rollout.models.shadow import Shadow


def tune_layers(shadow: Shadow, replacements: Replacements) -> None:
    shared = _SharedByLayers()
    for index, module in enumerate(shadow.layers):
        layer = shadow.describe_layer(module)
        if layer and _can_skip_children(module) and (fused := _fuse(layer)):
            forward = _forward(module, index, layer, fused, shared, shadow.attention)
            replacements.add(module, forward)


class _SharedByLayers:
    """What the first layer of a step prepares, and the others use again."""

    def __init__(self) -> None:
        self.workspace = lru_cache(maxsize=1)(Workspace)
        self._positions: Any = None
        self._rotary_at: Any = None
        self._rotate: ArrayKernel | None = None

    def rotation(self, layer: structure.DecoderLayer, positions: Any) -> ArrayKernel | None:
        if positions is not self._positions or layer.rotary_at != self._rotary_at:
            self._positions, self._rotary_at = positions, layer.rotary_at
            self._rotate = rotation(layer.rotary_at(positions), layer.head_size)
        return self._rotate


def _forward(
    module: nn.Module,
    index: int,
    layer: structure.DecoderLayer,
    fused: FusedLayer,
    shared: _SharedByLayers,
    handler: AttentionHandler,
) -> Callable[..., Tensor]:
    """The layer's own forward still runs long steps, and the first, which gives its spec."""
    own_forward, sizes = type(module).forward, fused.sizes

    def forward(x: Tensor, **others: Any) -> Tensor:
        spec, (b, t, e) = handler.specs.get(index), x.shape
        fits = b == 1 and t <= linear.MATMUL_ROWS and e == sizes.e and is_plain_fp32(x)
        if spec and fits and not torch.is_autocast_enabled("cpu"):
            rotate = shared.rotation(layer, others[layer.positions_argument])
            if rotate is not None:
                attend = partial(handler.attend_unbatched, spec)
                return fused(x, shared.workspace(t, sizes), rotate, attend)
        return own_forward(module, x, **others)

    return forward


def _can_skip_children(module: nn.Module) -> bool:
    """A hook on the layer itself still runs, but the modules inside it are never called."""
    _, *children = module.modules()
    return "forward" not in vars(module) and all(map(is_plain, children))


def _fuse(layer: structure.DecoderLayer) -> FusedLayer | None:
    """The fused layer, if our kernels can read all the weights."""
    linears: list[Any] = [*layer.projections, layer.mlp.gate, layer.mlp.up, layer.mlp.down]
    norms = [layer.attention_norm, layer.mlp_norm, *layer.head_norms]
    if any(type(each) is not nn.Linear for each in linears):
        return None
    tensors = [norm.weight for norm in norms] + [x for each in linears for x in each.parameters()]
    if not all(map(is_plain_fp32, tensors)):
        return None
    q, k, v, output, gate, up, down = (Weights(each.weight, each.bias) for each in linears)
    d, e = layer.head_size, q.weight.shape[1]
    if any(norm.weight.shape != (size,) for norm, size in zip(norms, (e, e, d, d), strict=False)):
        return None
    stacks = ([q, k, v], [output], [gate, up], [down])
    products = [product for product in map(linear.array_product, stacks) if product is not None]
    if len(products) < len(stacks):
        return None
    attention_norm, mlp_norm, *head_norms = (
        Norm(weight_array(norm.weight), np.float32(norm.eps)) for norm in norms
    )
    return FusedLayer(
        sizes=Sizes(e=e, h=len(q.weight) // d, kv=len(k.weight) // d, d=d, mlp=len(up.weight)),
        attention_norm=attention_norm,
        qkv=products[0],
        head_norms=tuple(head_norms),
        output=products[1],
        mlp_norm=mlp_norm,
        gate_up=products[2],
        down=products[3],
    )
