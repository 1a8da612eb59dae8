from functools import cache

import pytest

from rollout.kernels import cuda
from rollout.kernels.cuda import checks


@pytest.fixture
def as_gpu(monkeypatch):
    """The CPU counts as a GPU."""
    monkeypatch.setattr(cuda, "DEVICE_TYPE", "cpu")


@pytest.fixture
def fresh_checks(monkeypatch):
    """No kernel has been checked yet, and nothing that this test finds is remembered."""
    for name, check in vars(checks).copy().items():
        if name.endswith("_works"):
            monkeypatch.setattr(checks, name, cache(check.__wrapped__))
