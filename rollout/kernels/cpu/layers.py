"""A decoder layer for generation: one kernel, the attention, and another kernel.

All between the products is fp32. In bf16, the attention's inputs and the output are rounded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollout.kernels.cpu import READABLE_DTYPES, is_readable, linear
from rollout.kernels.cpu.jit.calls import Held, hold
from rollout.kernels.cpu.jit.compiler import empty, use_torch_threads
from rollout.kernels.cpu.jit.layer import (
    Buffers,
    FirstHalf,
    Memory,
    Norm,
    Rotation,
    SecondHalf,
    after_attention,
    before_attention,
)
from rollout.kernels.cpu.jit.products import StackedProduct
from rollout.kernels.cpu.jit.rowwise import weight_array
from rollout.kernels.cpu.projections import readable_projection, stacked_product
from rollout.kernels.forwards import Projection
from rollout.kernels.modes import autocast_dtype
from rollout.models import structure
from rollout.models.attention import AttentionHandler
from rollout.models.copying import has_plain_children
from rollout.models.shadow import Shadow
from rollout.models.structure import InterleavedRotary, Rotary


class Sizes(NamedTuple):
    e: int  # hidden size
    h: int  # query heads
    kv: int  # key/value heads
    d: int  # head size
    mlp: int  # the MLP's inner size


class RotaryTables(NamedTuple):
    arrays: Rotation
    held: Held  # the same


class Workspace:
    """The intermediate results of ``t`` tokens. All layers of these sizes may share one."""

    def __init__(self, t: int, sizes: Sizes, attention_dtype: torch.dtype) -> None:
        e, h, kv, d, mlp = sizes
        widths = e, e, (h + 2 * kv) * d, h * d, 2 * mlp, mlp
        buffers = Buffers(*(empty(t, width)[1] for width in widths))
        self.buffers = hold(buffers)
        # In fp32, the attention reads its inputs where they are computed.
        heads = torch.from_numpy(buffers.qkv).to(attention_dtype)
        self.heads = _memory(heads)
        self.attention_inputs = heads.view(t, -1, d).transpose(0, 1).split([h, kv, kv])


@dataclass(frozen=True, slots=True)
class FusedLayer:
    """What ``structure.DecoderLayer`` describes. q, k and v share a product, as do gate and up."""

    sizes: Sizes
    max_tokens: float  # past so many, a library's products are faster
    first_half: Held  # a FirstHalf
    second_half: Held  # a SecondHalf
    products: Sequence[StackedProduct]  # they keep alive what the halves point to

    def __call__(
        self, x: Tensor, work: Workspace, rotation: RotaryTables, attend: Callable[..., Tensor]
    ) -> Tensor:
        """``x [1, t, e]``. ``attend(q, k, v)`` must keep none of its inputs."""
        x, workers = x.contiguous(), use_torch_threads()
        before_attention(
            _memory(x), self.first_half, rotation.held, work.buffers, work.heads, workers
        )
        attended, out = attend(*work.attention_inputs).contiguous(), torch.empty_like(x)
        after_attention(_memory(attended), self.second_half, work.buffers, _memory(out), workers)
        return out


def _memory(x: Tensor) -> Memory:
    return x.data_ptr(), x.element_size()


def rotation(rotary: Rotary, head_size: int) -> RotaryTables | None:
    """These tables as the kernel reads them, if they cover a whole head."""
    if isinstance(rotary, InterleavedRotary):
        cos, sin = rotary.table.repeat_interleave(2, dim=1).unbind(2)
    else:
        cos, sin = rotary.cos, rotary.sin
    if cos.shape[-1] != head_size:
        return None
    tables = [each.float().contiguous().numpy(force=True) for each in (cos, sin)]
    arrays = Rotation(tables[0], tables[1], isinstance(rotary, InterleavedRotary))
    return RotaryTables(arrays, hold(arrays))


class Stacks(NamedTuple):
    """A layer's projections, grouped by their input."""

    qkv: Sequence[Projection]
    output: Sequence[Projection]
    gate_up: Sequence[Projection]
    down: Sequence[Projection]


def tune_layers(shadow: Shadow) -> None:
    shared = SharedByLayers()
    for module in shadow.layers:
        layer = shadow.describe_layer(module)
        if not (layer and "forward" not in vars(module) and has_plain_children(module)):
            continue
        if stacks := readable_stacks(shadow, layer):
            module.forward = _forward(module, layer, stacks, shared, shadow.attention)


