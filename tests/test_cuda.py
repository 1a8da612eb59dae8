import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import cuda


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", cuda.CHECKS)
def test_on_a_gpu(name):
    cuda.run_one(cuda.CHECKS[name])


def test_the_runner_goes_on_after_a_failure_and_counts_it(capsys):
    assert cuda.run({"first": lambda: 1 / 0, "second": lambda: None}) == 1
    assert "1 CUDA checks passed, and 1 failed" in capsys.readouterr().out


def test_the_gpu_command_imports_with_torch_and_transformers_alone():
    absent = "pytest numba psutil torchtune torchao omegaconf datasets wandb accelerate peft"
    code = f"import sys; sys.modules |= dict.fromkeys({absent.split()}); "
    code += "import benchmarks.gpu, tests.cuda"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)
