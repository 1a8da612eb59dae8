import gc
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rollout.engine.budget import plan_budget
from rollout.errors import logged_faults, user_faults
from tests import tiny

pytest_plugins = ["tests.runs"]
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the libraries' million objects


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    logged_faults.clear()  # each test sees its own warnings
    user_faults.clear()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def small_prefill(monkeypatch):
    """Sets the most prompt tokens in one forward."""
    return lambda tokens: monkeypatch.setattr(
        "rollout.engine.session.plan_budget",
        lambda *arguments: replace(plan_budget(*arguments), prefill_tokens=tokens),
    )


@pytest.fixture
def run_ahead(monkeypatch):
    """Makes the loop start each forward early, as it does on a GPU."""
    monkeypatch.setattr("rollout.engine.budget.cuda", SimpleNamespace(is_gpu=lambda device: True))


@pytest.fixture
def small_pages(monkeypatch):
    """With these, short rows already grow and are set aside."""
    monkeypatch.setattr("rollout.cache.branch.PAGE", 2)
    monkeypatch.setattr("rollout.cache.paged.PAGE", 2)


@pytest.fixture(params=["packed", "padded"])
def layout(request):
    return request.param


@pytest.fixture(params=["transformers", "torchtune"])
def library(request):
    return request.param


@pytest.fixture
def model(library):
    """A tiny Llama from each library."""
    return tiny.llama(library)


@pytest.fixture
def llama():
    """A tiny Llama, for behaviour that does not depend on the library."""
    return tiny.llama()


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.byte_tokenizer()
