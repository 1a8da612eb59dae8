"""Matrix products on a CPU, each in the way that suits the processor, the dtype and the shape.

Shapes: an input is ``[..., k]``, and a weight ``[n, k]``. Several layers with the same input may be
stacked into one product.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.internals import torch as torch_internals
from rollout.internals.torch import onednn_linear
from rollout.kernels import cpu

Library = Literal["onednn", "mkl"]
Products = Callable[[Tensor], Sequence[Tensor]]  # from one input to the outputs of several layers
Product = Callable[
    [Tensor, Tensor], Tensor
]  # from [..., k] and [n, k], of any strides, to [..., n]
ArrayKernel = Callable[[np.ndarray, np.ndarray], object]  # reads one fp32 array and writes another

# Up to this many rows, the cost is all in reading the weights, and our matvec kernel is fastest.
_MATVEC_ROWS = 4
# Up to this many, our matmul kernel is. More rows repay the packing that MKL does in each call.
MATMUL_ROWS = 144
# The number of rows for which oneDNN and MKL choose a prepacked layout.
_TYPICAL_ROWS = 64
# On a smaller weight, a tuned product's cost per call is more than it saves.
_SMALLEST_WEIGHT = 2**15
# For up to this many rows, PyTorch's emulated half precision costs less than widening the weight.
_EMULATED_ROWS = 4


class Weights(NamedTuple):
    """Those of one linear layer."""

    weight: Tensor
    bias: Tensor | None


def decoding_products(layers: Sequence[Weights], *, prepack: bool) -> Products | None:
    """``[F.linear(x, *layer) for layer in layers]``, or ``None`` if nothing here would beat that.

    The layers agree in ``k``, in dtype and in having a bias. ``prepack`` allows a copy of them.
    """
    if not _can_tune(layers):
        return None
    weight = layers[0].weight
    library, k = choose_library(weight.dtype), weight.shape[1]
    if for_some_rows := matmul_products(layers):
        # Without prepacking, oneDNN is no faster than ours, and it keeps code for each row count.
        for_many_rows = library_products(library, layers) if library == "mkl" else for_some_rows
    elif prepack:
        for_some_rows = for_many_rows = prepacked_products(library, layers)
    else:
        for_some_rows = for_many_rows = library_products(library, layers)
    for_few_rows = matvec_products(layers) or for_some_rows

    def products(x: Tensor) -> Sequence[Tensor]:
        rows = x.numel() // k
        if rows <= _MATVEC_ROWS:
            return for_few_rows(x)
        return for_some_rows(x) if rows <= MATMUL_ROWS else for_many_rows(x)

    return products


def training_product(layer: Weights) -> Product | None:
    """The product for hundreds of rows and more, or ``None`` if ``F.linear`` is the fastest.

    At that size MKL runs at the peak of AVX2 on any processor, but uses AVX-512 on Intel's alone.
    """
    dtype = layer.weight.dtype
    if not _can_tune([layer]) or compute_dtype(dtype) != torch.float32:
        return None
    if choose_library(dtype) == "onednn" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return lambda a, b: onednn_linear(a.float(), b.float(), None)
    if dtype != torch.float32:
        return lambda a, b: F.linear(a.float(), b.float())
    return None


def array_product(layers: Sequence[Weights]) -> ArrayKernel | None:
    """Our kernels alone, for fp32 arrays of up to ``MATMUL_ROWS`` rows."""
    matvec, matmul = _matvec_kernel(layers), _matmul_kernel(layers)
    if not (matvec and matmul) or len({layer.bias is None for layer in layers}) > 1:
        return None
    return lambda x, out: matvec(x, out) if len(x) <= _MATVEC_ROWS else matmul(x, out)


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
    """Our kernel on the weights where they lie, if it can read them on this processor."""
    return _on_tensors(_matmul_kernel(layers), layers)


def matvec_products(layers: Sequence[Weights]) -> Products | None:
    """Our kernel for a few rows, which also reads the weights where they lie."""
    return _on_tensors(_matvec_kernel(layers), layers)


def prepacked_products(library: Library, layers: Sequence[Weights]) -> Products:
    """One product on a private copy of the weights, stacked and prepacked for ``library``."""
    dtype = layers[0].weight.dtype
    inner_dtype, bias = compute_dtype(dtype), _stacked_bias(layers)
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


def _can_tune(layers: Sequence[Weights]) -> bool:
    return (
        layers[0].weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and sum(layer.weight.numel() for layer in layers) >= _SMALLEST_WEIGHT
        and torch.backends.mkldnn.is_available()
    )


@cache
def _capabilities() -> dict:
    return dict(torch.cpu.get_capabilities())


def _stacked_bias(layers: Sequence[Weights]) -> Tensor | None:
    biases = [layer.bias.detach() for layer in layers if layer.bias is not None]
    return torch.cat(biases) if biases else None


def _matmul_kernel(layers: Sequence[Weights]) -> ArrayKernel | None:
    weights = [layer.weight for layer in layers]
    if not cpu.HAS_NUMBA or weights[0].dtype != torch.float32:
        return None
    from rollout.kernels.cpu.jit import matmul, tiles

    tile = tiles.native_tile()
    if tile is None or not all(map(matmul.can_read, weights)):
        return None
    return _with_bias(matmul.matmul_product(weights, tile), layers)


def _matvec_kernel(layers: Sequence[Weights]) -> ArrayKernel | None:
    weights = [layer.weight for layer in layers]
    is_readable = weights[0].dtype != torch.float16 and all(x.is_contiguous() for x in weights)
    if not (cpu.HAS_NUMBA and is_readable):
        return None
    from rollout.kernels.cpu.jit.matvec import matvec_product

    return _with_bias(matvec_product(weights), layers)


def _with_bias(kernel: ArrayKernel, layers: Sequence[Weights]) -> ArrayKernel:
    # The kernel knows only the weights' addresses, so the closure below must keep them alive.
    weights = [layer.weight.detach() for layer in layers]
    k, stacked = weights[0].shape[1], _stacked_bias(layers)
    bias = None if stacked is None else stacked.float().numpy()

    def product(x: np.ndarray, out: np.ndarray) -> None:
        if x.shape[1] != k:
            raise ValueError(f"a linear layer of {weights[0].shape[1]} features got {x.shape[1]}")
        kernel(x, out)
        if bias is not None:
            out += bias

    return product


def _on_tensors(kernel: ArrayKernel | None, layers: Sequence[Weights]) -> Products | None:
    """Our kernels take and give fp32, so that half precision is rounded once."""
    if kernel is None:
        return None
    dtype, n = layers[0].weight.dtype, sum(len(layer.weight) for layer in layers)

    def fp32_product(x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], n)
        rows = np.ascontiguousarray(x.numpy(force=True)).reshape(-1, x.shape[-1])
        kernel(rows, out.numpy().reshape(-1, n))
        return out

    if dtype == torch.float32:
        return _split_by_layer(fp32_product, layers)
    return _split_by_layer(lambda x: fp32_product(x.float()).to(dtype), layers)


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
