"""A decoder layer for generation: one kernel, the attention, and another kernel.

All between the products is fp32. In bf16, the attention's inputs and the output are rounded.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollout.kernels.cpu import READABLE_DTYPES, is_readable, linear
from rollout.kernels.cpu.jit import layer as kernels
from rollout.kernels.cpu.jit.calls import Held, hold
from rollout.kernels.cpu.jit.compiler import empty, use_torch_threads
from rollout.kernels.cpu.jit.products import StackedProduct
from rollout.kernels.cpu.jit.rowwise import weight_array
from rollout.kernels.forwards import Projection, SharedRotary, as_projection
from rollout.kernels.modes import autocast_dtype
from rollout.models import structure
from rollout.models.copying import has_plain_children
from rollout.models.shadow import Shadow


class Sizes(NamedTuple):
    e: int  # hidden size
    h: int  # query heads
    kv: int  # key/value heads
    d: int  # head size
    mlp: int  # the MLP's inner size


class ReadableLayer(NamedTuple):
    """A layer whose weights our kernels can read."""

    described: structure.DecoderLayer
    stacks: Sequence[Sequence[Projection]]  # by their input: q, k and v; output; gate and up; down
    sizes: Sizes
    dtype: torch.dtype  # of the base weights


class RotaryTables(NamedTuple):
    arrays: kernels.Rotation
    held: Held  # the same


class Workspace:
    """The intermediate results of ``t`` tokens. All layers of these sizes may share one."""

    def __init__(self, t: int, sizes: Sizes, attention_dtype: torch.dtype) -> None:
        e, h, kv, d, mlp = sizes
        widths = e, e, (h + 2 * kv) * d, h * d, 2 * mlp, mlp
        buffers = kernels.Buffers(*(empty(t, width)[1] for width in widths))
        self.buffers = hold(buffers)
        # In fp32, the attention reads its inputs where they are computed.
        heads = torch.from_numpy(buffers.qkv).to(attention_dtype)
        self.heads = _memory(heads)
        self.attention_inputs = heads.view(t, -1, d).transpose(0, 1).split([h, kv, kv])


class SharedByLayers:
    """The attention, and what the first layer of a step prepares for the others."""

    def __init__(self, shadow: Shadow) -> None:
        self.attend = shadow.attention.attend_unbatched  # it must keep none of its inputs
        self.workspace = lru_cache(maxsize=1)(Workspace)
        self.rotary = SharedRotary(_rotary_tables)


class FusedLayer:
    """What ``structure.DecoderLayer`` describes. Each stack of projections is one product."""

    def __init__(self, layer: ReadableLayer, shared: SharedByLayers, *, invariant: bool) -> None:
        described, stacks, sizes, dtype = layer
        self._sizes, self._dtype, self._workspace = sizes, dtype, shared.workspace
        self._attend = partial(shared.attend, described.spec)
        self.max_tokens = linear.most_kernel_rows(dtype)
        # They keep alive what the two halves point to.
        self._products = [StackedProduct(stack, invariant) for stack in stacks]
        qkv, output, gate_up, down = (product.operands for product in self._products)
        first_norm, second_norm = _norm(described.attention_norm), _norm(described.mlp_norm)
        q_norm, k_norm = map(_norm, described.head_norms or (None, None))
        widths = sizes.h * sizes.d, sizes.kv * sizes.d
        self._first = hold(kernels.FirstHalf(first_norm, qkv, q_norm, k_norm, *widths))
        self._second = hold(kernels.SecondHalf(output, second_norm, gate_up, down))

    def __call__(self, x: Tensor, tables: RotaryTables) -> Tensor:
        """``x [1, t, e]``."""
        x, workers = x.contiguous(), use_torch_threads()
        work = self._workspace(x.shape[1], self._sizes, self._dtype)
        buffers = work.buffers
        kernels.before_attention(_memory(x), self._first, tables.held, buffers, work.heads, workers)
        attended, out = self._attend(*work.attention_inputs).contiguous(), torch.empty_like(x)
        kernels.after_attention(_memory(attended), self._second, buffers, _memory(out), workers)
        return out


def tune_layers(shadow: Shadow) -> None:
    shared = SharedByLayers(shadow)
    for module in shadow.layers:
        layer = readable_layer(shadow, module)
        if layer and "forward" not in vars(module) and has_plain_children(module):
            module.forward = _forward(module, layer, shared)


def readable_layer(shadow: Shadow, module: nn.Module) -> ReadableLayer | None:
    described = shadow.describe_layer(module)
    if described is None:
        return None
    modules = described.all_projections
    found = [each for module in modules if (each := readable_projection(shadow, module))]
    weights = [each.base.weight for each in found]
    if len(found) < len(modules) or len({weight.dtype for weight in weights}) > 1:
        return None
    q, k, v, output, gate, up, down = found
    d, e = described.head_size, q.base.weight.shape[1]
    h, kv, mlp = len(q.base.weight) // d, len(k.base.weight) // d, len(up.base.weight)
    shapes = [(h * d, e), (kv * d, e), (kv * d, e), (e, h * d), (mlp, e), (mlp, e), (e, mlp)]
    if [weight.shape for weight in weights] != shapes:  # the kernels check no bounds
        return None
    for norm, size in zip(described.all_norms, (e, e, d, d), strict=False):
        if not is_readable(norm.weight) or norm.weight.shape != (size,):
            return None
    stacks = [q, k, v], [output], [gate, up], [down]
    return ReadableLayer(described, stacks, Sizes(e, h, kv, d, mlp), weights[0].dtype)


def readable_projection(shadow: Shadow, module: nn.Module) -> Projection | None:
    """What ``module`` computes, if it is a linear or LoRA layer whose weights we can read."""
    found = as_projection(shadow, module) if all(map(is_readable, module.parameters())) else None
    return found if found and linear.can_read([found.base]) else None


def _forward(
    module: nn.Module, layer: ReadableLayer, shared: SharedByLayers
) -> Callable[..., Tensor]:
    """The layer's own forward still runs the steps for which a library's product is faster."""
    own_forward, weight = type(module).forward, layer.stacks[0][0].base.weight

    @cache
    def fused_in(dtype: torch.dtype) -> FusedLayer | None:
        """Under autocast, it holds copies of the weights in ``dtype``, as autocast itself would."""
        if dtype not in READABLE_DTYPES:
            return None
        stacks = [[each.to(dtype) for each in stack] for stack in layer.stacks]
        return FusedLayer(layer._replace(stacks=stacks, dtype=dtype), shared, invariant=False)

    def forward(x: Tensor, **others: Any) -> Tensor:
        fused, (b, t, e) = fused_in(autocast_dtype(weight)), x.shape
        if fused and b == 1 and t <= fused.max_tokens and e == layer.sizes.e and is_readable(x):
            tables = shared.rotary.tables(layer.described, others)
            if tables is not None and len(tables.arrays.cos) == t:
                return fused(x, tables)
        return own_forward(module, x, **others)

    return forward


def _rotary_tables(rotary: structure.Rotary) -> RotaryTables:
    if isinstance(rotary, structure.InterleavedRotary):
        tables = rotary.table.repeat_interleave(2, dim=1).unbind(2)
    else:
        tables = rotary.cos, rotary.sin
    cos, sin = (each.float().contiguous().numpy(force=True) for each in tables)
    arrays = kernels.Rotation(cos, sin, isinstance(rotary, structure.InterleavedRotary))
    return RotaryTables(arrays, hold(arrays))


def _norm(norm: structure.RMSNorm | None) -> kernels.Norm:
    if norm is None:
        return kernels.Norm(np.empty(0, np.float32), np.float32(0))
    return kernels.Norm(weight_array(norm.weight.float().contiguous()), np.float32(norm.eps))


def _memory(x: Tensor) -> kernels.Memory:
    return x.data_ptr(), x.element_size()
