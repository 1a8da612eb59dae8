"""``python -m benchmarks.gpu``."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.__main__ import STAGES, run_stage
from tests.gpu import on_a_device

CHECKS = {name: x for stage in on_a_device.CHECKS.values() for name, x in stage.items()}
ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", CHECKS)
def test_on_a_gpu(name):
    on_a_device.run_one(CHECKS[name], "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_passes_on_a_cpu(stage, tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        stage,
        "--device",
        "cpu",
        "--output",
        tmp_path,
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    results, _, last = (tmp_path / f"{stage}.txt").read_text().strip().rpartition("\n")
    assert last.startswith(f"The stage {stage} passed")
    assert "\npassed " in f"\n{results}" or "tokens/s" in results


def test_every_check_belongs_to_a_stage_of_the_command():
    assert set(on_a_device.CHECKS) == {x for x in STAGES if STAGES[x] == on_a_device.__name__}


def test_the_runner_goes_on_after_a_failure_and_counts_it(capsys):
    assert on_a_device.run({"first": lambda _: 1 / 0, "second": lambda _: None}, "cpu") == 1
    assert "1 checks passed on cpu, and 1 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ending", "seconds", "outcome"),
    [("exit 0", 30, "passed"), ("exit 3", 30, "FAILED"), ("sleep 99", 1, "ran out of time")],
)
def test_a_stage_keeps_its_results_however_it_ends(ending, seconds, outcome, tmp_path):
    command, log = ["sh", "-c", f"echo first; {ending}; true"], tmp_path / "log"
    assert run_stage(command, os.environ, log, seconds) == outcome
    assert log.read_text() == "first\n"


@pytest.mark.slow
def test_the_first_stages_import_with_torch_and_transformers_alone():
    absent = "pytest numba psutil torchtune torchao omegaconf datasets wandb accelerate peft"
    code = f"import sys; sys.modules |= dict.fromkeys({absent.split()}); "
    code += "import benchmarks.gpu.speed, tests.gpu.on_a_device"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
