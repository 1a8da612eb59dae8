"""Matrix products on a CPU, on weights packed for the library that suits the processor.

This is the one place that uses PyTorch's private oneDNN and MKL operators.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Library = Literal["onednn", "mkl"]
Product = Callable[[Tensor], Tensor]

# Both libraries choose a packed layout from a row count, and then accept any other.
_ROWS_HINT = 64
# On a smaller weight, the libraries' cost per call is more than they save.
_SMALLEST_WEIGHT = 2**15


@cache
def _is_intel() -> bool:
    return "intel" in torch.cpu.get_capabilities()["cpu_name"].lower()


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision where the processor has it. Elsewhere fp32, which is exact and far faster."""
    if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return dtype
    if dtype == torch.float16 and torch.ops.mkldnn._is_mkldnn_fp16_supported():
        return dtype
    return torch.float32


def choose_library(weights: Sequence[Tensor]) -> Library | None:
    """The fastest library for these stacked weights here, or ``None`` for ``F.linear``."""
    weight = weights[0]
    if (
        weight.device.type != "cpu"
        or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16)
        or sum(w.numel() for w in weights) < _SMALLEST_WEIGHT
        or not torch.backends.mkldnn.is_available()
    ):
        return None
    # MKL is the fastest on Intel, and takes slow paths on other processors. It packs fp32 only.
    use_mkl = compute_dtype(weight.dtype) == torch.float32 and torch.backends.mkl.is_available()
    return "mkl" if use_mkl and _is_intel() else "onednn"


def packed_product(library: Library, weight: Tensor, bias: Tensor | None) -> Product:
    """``F.linear(x, weight, bias)`` on a private, packed copy of ``weight [out, in]``."""
    dtype, inner = weight.dtype, compute_dtype(weight.dtype)
    weight = weight.detach().to(inner).contiguous()
    bias = None if bias is None else bias.detach().to(inner)
    if library == "onednn":
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ROWS_HINT)
        return lambda x: _onednn(x.to(inner), packed, bias).to(dtype)
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, _ROWS_HINT)
    # When told the true row count, the operator reads only the shape of the unpacked weight.
    shape = weight.new_zeros(()).expand(weight.shape)
    return lambda x: torch.ops.mkl._mkl_linear(
        x.to(inner), packed, shape, bias, x.numel() // x.shape[-1]
    ).to(dtype)


def unpacked_product(library: Library, weight: Tensor, bias: Tensor | None) -> Product:
    """The best product on ``weight`` as it is, for calls that would not repay packing it."""
    if library == "onednn" and compute_dtype(weight.dtype) == weight.dtype:
        return lambda x: _onednn(x, weight, bias)
    return lambda x: F.linear(x, weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
