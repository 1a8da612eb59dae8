"""Matrix products on a CPU, each in the way that suits the processor, the dtype and the shape.

Shapes: an input is ``[..., k]``, and a weight ``[n, k]``. Several layers with the same input may be
stacked into one product.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.internals import torch as torch_internals
from rollout.internals.torch import onednn_linear
from rollout.kernels.cpu import MATVEC_ROWS, is_readable
from rollout.kernels.forwards import Projection, Weights, stacked_bias
from rollout.kernels.gradients import Product

Library = Literal["onednn", "mkl"]
Products = Callable[[Tensor], Sequence[Tensor]]  # from one input to the outputs of several layers

# On Intel, more rows than this repay the packing that MKL does in each call.
_MKL_ROWS = 144
# The number of rows for which oneDNN and MKL choose a prepacked layout.
_TYPICAL_ROWS = 64
# On a smaller weight, a tuned product's cost per call is more than it saves.
_SMALLEST_WEIGHT = 2**15
# For up to this many rows, PyTorch's emulated half precision costs less than widening the weight.
_EMULATED_ROWS = 4


def decoding_products(layers: Sequence[Weights], *, prepack: bool) -> Products | None:
    """``[F.linear(x, *layer) for layer in layers]``, or ``None`` if nothing here would beat that.

    The layers agree in ``k`` and in dtype. ``prepack`` allows a copy of them.
    """
    if not can_tune(layers):
        return None
    weight = layers[0].weight
    library, k = choose_library(weight.dtype), weight.shape[1]
    ours = matvec_products(layers)
    most_rows = most_kernel_rows(weight.dtype) if ours else MATVEC_ROWS
    if most_rows == math.inf:
        return ours
    # Prepacking saves nothing if the library gets only the steps of over a hundred rows.
    should_prepack = prepack and most_rows == MATVEC_ROWS
    make_products = prepacked_products if should_prepack else library_products
    theirs = make_products(library, layers)
    if ours is None:
        return theirs
    return lambda x: ours(x) if x.numel() <= most_rows * k else theirs(x)


def has_tuned_matmul() -> bool:
    """Whether our kernel for many rows has a tile for this processor. It needs Numba."""
    from rollout.kernels.cpu.jit.tiles import native_tile

    return native_tile() is not None


def most_kernel_rows(dtype: torch.dtype) -> float:
    """The most rows for which our kernels are used. Past them, a library is faster."""
    if not has_tuned_matmul():
        return MATVEC_ROWS
    if dtype == torch.bfloat16:  # oneDNN has Intel's matrix unit, and our kernel only vectors
        return MATVEC_ROWS if _capabilities().get("amx_bf16") else math.inf
    return _MKL_ROWS if choose_library(dtype) == "mkl" else math.inf


def training_product(layer: Weights) -> Product | None:
    """The product for hundreds of rows and more, or ``None`` if ``F.linear`` is the fastest.

    At that size MKL runs at the peak of AVX2 on any processor, but uses AVX-512 on Intel's alone.
    """
    dtype = layer.weight.dtype
    if not can_tune([layer]) or compute_dtype(dtype) != torch.float32:
        return None
    if choose_library(dtype) == "onednn" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return lambda a, b: onednn_linear(a.float(), b.float(), None)
    if dtype != torch.float32:
        return lambda a, b: F.linear(a.float(), b.float())
    return None


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision where the processor has it. Elsewhere fp32, which is exact and far faster."""
    if not torch_internals.onednn_supports(dtype):
        return torch.float32
    # oneDNN also says yes to bf16 on any AVX-512 processor, where it emulates the instructions.
    is_emulated = dtype == torch.bfloat16 and not _capabilities().get("avx512_bf16", True)
    return torch.float32 if is_emulated else dtype


def choose_library(dtype: torch.dtype) -> Library:
    """MKL is the faster on Intel, and takes slow paths elsewhere. It prepacks fp32 only."""
    can_use_mkl = compute_dtype(dtype) == torch.float32 and torch.backends.mkl.is_available()
    return "mkl" if can_use_mkl and "intel" in _capabilities()["cpu_name"].lower() else "onednn"


def matmul_products(layers: Sequence[Weights]) -> Products | None:
    """Our matmul kernel for any rows, on the weights where they lie, if it can read them."""
    return _kernel_products(layers, invariant=True)


def matvec_products(layers: Sequence[Weights]) -> Products | None:
    """The same, with our matvec kernel for a few rows."""
    return _kernel_products(layers, invariant=False)


def prepacked_products(library: Library, layers: Sequence[Weights]) -> Products:
    """One product on a private copy of the weights, stacked and prepacked for ``library``."""
    dtype = layers[0].weight.dtype
    inner_dtype, bias = compute_dtype(dtype), stacked_bias(layers)
    weight = torch.cat([layer.weight.detach() for layer in layers]).to(inner_dtype).contiguous()
    bias = None if bias is None else bias.to(inner_dtype)
    product: Callable[[Tensor], Tensor]
    if library == "onednn":
        prepacked = torch_internals.onednn_prepack(weight, _TYPICAL_ROWS)
        product = partial(onednn_linear, weight=prepacked, bias=bias)
    else:
        product = torch_internals.mkl_prepacked_linear(weight, bias, _TYPICAL_ROWS)
    return _split_by_layer(lambda x: product(x.to(inner_dtype)).to(dtype), layers)


def library_products(library: Library, layers: Sequence[Weights]) -> Products:
    """``library``'s product on each weight as it is. ``F.linear`` is MKL's."""
    dtype = layers[0].weight.dtype
    use_onednn = library == "onednn" and all(layer.weight.is_contiguous() for layer in layers)
    product: Callable[..., Tensor] = onednn_linear if use_onednn else F.linear
    if compute_dtype(dtype) != dtype:
        product = partial(_in_fp32, product)
    return lambda x: [product(x, *layer) for layer in layers]


def can_tune(layers: Sequence[Weights]) -> bool:
    return (
        layers[0].weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and sum(layer.weight.numel() for layer in layers) >= _SMALLEST_WEIGHT
        and torch.backends.mkldnn.is_available()
    )


def can_read(layers: Sequence[Weights]) -> bool:
    return all(is_readable(weight) and weight.is_contiguous() for weight, _ in layers)


@cache
def _capabilities() -> dict:
    return dict(torch.cpu.get_capabilities())


def _kernel_products(layers: Sequence[Weights], invariant: bool) -> Products | None:
    if not can_read(layers):
        return None
    from rollout.kernels.cpu.jit.products import StackedProduct

    kernel, dtype = StackedProduct(list(map(Projection, layers)), invariant), layers[0].weight.dtype
    return _split_by_layer(lambda x: kernel(x).to(dtype), layers)


def _split_by_layer(product: Callable[[Tensor], Tensor], layers: Sequence[Weights]) -> Products:
    sizes = [len(layer.weight) for layer in layers]
    if len(sizes) == 1:
        return lambda x: [product(x)]
    return lambda x: product(x).split_with_sizes(sizes, dim=-1)


def _in_fp32(
    product: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    if x.numel() <= _EMULATED_ROWS * weight.shape[1]:
        return F.linear(x, weight, bias)
    return product(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