class SharedByLayers:
    """What the first layer of a step prepares, and the others use again."""

    def __init__(self) -> None:
        self.workspace = lru_cache(maxsize=1)(Workspace)
        self._positions: Any = None
        self._rotary_at: Any = None
        self._rotation: RotaryTables | None = None

    def rotation(self, layer: structure.DecoderLayer, positions: Any) -> RotaryTables | None:
        if positions is not self._positions or layer.rotary_at != self._rotary_at:
            self._positions, self._rotary_at = positions, layer.rotary_at
            self._rotation = rotation(layer.rotary_at(positions), layer.head_size)
        return self._rotation


def _forward(
    module: nn.Module,
    layer: structure.DecoderLayer,
    stacks: Stacks,
    shared: SharedByLayers,
    handler: AttentionHandler,
) -> Callable[..., Tensor]:
    """The layer's own forward still runs the steps for which a library's product is faster."""
    own_forward, weight = type(module).forward, stacks.qkv[0].base.weight
    attend = partial(handler.attend_unbatched, layer.spec)

    @cache
    def fused_in(dtype: torch.dtype) -> FusedLayer | None:
        """Under autocast, it holds copies of the weights in ``dtype``, as autocast itself would."""
        if dtype not in READABLE_DTYPES:
            return None
        cast = ([each.to(dtype) for each in stack] for stack in stacks)
        return fuse(layer, Stacks(*cast), invariant=False)

    def forward(x: Tensor, **others: Any) -> Tensor:
        dtype, (b, t, e) = autocast_dtype(weight), x.shape
        fused = fused_in(dtype)
        if fused and b == 1 and t <= fused.max_tokens and e == fused.sizes.e and is_readable(x):
            tables = shared.rotation(layer, others[layer.positions_argument])
            if tables is not None and len(tables.arrays.cos) == t:
                return fused(x, shared.workspace(t, fused.sizes, dtype), tables, attend)
        return own_forward(module, x, **others)

    return forward


def readable_stacks(shadow: Shadow, layer: structure.DecoderLayer) -> Stacks | None:
    """The layer's projections, if our kernels can read them and its norms."""
    modules = layer.all_projections
    found = [each for module in modules if (each := readable_projection(shadow, module))]
    if len(found) < len(modules) or len({each.base.weight.dtype for each in found}) > 1:
        return None
    if not all(each.base.weight.is_contiguous() for each in found):
        return None
    q, k, v, output, gate, up, down = found
    d, e = layer.head_size, q.base.weight.shape[1]
    h, kv, mlp = len(q.base.weight) // d, len(k.base.weight) // d, len(up.base.weight)
    shapes = [(h * d, e), (kv * d, e), (kv * d, e), (e, h * d), (mlp, e), (mlp, e), (e, mlp)]
    if [each.base.weight.shape for each in found] != shapes:  # the kernels check no bounds
        return None
    for norm, size in zip(layer.all_norms, (e, e, d, d), strict=False):
        if not is_readable(norm.weight) or norm.weight.shape != (size,):
            return None
    return Stacks([q, k, v], [output], [gate, up], [down])


def fuse(layer: structure.DecoderLayer, stacks: Stacks, *, invariant: bool) -> FusedLayer | None:
    """The fused layer, or ``None`` on a processor for which our products are not tuned."""
    products = [each for x in stacks if (each := stacked_product(x, invariant=invariant))]
    if len(products) < len(stacks):
        return None
    qkv, output, gate_up, down = (product.operands for product in products)
    q_norm, k_norm = map(_norm, layer.head_norms or (None, None))
    q, k, _ = (each.base.weight for each in stacks.qkv)
    _, up = (each.base.weight for each in stacks.gate_up)
    d = layer.head_size
    return FusedLayer(
        sizes=Sizes(e=q.shape[1], h=len(q) // d, kv=len(k) // d, d=d, mlp=len(up)),
        max_tokens=linear.most_kernel_rows(q.dtype),
        first_half=hold(
            FirstHalf(_norm(layer.attention_norm), qkv, q_norm, k_norm, len(q), len(k))
        ),
        second_half=hold(SecondHalf(output, _norm(layer.mlp_norm), gate_up, down)),
        products=products,
    )


def _norm(norm: structure.RMSNorm | None) -> Norm:
    if norm is None:
        return Norm(np.empty(0, np.float32), np.float32(0))
    return Norm(weight_array(norm.weight.float().contiguous()), np.float32(norm.eps))
