"""The GPU's pass over a shadow: whole layers first, then the parts of any others."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rollout.kernels.cuda import checks, rowwise
from rollout.kernels.cuda.linear import Products
from rollout.kernels.forwards import Projection, SharedRotary, Weights, as_projection, lora_forward
from rollout.kernels.modes import autocast_dtype
from rollout.kernels.reference import rowwise as reference
from rollout.models import structure
from rollout.models.copying import has_plain_weight, has_plain_weights, is_plain
from rollout.models.shadow import Shadow
from rollout.models.structure import Rotary


def tune_for_cuda(shadow: Shadow) -> None:
    """Tune from the outside in, as a module is tuned only while the ones it skips are plain."""
    rotary, fused = SharedRotary[Rotary](lambda tables: tables), {}
    for index in shadow.own_layers:
        module = shadow.layers[index]
        if (layer := shadow.describe_layer(module)) and _can_fuse(module, layer):
            fused[index] = _FusedLayer(shadow, module, layer, rotary)
    if shadow.can_be_replayed:  # so no unknown code can change what one layer hands to the next
        for before, after in pairwise(shadow.own_layers):
            if all(x in fused and is_plain(shadow.layers[x]) for x in (before, after)):
                fused[before].following = fused[after]
    for index, layer_forward in fused.items():
        shadow.layers[index].forward = layer_forward.forward
    _tune_parts(shadow, shadow.root)


def _tune_parts(shadow: Shadow, module: nn.Module) -> None:
    if projection := _plain_projection(shadow, module):
        module.forward = Products([projection]).only
        return
    if forward := _tuned_forward(shadow, module):
        module.forward = forward
    for child in module.children():
        _tune_parts(shadow, child)


def _tuned_forward(shadow: Shadow, module: nn.Module) -> Callable[..., Tensor] | None:
    match shadow.describe(module) if is_plain(module) else None:
        case structure.RMSNorm() as norm if _is_readable(norm):
            return partial(_norm_forward, module, norm)
        case structure.SwiGLU() as mlp if is_plain(mlp.silu):
            return lambda x: mlp.down(_activation(mlp, mlp.gate(x), mlp.up(x)))
        case structure.LoRA(weight, bias) as dora if has_plain_weight(module):
            return lora_forward(dora, Products([Projection(Weights(weight, bias))]).only)
        case structure.TransposedLinear(weight, bias) if has_plain_weight(module):
            return Products([Projection(Weights(weight, bias))]).only
    return None


def _plain_projection(shadow: Shadow, module: nn.Module) -> Projection | None:
    projection = as_projection(shadow, module)
    return projection if projection and has_plain_weights(module) else None


class _FusedLayer:
    """Seven matrix products, eleven more with LoRA, and at most seven kernels of ours."""

    following: "_FusedLayer | None" = None  # its first norm joins this layer's last sum

    def __init__(
        self, shadow: Shadow, module: nn.Module, layer: structure.DecoderLayer, rotary: SharedRotary
    ) -> None:
        self._module, self._handler = module, shadow.attention
        self.layer, self._rotary = layer, rotary
        self.normed: dict[Tensor, Tensor] = {}  # its next input, if the layer before has its norm
        q, k, v, output, gate, up, down = layer.all_projections
        products = [_products(shadow, x) for x in ([q, k, v], [output], [gate, up], [down])]
        self._qkv, self._output, self._gate_up, self._down = products
        self._calls_modules = not all(isinstance(each, Products) for each in products)

    def input_dtype(self, x: Tensor) -> torch.dtype | None:
        """That in which the products read ``x``'s norms, if our kernel can compute those."""
        dtype = x.dtype if self._calls_modules else autocast_dtype(x)
        return dtype if _norm_suits(x, self.layer.attention_norm, dtype) else None

    def forward(self, x: Tensor, **others: Any) -> Tensor:
        """``x [1, t, e]``."""
        layer, dtype, hidden = self.layer, self.input_dtype(x), self.normed.pop(x, None)
        rotary = self._rotary.tables(layer, others)
        if dtype is None or rotary is None:
            return type(self._module).forward(self._module, x, **others)
        if hidden is None:
            hidden = rowwise.rms_norm(x, layer.attention_norm, dtype)
        (attended,) = self._output(self._attend(hidden, rotary))
        x, hidden = rowwise.add_and_norm(x, attended, layer.mlp_norm, dtype)
        (added,) = self._down(_activation(layer.mlp, *self._gate_up(hidden)))
        if self.following is None or (dtype := self.following.input_dtype(x)) is None:
            return x + added
        x, hidden = rowwise.add_and_norm(x, added, self.following.layer.attention_norm, dtype)
        self.following.normed = {x: hidden}
        return x

    def _attend(self, hidden: Tensor, rotary: Rotary) -> Tensor:
        layer, t = self.layer, hidden.shape[1]
        q, k, v = (each.view(t, -1, layer.head_size) for each in self._qkv(hidden))
        shape = q.shape[1], k.shape[1], layer.head_size, bool(layer.head_norms)
        kernels = rowwise if checks.rotation_works(q.device, q.dtype, *shape) else reference
        q, k = kernels.rotate(q, k, rotary, layer.head_norms)
        heads_first = (each.to(v.dtype).transpose(0, 1) for each in (q, k, v))
        return self._handler.attend_unbatched(layer.spec, *heads_first).reshape(1, t, -1)


def _products(shadow: Shadow, modules: Sequence[nn.Module]) -> Callable[[Tensor], list[Tensor]]:
    """The outputs of these layers. Those that are quantised or have a hook are called."""
    found = [each for module in modules if (each := _plain_projection(shadow, module))]
    if len(found) == len(modules) and len({each.base.weight.dtype for each in found}) == 1:
        return Products(found)
    return lambda x: [module(x) for module in modules]


def _norm_forward(module: nn.Module, norm: structure.RMSNorm, x: Tensor) -> Tensor:
    if _norm_suits(x, norm, x.dtype):
        return rowwise.rms_norm(x, norm, x.dtype)
    return type(module).forward(module, x)


def _activation(mlp: structure.SwiGLU, gate: Tensor, up: Tensor) -> Tensor:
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


def _norm_suits(x: Tensor, norm: structure.RMSNorm, out_dtype: torch.dtype) -> bool:
    """With a weight of another dtype, the libraries differ in the dtype that they return."""
    e = len(norm.weight)
    fits = x.shape[-1] == e and x.dtype == norm.weight.dtype and x.numel() > 0
    return fits and checks.norm_works(x.device, x.dtype, e, out_dtype)
