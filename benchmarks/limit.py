"""The least time that this machine needs for a workload's linear layers and attention."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from rollout.kernels.cpu import linear
from rollout.models import make_shadow


@dataclass(frozen=True)
class Rates:
    flops: float
    bandwidth: float  # bytes a second


@torch.no_grad()
def measure_rates(dtype: torch.dtype, device: str = "cpu") -> Rates:
    """The best of several tries, with whichever library is the fastest."""
    if device == "cuda":
        return _gpu_rates(dtype)
    x, layers = (
        torch.randn(2048, 2048, dtype=dtype),
        [linear.Weights(torch.randn(2048, 2048, dtype=dtype), None)],
    )
    products: list[Any] = [linear.library_products(name, layers) for name in ("mkl", "onednn")]
    products += [linear.prepacked_products("onednn", layers), linear.matmul_products(layers)]
    large, row = torch.ones(2**16, 2**12), torch.ones(1, 2**12)  # 1 GB, far past any cache
    reads: list[Any] = [large.sum, partial(torch.mv, large, row[0])]
    if dots := linear.matvec_products([linear.Weights(large, None)]):
        reads.append(partial(dots, row))
    return Rates(
        flops=2 * 2048**3 / min(_least_time(partial(f, x)) for f in products if f),
        bandwidth=large.nbytes / min(map(_least_time, reads)),
    )


def _gpu_rates(dtype: torch.dtype) -> Rates:
    square = torch.randn(8192, 8192, dtype=dtype, device="cuda")
    large = torch.ones(2**30, device="cuda")  # 4 GB
    product_time = _least_time(lambda: (square @ square)[0, 0].item())
    return Rates(2 * 8192**3 / product_time, large.nbytes / _least_time(lambda: large.sum().item()))


def limit_seconds(
    model: nn.Module, rates: Rates, prompts: Sequence[list[int]], lengths: Sequence[Sequence[int]]
) -> float:
    """``lengths`` are those of each prompt's completions. All rows start together."""
    shadow = make_shadow(model)
    in_layers = sum(weight.numel() for weight in shadow.layers.parameters() if weight.ndim > 1)
    weights, size = in_layers + shadow.vocab_size * shadow.hidden_size, shadow.dtype.itemsize
    token_bytes = 2 * len(shadow.layers) * shadow.kv_width * size
    per_key = 4 * len(shadow.layers) * _query_width(model)  # operations of one query on one key
    depths = _distinct_tokens(prompts)
    seconds = (2 * in_layers * len(depths) + per_key * sum(depths)) / rates.flops
    for step in range(1, max(map(max, lengths))):  # the prefill gives a row's first token
        rows = sum(length > step for own in lengths for length in own)
        live = [prompt for prompt, own in zip(prompts, lengths, strict=True) if max(own) > step]
        seconds += max(2 * weights * rows / rates.flops, weights * size / rates.bandwidth)
        cached = len(_distinct_tokens(live)) + rows * step
        pairs = zip(prompts, lengths, strict=True)
        keys = sum(len(prompt) + step for prompt, own in pairs for length in own if length > step)
        seconds += max(per_key * keys / rates.flops, cached * token_bytes / rates.bandwidth)
    return seconds


def _query_width(model: Any) -> int:
    """Query heads times head size."""
    if not hasattr(model, "config"):  # torchtune's
        return model.num_heads * model.head_dim
    config = model.config.get_text_config()
    head_size = getattr(config, "head_dim", None)
    return config.num_attention_heads * head_size if head_size else config.hidden_size


def _distinct_tokens(prompts: Sequence[list[int]]) -> list[int]:
    """How many keys each token attends to. A prefix that several share counts once."""
    tree, depths = dict[tuple[int, int], int](), list[int]()
    for prompt in prompts:
        node = -1
        for depth, token in enumerate(prompt, 1):
            if (node := tree.setdefault((node, token), len(tree))) == len(depths):
                depths.append(depth)
    return depths


def _least_time(run: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
