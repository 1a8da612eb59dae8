"""Matrix products on a CPU, each in the way that suits the processor, the dtype and the shape.

This is the one place that uses PyTorch's private oneDNN and MKL operators.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.kernels import HAS_NUMBA

Library = Literal["onednn", "mkl"]
Products = Callable[[Tensor], Sequence[Tensor]]  # one input to the outputs of several layers
Product = Callable[[Tensor, Tensor], Tensor]  # [..., k] and [n, k], with any strides, to [..., n]
Into = Callable[[np.ndarray, np.ndarray], object]  # reads [t, k], and writes [t, n]

# Both libraries choose a packed layout from a row count, and then accept any other.
_ROWS_HINT = 64
# On a smaller weight, a tuned product's cost per call is more than it saves.
_SMALLEST_WEIGHT = 2**15
# So few rows fill no vector, and more than so many repay MKL's packing.
_DOT_ROWS, IN_PLACE_ROWS = 4, 144
_EMULATED_ROWS = 4


class Layer(NamedTuple):
    weight: Tensor  # [n, k]
    bias: Tensor | None


def tuned_products(layers: Sequence[Layer], *, pack: bool) -> Products | None:
    """``[F.linear(x, *layer) for layer in layers]``, or ``None`` if nothing here would beat that.

    The layers agree in ``k``, in dtype and in having a bias. ``pack`` allows a copy of the weights.
    """
    weight = layers[0].weight
    if not _can_tune(layers):
        return None
    library, k = choose_library(weight.dtype), weight.shape[1]
    if in_place := in_place_products(layers):
        # oneDNN is no faster unpacked, and keeps code for each row count.
        middle = in_place
        many = unpacked_products(library, layers) if library == "mkl" else in_place
    else:
        middle = many = (packed_products if pack else unpacked_products)(library, layers)
    few = dot_products(layers) or middle

    def products(x: Tensor) -> Sequence[Tensor]:
        rows = x.numel() // k
        return (few if rows <= _DOT_ROWS else middle if rows <= IN_PLACE_ROWS else many)(x)

    return products


def large_product(layer: Layer) -> Product | None:
    """The product for hundreds of rows and more, or ``None`` if that is ``F.linear``'s own.

    At that size MKL runs at the peak of AVX2 on any processor, but uses AVX-512 on Intel's alone.
    """
    if not _can_tune([layer]):
        return None
    dtype, inner = layer.weight.dtype, compute_dtype(layer.weight.dtype)
    if inner != torch.float32:
        return None
    if choose_library(dtype) == "onednn" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return lambda a, b: _onednn(a.float(), b.float(), None)
    return None if dtype == inner else lambda a, b: F.linear(a.float(), b.float())


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision where the processor has it. Elsewhere fp32, which is exact and far faster."""
    if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        # oneDNN also says yes on any AVX-512 processor, where it emulates the instructions.
        return dtype if _capabilities().get("avx512_bf16", True) else torch.float32
    if dtype == torch.float16 and torch.ops.mkldnn._is_mkldnn_fp16_supported():
        return dtype
    return torch.float32


def choose_library(dtype: torch.dtype) -> Library:
    """MKL is the faster on Intel, and takes slow paths on other processors. It packs fp32 only."""
    can_use_mkl = compute_dtype(dtype) == torch.float32 and torch.backends.mkl.is_available()
    return "mkl" if can_use_mkl and "intel" in _capabilities()["cpu_name"].lower() else "onednn"


def array_product(layers: Sequence[Layer]) -> Into | None:
    """Our kernels alone, for fp32 arrays of up to ``IN_PLACE_ROWS`` rows."""
    few, more = _dot_kernel(layers), _tile_kernel(layers)
    if not (few and more) or len({layer.bias is None for layer in layers}) > 1:
        return None
    return lambda x, out: (few if len(x) <= _DOT_ROWS else more)(x, out)


def in_place_products(layers: Sequence[Layer]) -> Products | None:
    """Our own kernel, which needs no copy, if it can read these weights on this processor."""
    return _on_tensors(_tile_kernel(layers), layers)


def dot_products(layers: Sequence[Layer]) -> Products | None:
    """Our kernel for a few rows, which needs no copy either."""
    return _on_tensors(_dot_kernel(layers), layers)


