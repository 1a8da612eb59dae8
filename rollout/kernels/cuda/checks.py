"""Compares each GPU kernel with its plain twin, once for each device, dtype and shape.

A wrong logprob is worse than a slow one, and these kernels depend on the GPU, its driver and the
versions of Triton and torch. So a kernel that differs or does not build is not used.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from itertools import product
from typing import Any

import torch
from torch import Tensor

from rollout.errors import log_once
from rollout.internals.torch import tensors_in
from rollout.kernels.block_table import BlockTable
from rollout.kernels.cuda import FLOATS
from rollout.kernels.reference import paged_attention, rowwise, sampling
from rollout.kernels.reference.attention import causal_attention
from rollout.models.attention import AttentionSpec
from rollout.models.structure import InterleavedRotary, RMSNorm, SplitRotary

Pairs = Iterator[tuple[Any, Any]]  # each result of a kernel, with that of its twin
_SPECS = (AttentionSpec(0, scale=0.2), AttentionSpec(0, scale=0.2, window=20))


def warn_once(problem: str, cause: Exception) -> None:
    detail = f"{type(cause).__name__}: {' '.join(str(cause).split()):.300}"
    log_once(problem, f"{problem}, so a slower, plain path runs instead. {detail}")


def _check(name: str) -> Callable[[Callable[..., Pairs]], Callable[..., bool]]:
    """Turn a function of a device, a dtype and sizes into a cached test of whether pairs agree."""

    def decorate(pairs: Callable[..., Pairs]) -> Callable[..., bool]:
        @cache
        @wraps(pairs)
        def works(device: torch.device, dtype: torch.dtype, *sizes: Any) -> bool:
            if dtype not in FLOATS:
                return False
            try:
                with torch.autocast(device.type, enabled=False), torch.inference_mode(False):
                    for ours, plain in pairs(device, dtype, *sizes):
                        _require_close(ours, plain)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a compiler can fail in any way
                warn_once(f"The {name} failed its check in {dtype} on {device}", error)
                return False
            return True

        return works

    return decorate


def _require_close(ours: Any, plain: Any) -> None:
    """Each may differ by a few roundings of its largest value."""
    for found, expected in zip(tensors_in(ours), tensors_in(plain), strict=True):
        rounding = max(4 * torch.finfo(found.dtype).eps, 1e-5)
        found, expected = found.detach().cpu().float(), expected.detach().cpu().float()
        tolerance = rounding * float(expected.abs().max())
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def _random(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """A source of test inputs that leaves the user's random numbers alone."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(device, dtype)


def _exact(*tensors: Tensor) -> list[Tensor]:
    """Twins with matrix products run in fp32 on the CPU, where no setting rounds them to TF32."""
    return [x.detach().cpu().float() for x in tensors]


@_check("attention kernel")
def attention_works(
    device: torch.device, dtype: torch.dtype, h: int, kv: int, d: int, softcap: float | None
) -> Pairs:
    from rollout.kernels.cuda import paged_attention as kernels

    random, s = _random(device, dtype), 160  # so long that its keys are split
    q, k, v = random(3, h, d), random(kv, s, d), random(kv, s, d)
    slots = (torch.arange(s) * 7 % s)[None]
    table = BlockTable.build([slots[0]], [len(q)], torch.device("cpu"))

    def tiling(start: int, size: int) -> kernels.Tiling:
        """Of the sequence's tokens from ``start`` on."""
        tiles = [(i - start, min(size, s - i), 0, i) for i in range(start, s, size)]
        return kernels.Tiling(
            slots.int().to(device), torch.tensor(tiles).T.contiguous().to(device), size
        )

    keys, values, size = torch.zeros_like(k), torch.zeros_like(v), kernels.tile_tokens(h, kv)
    kernels.store(keys, values, tiling(0, size), k, v)
    kernels.store(keys, values, tiling(s - 1, 1), k[:, -1:], v[:, -1:])
    yield [pool.cpu()[:, slots[0]] for pool in (keys, values)], [k, v]
    exact_q, exact_keys, exact_values = _exact(q, keys, values)
    for each, (tokens, splits) in zip(_SPECS * 2, product((1, size), (1, 2)), strict=True):
        spec = AttentionSpec(0, each.scale, each.window, softcap)
        plain = paged_attention.paged_attention(spec, exact_q, exact_keys, exact_values, table)
        yield kernels.attention(spec, q, keys, values, tiling(s - len(q), tokens), splits), plain
        if tokens == 1 and size > 1:  # and with the first two tokens in a group
            groups = torch.tensor([[0] * 3, [2, -1, -1], [0] * 3, [150, 0, 0], [150, 150, 0]])
            grouped = tiling(s - len(q), 1)._replace(groups=groups.to(device))
            yield kernels.attention(spec, q, keys, values, grouped, splits), plain


