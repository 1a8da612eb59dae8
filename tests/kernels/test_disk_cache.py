"""Numba's cache of compiled kernels. The tests that change it use a copy of the package."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rollout

pytestmark = pytest.mark.slow

pytest.importorskip("numba")

# The kernel is in matvec.py, and adds with ``accumulate``, which is in another file.
COMPILING = "Compiling the CPU kernels. That takes up to a minute, the first time only.\n"
PRODUCT = """
import numpy, torch
from rollout.kernels.cpu.jit.matvec import matvec_for
weight, out = torch.ones(1, 1), numpy.zeros((1, 1), "f4")
matvec_for(4)(numpy.full((1, 1), 3, "f4"), numpy.array([[weight.data_ptr(), 1]]), 4, out, 1)
print(out.item())
"""


@pytest.fixture
def kernels(tmp_path):
    """The folder of the copy's Numba kernels."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(rollout.__file__).parent, tmp_path / "rollout", ignore=ignored)
    return tmp_path / "rollout/kernels/cpu/jit"


def run_product(folder, **variables):
    environment = {key: x for key, x in os.environ.items() if key != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-c", PRODUCT]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return float(done.stdout), done.stderr


def test_a_kernel_is_compiled_again_when_a_file_that_it_uses_changes(kernels, tmp_path):
    assert run_product(tmp_path) == (3, COMPILING)
    assert list(kernels.glob("__pycache__/matvec.*.nbi")), "the kernel is cached"
    (helper,) = (path for path in kernels.glob("*.py") if "def accumulate" in path.read_text())
    helper.write_text(helper.read_text().replace("builder.fadd", "builder.fsub"))
    assert run_product(tmp_path) == (-3, COMPILING)


def test_kernels_run_where_no_cache_can_be_written(kernels, tmp_path):
    # Permissions do not stop root, but nobody can make a folder where a file is.
    (blocked := kernels / "__pycache__").touch()
    result, warning = run_product(tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert result == 3
    assert "NUMBA_CACHE_DIR" in warning


def test_a_second_process_finds_every_kernel_on_the_disk():
    """A kernel that closes over another compiled function gets a new key in each process."""
    runpy.run_module("tests.warm_up")
    command = [sys.executable, "-m", "tests.warm_up"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert COMPILING not in done.stderr
