"""Compiles the kernels for a GPU that is not there, just as their launches would.

``python -m tests.gpu.compiling`` prints what each needs of three generations of GPU.
"""

import re
import subprocess
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from rollout.kernels.cuda import paged_attention, rowwise, sampling
from rollout.models.attention import AttentionSpec
from rollout.models.structure import RMSNorm, SplitRotary

CAPABILITIES = (80, 90, 100)
# Query heads, key/value heads, head size and hidden size.
SHAPES = {
    "Llama-3.2-1B": (32, 8, 64, 2048),
    "Qwen3-8B": (32, 8, 128, 4096),
    "Gemma-2-9B": (16, 8, 256, 3584),
}


class Built(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


def launch_every_kernel(h, kv, d, e, dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    q, k, pool, x = empty(8, h, d), empty(8, kv, d), empty(kv, 99, d), empty(8, e)
    slots, tiles = empty(2, 50, dtype=torch.int32), empty(4, 8, dtype=torch.long)
    spec = AttentionSpec(0, 0.1, softcap=50 if d == 256 else None)
    for tokens, splits in product((1, paged_attention.tile_tokens(h, kv)), (1, 2)):
        tiling = paged_attention.Tiling(slots, tiles, tokens)
        paged_attention.store(pool, pool, tiling, k.transpose(0, 1), k.transpose(0, 1))
        paged_attention.attention(spec, q, pool, pool, tiling, splits)
    grouped = paged_attention.Tiling(slots, tiles, 1, tiles.new_zeros(5, tiles.shape[1]))
    paged_attention.attention(replace(spec, window=None), q, pool, pool, grouped, 1)
    rowwise.rms_norm(x, RMSNorm(empty(e), 0.1), dtype)
    rowwise.add_and_norm(x, x, RMSNorm(empty(e), 0.1), dtype)
    rowwise.swiglu(x, x)
    rowwise.rotate(q, k, SplitRotary(empty(8, d), empty(8, d)), [RMSNorm(empty(d), 0.1)] * 2)
    sampling.segment_sums(x, empty(8, 1, dtype=torch.float32), 1.0, 256)
    sampling.top_p_threshold(x.float(), 0.9)
    sampling.top_count_threshold(x.float(), tiles[0])
    sampling.uniform(tiles[0], tiles[1], 757)


def build_all(capability, shape, dtype):
    target, built = GPUTarget("cuda", capability, 32), {}
    backend = make_backend(target)

    def build(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        packed = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        options, signature, constants, attributes = packed
        source = ASTSource(kernel, signature, constants, attributes)
        compiled = triton.compile(source, target, options.__dict__)
        built[compiled.hash] = _resources(compiled)

    with patch.object(JITFunction, "run", build):
        launch_every_kernel(*shape, dtype)
    return list(built.values())


def _resources(compiled):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
        usage = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Built(compiled.name, registers, stack, compiled.metadata.shared, compiled.asm["ptx"])


if __name__ == "__main__":
    for capability, name, dtype in product(CAPABILITIES, SHAPES, (torch.bfloat16, torch.float32)):
        print(f"sm_{capability}, {name}, {dtype}: registers, spilled bytes, shared bytes")
        for each in build_all(capability, SHAPES[name], dtype):
            print(
                f"  {each.name:18} {each.registers:4} {each.spilled_bytes:5} {each.shared_bytes:7}"
            )