@_check("norm kernel")
def norm_works(device: torch.device, dtype: torch.dtype, e: int, out_dtype: torch.dtype) -> Pairs:
    from rollout.kernels.cuda import rowwise as kernels

    random = _random(device, dtype)
    x, added, norm = random(3, e), random(3, e).to(out_dtype), RMSNorm(random(e), eps=0.1)
    for name, arguments in (("rms_norm", [x]), ("add_and_norm", [x, added])):
        yield tuple(getattr(each, name)(*arguments, norm, out_dtype) for each in (kernels, rowwise))


@_check("activation kernel")
def swiglu_works(device: torch.device, dtype: torch.dtype) -> Pairs:
    from rollout.kernels.cuda import rowwise as kernels

    gate, up = _random(device, dtype)(2, 3, 400)
    yield kernels.swiglu(gate, up), rowwise.swiglu(gate, up)


@_check("rotary kernel")
def rotation_works(
    device: torch.device, dtype: torch.dtype, h: int, kv: int, d: int, has_norms: bool
) -> Pairs:
    from rollout.kernels.cuda import rowwise as kernels

    random = _random(device, dtype)
    q, k, table = random(3, h, d), random(3, kv, d), random(3, d // 2, 2)
    norms = [RMSNorm(random(d), eps) for eps in (0.1, 0.3)] if has_norms else []
    split = SplitRotary(table[..., 0].repeat(1, 2), table[..., 1].repeat(1, 2))
    for rotary in (split, InterleavedRotary(table)):
        yield kernels.rotate(q, k, rotary, norms), rowwise.rotate(q, k, rotary, norms)


@_check("sampling kernel")
def sampling_works(device: torch.device, dtype: torch.dtype) -> Pairs:
    from rollout.kernels.cuda import sampling as kernels

    scores = 3 * _random(device, dtype)(2, 2400)
    scores[:, ::5] = -torch.inf
    highest = scores.amax(1, keepdim=True).float()
    keys, positions = torch.tensor([[-(2**63), 2**62 + 5], [0, 4000]]).to(device)
    calls = {
        "segment_sums": (scores, highest, 0.7, 256),
        "top_p_threshold": (scores - highest, 0.9),
        "top_count_threshold": (scores - highest, torch.tensor([70, 1500]).to(device)),
        "uniform": (keys, positions, 300),
    }
    for name, arguments in calls.items():
        yield getattr(kernels, name)(*arguments), getattr(sampling, name)(*arguments)


@_check("head's product with an fp32 result")
def fp32_product_works(device: torch.device, dtype: torch.dtype) -> Pairs:
    random = _random(device, dtype)
    x, weight = random(5, 64), random(24, 64)
    exact = x.cpu().double() @ weight.cpu().double().T
    for out in (None, x.new_empty(5, 24, dtype=torch.float32)):
        yield torch.mm(x, weight.T, torch.float32, out=out), exact


@_check("flash attention call")
def flash_works(device: torch.device, dtype: torch.dtype, h: int, kv: int, d: int) -> Pairs:
    from rollout.kernels.cuda import flash

    random, queries, keys = _random(device, dtype), [30, 5], [30, 40]
    inputs = [random(sum(queries), h, d), random(sum(keys), kv, d), random(sum(keys), kv, d)]
    gradient = random(*inputs[0].shape)

    def plain(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        sequences = zip(q.split(queries, 1), k.split(keys, 1), v.split(keys, 1), strict=True)
        return torch.cat([causal_attention(spec, *each) for each in sequences])

    def both_passes(attend: Callable[..., Tensor], qkv: list[Tensor]) -> list[Tensor]:
        # The caller may be inside a checkpointed layer, which must not count these tensors.
        own_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        with torch.enable_grad(), own_saving:
            out = attend(*(x.requires_grad_() for x in qkv))
            return [out, *torch.autograd.grad(out, qkv, gradient.to(out))]

    for spec in _SPECS:
        ours = partial(flash.attention, spec, lengths=flash.Lengths(queries, keys, device))
        yield both_passes(ours, inputs), both_passes(partial(plain, spec), _exact(*inputs))
