"""The CPU's pass over a shadow: whole layers first, then their parts, then the linear layers.

A tuned forward falls back on the module's own for an input that the kernels cannot read.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollout.internals.torch import child_table
from rollout.kernels.cpu import HAS_NUMBA, is_plain_fp32, is_readable, linear
from rollout.kernels.forwards import Forward, Weights, lora_forward
from rollout.kernels.gradients import with_linear_gradient
from rollout.kernels.modes import autocast_dtype
from rollout.models import structure
from rollout.models.copying import has_plain_weight, is_plain, is_plain_linear
from rollout.models.shadow import Shadow

# Children of one module that read the same input, and so can share one product.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))


def tune_for_cpu(shadow: Shadow, *, prepack: bool) -> None:
    """Tune from the outside in, as a module is tuned only while the ones it skips are plain."""
    if not shadow.for_training and is_readable(next(shadow.layers.parameters())):
        from rollout.kernels.cpu.layers import tune_layers

        tune_layers(shadow)
    if shadow.mixers and HAS_NUMBA and not shadow.for_training:
        from rollout.kernels.cpu.mixers import STEPS

        for mixer in shadow.mixers:
            mixer.use_kernels(STEPS)
    module: Any
    for module in shadow.root.modules():
        if forward := _tuned_forward(module, shadow, prepack):
            module.forward = forward
    # A pipeline stage without the head has dropped the head's weight.
    for module in (shadow.root if shadow.has_head else shadow.layers).modules():
        if shadow.for_training:
            if is_plain_linear(module):
                module.forward = _training_linear(module)
            continue
        children = child_table(module)
        for names in _SIBLINGS if children else ():
            _share_product([children.get(name) for name in names], prepack)
        _share_product([module], prepack)


def _tuned_forward(module: nn.Module, shadow: Shadow, prepack: bool) -> Callable[..., Any] | None:
    """A faster forward for a module that the shadow can describe, if we have one."""
    description, for_training = shadow.describe(module), shadow.for_training
    if description is None or not is_plain(module):
        return None
    make_linear = _training_linear if for_training else partial(_decoding_linear, prepack=prepack)
    match description:
        case structure.RMSNorm():
            return _rms_norm_forward(module, description, for_training)
        case structure.SwiGLU():
            return _swiglu_forward(module, description, for_training)
        case structure.InterleavedRotary():
            return _interleaved_rotary_forward(description)
        case structure.LoRA(weight, bias) if has_plain_weight(module):
            return lora_forward(description, make_linear(Weights(weight, bias)))
        # No product is faster on a transposed weight where it lies.
        case structure.TransposedLinear(weight, bias) if prepack or for_training:
            return make_linear(Weights(weight, bias)) if has_plain_weight(module) else None
    return None


class SharedProduct:
    """One product for linear layers with the same input. The first to be called computes it.

    It is built on its first use, because the layers of a fused layer may never be called.
    """

    def __init__(self, layers: Sequence[Weights], prepack: bool) -> None:
        self._layers = layers
        # Under autocast it holds copies of the weights, as autocast itself would.
        self._products_in = cache(
            lambda dtype: linear.decoding_products([x.to(dtype) for x in layers], prepack=prepack)
        )
        self._input: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}  # the outputs for that input, by layer

    def __call__(self, layer: int, x: Tensor) -> Tensor:
        if x is not self._input or layer not in self._unclaimed:
            dtype = autocast_dtype(self._layers[0].weight)
            products = self._products_in(dtype)
            if products is None or autocast_dtype(x) != dtype or not x.numel():
                return F.linear(x, *self._layers[layer])
            self._unclaimed = dict(enumerate(products(x.to(dtype))))
        out = self._unclaimed.pop(layer)
        self._input = x if self._unclaimed else None
        return out


def _share_product(siblings: Sequence[Any], prepack: bool) -> None:
    """Give these modules one product, if they are plain linear layers that can be stacked."""
    if not all(map(is_plain_linear, siblings)):
        return
    if len({(x.in_features, x.weight.dtype) for x in siblings}) > 1:
        return
    layers = [Weights(module.weight, module.bias) for module in siblings]
    if linear.can_tune(layers):
        shared = SharedProduct(layers, prepack)
        for index, module in enumerate(siblings):
            module.forward = partial(shared, index)


def _decoding_linear(layer: Weights, prepack: bool) -> Forward:
    return partial(SharedProduct([layer], prepack), 0)


def _training_linear(layer: Weights | nn.Linear) -> Forward:
    """It has a backward pass, and never copies the weight."""
    product = linear.training_product(Weights(layer.weight, layer.bias))

    def forward(x: Tensor) -> Tensor:
        weight, bias = layer.weight, layer.bias  # ``scoring/head.py`` swaps the head's
        fits = x.ndim > 1 and x.numel() > 0 and x.dtype == weight.dtype
        # Under autocast, ``F.linear`` is already oneDNN's product in half precision.
        if not (product and fits) or torch.is_autocast_enabled("cpu"):
            return F.linear(x, weight, bias)
        with torch.no_grad():
            out = product(x, weight)
            if bias is not None:
                out += bias
        return with_linear_gradient(out.to(x.dtype), x, weight, bias, product)

    return forward


def _rms_norm_forward(
    module: nn.Module, norm: structure.RMSNorm, for_training: bool
) -> Forward | None:
    is_fp32_or_decoding = norm.weight.dtype == torch.float32 or not for_training
    if not (is_readable(norm.weight) and norm.weight.ndim == 1 and is_fp32_or_decoding):
        return None
    from rollout.kernels.cpu.jit import rowwise

    kernel: Callable[..., Tensor] = rowwise.RMSNorm.apply if for_training else rowwise.rms_norm
    weight = norm.weight if for_training else rowwise.weight_array(norm.weight.float())
    size, eps, dtype = len(weight), norm.eps, norm.weight.dtype

    def forward(x: Tensor) -> Tensor:
        if is_readable(x) and x.dtype == dtype and x.shape[-1] == size:
            return kernel(x.float(), weight, eps).to(dtype)
        return type(module).forward(module, x)

    return forward


def _swiglu_forward(module: nn.Module, mlp: structure.SwiGLU, for_training: bool) -> Forward | None:
    if not (is_plain(mlp.silu) and all(map(is_plain_fp32, module.parameters()))):
        return None
    from rollout.kernels.cpu.jit import rowwise

    kernel = rowwise.SwiGLU.apply if for_training else rowwise.swiglu

    def forward(x: Tensor) -> Tensor:
        gate, up = mlp.gate(x), mlp.up(x)
        if is_plain_fp32(gate) and is_plain_fp32(up) and gate.shape == up.shape:
            return mlp.down(kernel(gate, up))
        return mlp.down(mlp.silu(gate) * up)

    return forward


def _interleaved_rotary_forward(
    rotary: structure.InterleavedRotary,
) -> Callable[..., Tensor] | None:
    """One product of complex numbers, where the module's own forward takes eight operations."""
    if rotary.table.dtype != torch.float32:
        return None

    def forward(x: Tensor, *, input_pos: Tensor) -> Tensor:
        rotations = torch.view_as_complex(rotary.table[input_pos])[:, :, None]  # [1, t, 1, d / 2]
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))  # [1, t, h, d / 2]
        return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)

    return forward
