"""What a Llama-3.2-1B-shaped model asks of a GPU. ``test_triton`` runs these in a new process.

Fake tensors have a device and a shape, and no values. So any read on the host is an error.
"""

import ctypes
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM
from triton.runtime.jit import JITFunction

import rollout
from benchmarks.gpu import LLAMA_3_2_1B
from rollout.internals.torch import tensors_in
from rollout.kernels.cuda import checks, graphs, paged_attention
from rollout.models.copying import is_plain
from tests import tiny

GPU = torch.device("cuda", 0)
LAYERS = LLAMA_3_2_1B["num_hidden_layers"]
_CUDA, _META = 1, 14  # in c10's DeviceType


def lend_cuda_a_device_guard():
    """A CPU build has none, and even indexing needs one. That of meta tensors does nothing."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 15).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_CUDA] = guards[_CUDA] or guards[_META]


class Work(TorchDispatchMode):
    """Logs each operator that would launch a kernel, and each Triton launch and host sync."""

    def __init__(self):
        super().__init__()
        self.log, self.results = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name, outputs = function.overloadpacket.__name__, tensors_in(result)
        reads_gpu = any(x.is_cuda for x in tensors_in(args))
        if reads_gpu and any(x.is_cpu for x in outputs):
            self.log.append("sync")
        elif not (function.is_view or "empty" in name or "view" in name):
            self.log += [name] * any(not x.is_cpu for x in outputs)
        self.results += [x for x in outputs if not x.is_cpu]
        return result


@pytest.fixture
def work(monkeypatch):
    lend_cuda_a_device_guard()
    work = Work()

    def record(step, device, others):
        before = len(work.log)
        output = step()
        work.recorded, work.log[before:] = work.log[before:], []
        return lambda: work.log.append("replay") or output

    class Download:
        def __init__(self, table):
            self.shape = table.shape

        def wait(self):
            work.log.append("sync")
            return self

        def numpy(self):
            return np.zeros(self.shape, np.int32)

    monkeypatch.setattr(JITFunction, "run", lambda x, *_, **__: work.log.append(x.__name__))
    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr("rollout.engine.sampling.Download", Download)
    # A fake parameter is of another type than a real one.
    monkeypatch.setattr("rollout.models.copying.has_plain_weight", is_plain)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x)
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (70e9, 80 * 10**9))
    monkeypatch.setattr("rollout.engine.budget.free_memory", lambda device: 70 * 10**9)
    monkeypatch.setattr("rollout.engine.budget.free_memory", lambda device: 70 * 10**9)
    monkeypatch.setattr(paged_attention, "processor_count", lambda device: 132)
    for name in [name for name in vars(checks) if name.endswith("_works")]:
        monkeypatch.setattr(checks, name, lambda *_: True)
    return work


def llama_on(device):
    with torch.device(device):
        return LlamaForCausalLM._from_config(LlamaConfig(**LLAMA_3_2_1B), dtype=torch.bfloat16)


def steady_step(work, rows, hook=None):
    """The log of one decode step, after its graph has been recorded."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = llama_on(GPU)
        if hook:
            model.model.norm.register_forward_hook(hook)
        with rollout.Engine(model).session() as session, work:
            session.add(tiny.prompts(*[9] * rows), max_new_tokens=9, top_p=0.9, seed=0)
            for _ in range(3):
                work.log.clear()
                assert len(session.step()) == rows
    return work.log


@pytest.mark.parametrize("rows", [4, 256])
def test_a_decode_step_is_one_replay_and_one_sync_with_14_launches_a_layer(work, rows):
    log = steady_step(work, rows)
    assert [name for name in log if name in ("replay", "sync")] == ["replay", "sync"]
    assert log[-1] == "sync"
    assert not {"sort", "topk"} & set(log)
    starts = [i for i, name in enumerate(work.recorded) if name == "_store"]
    assert len(starts) == LAYERS
    layer = work.recorded[starts[0] : starts[1]]
    assert set(np.diff(starts)) == {len(layer)}
    assert len(layer) <= 14
    assert ("_merge" in layer) == (rows == 4)
    assert "sync" not in work.recorded
    print(f"{rows} rows: {len(layer)} launches a layer, {len(work.recorded)} in the graph")


def test_that_count_notices_another_sync(work):
    def look(module, inputs, output):
        output.cpu()

    assert steady_step(work, 4, look).count("sync") == 2


@pytest.mark.parametrize("backend", ["flash", "masked"])
def test_scoring_makes_one_flash_call_a_layer_and_no_mask(work, backend, monkeypatch):
    """A CPU build runs no backward pass on fake CUDA tensors, so these are on the meta device."""
    out = rollout.generate(tiny.llama(context=512), tiny.prompts(90, 37), max_new_tokens=70, n=3)
    monkeypatch.setattr("rollout.kernels.cuda.DEVICE_TYPE", "meta")
    monkeypatch.setattr("rollout.models._unsupported_set_up", lambda model: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    if backend == "masked":  # the control
        monkeypatch.setattr(checks, "flash_works", lambda *_: False)
    model = llama_on("meta")
    with work:
        rollout.score(model, out).sum().backward()
    calls = Counter(work.log)
    # Only the result's own mask is boolean and has two dimensions.
    masks = {
        x.shape
        for x in work.results
        if x.dtype == torch.bool and x.ndim > 1 and min(x.shape[-2:]) > 1
    }
    assert bool(masks - {out.response_mask.shape}) == (backend == "masked")
    if backend == "flash":
        assert calls["_varlen_attn"] == calls["_varlen_attn_backward"] == LAYERS
        assert not any("softmax" in name or "scaled_dot" in name for name in calls)
    assert all(weight.grad is not None for weight in model.parameters())