def packed_products(library: Library, layers: Sequence[Layer]) -> Products:
    """One product on a private copy of the weights, stacked and packed for ``library``."""
    dtype = layers[0].weight.dtype
    inner, bias = compute_dtype(dtype), _joined_bias(layers)
    weight = torch.cat([layer.weight.detach() for layer in layers]).to(inner).contiguous()
    bias = None if bias is None else bias.to(inner)
    if library == "onednn":
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_HINT)
        return _split(lambda x: _onednn(x.to(inner), packed, bias).to(dtype), layers)
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, _ROWS_HINT)
    # When told the true row count, the operator reads only the shape of the unpacked weight.
    shape, k = weight.new_zeros(()).expand(weight.shape), weight.shape[1]
    mkl = torch.ops.mkl._mkl_linear
    return _split(lambda x: mkl(x.to(inner), packed, shape, bias, x.numel() // k).to(dtype), layers)


def unpacked_products(library: Library, layers: Sequence[Layer]) -> Products:
    """``library``'s product on each weight as it is. ``F.linear`` is MKL's."""
    dtype = layers[0].weight.dtype
    use_onednn = library == "onednn" and all(w.is_contiguous() for w, _ in layers)
    product = _onednn if use_onednn else F.linear
    if compute_dtype(dtype) != dtype:
        product = partial(_widened, product)
    return lambda x: [product(x, *layer) for layer in layers]


def _can_tune(layers: Sequence[Layer]) -> bool:
    weight = layers[0].weight
    return (
        weight.device.type == "cpu"
        and weight.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and sum(layer.weight.numel() for layer in layers) >= _SMALLEST_WEIGHT
        and torch.backends.mkldnn.is_available()
    )


@cache
def _capabilities() -> dict:
    return dict(torch.cpu.get_capabilities())


def _joined_bias(layers: Sequence[Layer]) -> Tensor | None:
    biases = [bias.detach() for _, bias in layers if bias is not None]
    return torch.cat(biases) if biases else None


def _tile_kernel(layers: Sequence[Layer]) -> Into | None:
    weights = [layer.weight for layer in layers]
    if not HAS_NUMBA or weights[0].dtype != torch.float32:
        return None
    from rollout.kernels.cpu.jit import matmul as linear_cpu
    from rollout.kernels.cpu.jit import tiles

    tile = tiles.native_tile()
    if tile is None or not all(map(linear_cpu.can_read, weights)):
        return None
    return _with_bias(linear_cpu.in_place_product(weights, tile), layers)


def _dot_kernel(layers: Sequence[Layer]) -> Into | None:
    weights = [layer.weight for layer in layers]
    is_readable = weights[0].dtype != torch.float16 and all(x.is_contiguous() for x in weights)
    if not (HAS_NUMBA and is_readable):
        return None
    from rollout.kernels.cpu.jit.matvec import dot_product

    return _with_bias(dot_product(weights), layers)


def _with_bias(kernel: Into, layers: Sequence[Layer]) -> Into:
    held, joined = [layer.weight.detach() for layer in layers], _joined_bias(layers)
    k, bias = held[0].shape[1], None if joined is None else joined.float().numpy()

    def product(x: np.ndarray, out: np.ndarray) -> None:
        if x.shape[1] != k:  # naming ``held`` keeps the kernel's addresses good
            raise ValueError(f"a linear layer of {held[0].shape[1]} features got {x.shape[1]}")
        kernel(x, out)
        if bias is not None:
            out += bias

    return product


def _on_tensors(kernel: Into | None, layers: Sequence[Layer]) -> Products | None:
    """Our kernels take and give fp32, so that half precision is rounded once."""
    if kernel is None:
        return None
    dtype, n = layers[0].weight.dtype, sum(len(layer.weight) for layer in layers)

    def product(x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], n)
        rows = np.ascontiguousarray(x.numpy(force=True)).reshape(-1, x.shape[-1])
        kernel(rows, out.numpy().reshape(-1, n))
        return out

    exact = product if dtype == torch.float32 else lambda x: product(x.float()).to(dtype)
    return _split(exact, layers)


def _split(product: Callable[[Tensor], Tensor], layers: Sequence[Layer]) -> Products:
    sizes = [len(layer.weight) for layer in layers]
    if len(sizes) == 1:
        return lambda x: [product(x)]
    return lambda x: product(x).split_with_sizes(sizes, dim=-1)


def _widened(
    product: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """PyTorch's emulated half precision costs as much for a few rows as widening the weight."""
    if x.numel() <= _EMULATED_ROWS * weight.shape[1]:
        return F.linear(x, weight, bias)
    return product(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
