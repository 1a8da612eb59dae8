"""What can be shown of the GPU's kernel without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")


def test_the_kernel_and_its_cache_are_right_in_the_interpreter():
    """In another process, as Triton reads the setting when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted.py")]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(("capability", "shared_kb"), [(80, 163), (90, 227)])
@pytest.mark.parametrize(("dtype", "size", "tokens"), [("bf16", 2, 16), ("fp32", 4, 1)])
def test_it_compiles_ahead_of_time(capability, shared_kb, dtype, size, tokens):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from rollout.kernels.cuda.paged_attention import attend, constants

    fixed = constants(32, 8, 128, tokens, size)
    kinds = [f"*{dtype}"] * 4 + ["*i64"] * 5 + ["i64", "fp32", "fp32", "i32"]
    signature = dict(zip(attend.arg_names, kinds + ["constexpr"] * len(fixed), strict=True))
    built = triton.compile(ASTSource(attend, signature, fixed), GPUTarget("cuda", capability, 32))
    assert built.asm["cubin"]
    assert f".target sm_{capability}" in built.asm["ptx"]
    assert "tf32" not in built.asm["ptx"]
    assert built.metadata.shared <= shared_kb * 1024
