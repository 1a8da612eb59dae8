"""The Triton kernels: in the interpreter, on fake CUDA tensors, and compiled ahead of time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import marks

pytest.importorskip("triton")

SMALLEST_SHARED_MEMORY = 99 * 1024  # for a block on any GPU since Ampere


@pytest.fixture(params=["not slow", marks.slow("slow")])
def marked(request):
    return request.param


def run_in_new_process(name, marked, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marked, Path(__file__).with_name(name)]
    subprocess.run(command, env=os.environ | environment, check=True)


def test_the_kernels_and_the_loop_are_right_in_the_interpreter(marked):
    """Triton reads the setting when it is imported."""
    run_in_new_process("interpreted.py", marked, TRITON_INTERPRET="1")


def test_what_a_step_asks_of_a_gpu(marked):
    """Faking CUDA changes torch for the rest of the process."""
    run_in_new_process("faked.py", marked)


@pytest.mark.parametrize(
    ("capability", "shape", "dtype"),
    [
        marks.slow(80, "Llama-3.2-1B", torch.float32),
        (90, "Llama-3.2-1B", torch.bfloat16),
        marks.slow(100, "Qwen3-8B", torch.bfloat16),
    ],
)
def test_every_kernel_compiles_and_fits(capability, shape, dtype):
    from tests.gpu import compiling

    built = compiling.build_all(capability, compiling.SHAPES[shape], dtype)
    assert len({each.name for each in built}) == 9
    for each in built:
        assert f".target sm_{capability}" in each.ptx
        assert "tf32" not in each.ptx
        assert each.shared_bytes <= SMALLEST_SHARED_MEMORY, each.name
        assert dtype == torch.float32 or not each.spilled_bytes, each.name
