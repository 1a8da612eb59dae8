"""What a model of real shapes asks of a GPU. ``test_triton`` runs these in a new process.

Fake tensors have a device and a shape, and no values. So any read on the host is an error.
"""

import ctypes
import random
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from triton.runtime.jit import JITFunction

import rollout
from benchmarks.shapes import LLAMA_3_2_1B, QWEN3
from rollout.cache.device_table import graph_bytes
from rollout.engine.runner import ModelRunner
from rollout.internals.torch import tensors_in
from rollout.kernels.cuda import checks, paged_attention
from rollout.models import make_shadow
from rollout.models.tokenizers import TransformersTokenizer
from rollout.scoring.head import head_bytes
from rollout.scoring.passes import activation_bytes
from rollout.trainer.lora import LoraOptions, with_adapters
from tests import marks, tiny
from tests.gpu.replaying import use_recorder

GPU = torch.device("cuda", 0)
STOP = 1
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
        self.log, self.recorded = [], []  # the second has the log and the results of each graph
        self.results = []  # the shape and the dtype of each that is not a view
        self.held, self.peak = {}, 0  # bytes, by storage and in all

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name, inputs, outputs = (
            function.overloadpacket.__name__,
            tensors_in(args),
            tensors_in(result),
        )
        if any(x.is_cuda for x in inputs) and any(x.is_cpu for x in outputs):
            self.log.append("sync")
        elif not (function.is_view or "empty" in name or "view" in name):
            is_onto_itself = name == "copy_" and len({id(x.untyped_storage()) for x in inputs}) == 1
            self.log += [name] * (any(not x.is_cpu for x in outputs) and not is_onto_itself)
        self.results += [(x.shape, x.dtype) for x in outputs if not (x.is_cpu or function.is_view)]
        old = {id(x.untyped_storage()) for x in tensors_in((args, kwargs))}
        for storage in (x.untyped_storage() for x in outputs):
            if id(storage) not in old:
                self.held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.held.values()))
        return result


@pytest.fixture
def work(monkeypatch):
    lend_cuda_a_device_guard()
    work, rng = Work(), np.random.default_rng(0)
    work.workspace = 0  # the most that a recording has allocated at once

    def record(step):
        before, work.held, work.peak, work.results = len(work.log), {}, 0, []
        output = step()
        work.workspace = max(work.workspace, work.peak)
        work.recorded.append((work.log[before:], work.results.copy()))
        del work.log[before:]
        kind = "forward" if output.is_floating_point() else "sampling"
        return lambda: work.log.append(f"replay {kind}") or output

    class Download:
        def __init__(self, table):
            self.size = len(table)

        def wait(self):
            work.log.append("sync")
            return self

        def numpy(self):
            """One token in 300 is the stop token."""
            return (rng.random(self.size) < 1 / 300).astype(np.int32) * STOP

    monkeypatch.setattr(JITFunction, "run", lambda x, *_, **__: work.log.append(x.__name__))
    use_recorder(monkeypatch, record)
    monkeypatch.setattr("rollout.engine.sampling.Download", Download)
    # A fake parameter is of another type than a real one.
    monkeypatch.setattr("rollout.models.copying.is_ordinary", torch.is_tensor)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x)
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (70e9, 80 * 10**9))
    monkeypatch.setattr("rollout.engine.budget.free_memory", lambda device: 70 * 10**9)
    monkeypatch.setattr(paged_attention, "processor_count", lambda device: 132)
    for name in [name for name in vars(checks) if name.endswith("_works")]:
        monkeypatch.setattr(checks, name, lambda *_: True)
    return work


def build(device, sizes, dtype=torch.bfloat16):
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes), dtype=dtype)


@contextmanager
def fake_qwen3(lora=None, dtype=torch.bfloat16):
    """Qwen3-0.6B, with three of its layers."""
    model = build("meta", QWEN3["0.6B"] | {"num_hidden_layers": 3}, dtype)
    if lora == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        assert {x.dtype for x in model.parameters() if x.requires_grad} == {torch.float32}
    if lora == "torchtune":
        sizes = {"embed_dim": 1024, "num_layers": 3, "max_seq_len": 512}
        names = ["q_proj", "k_proj", "v_proj", "output_proj"]
        model = tiny.tune("qwen2", lora=True, lora_attn_modules=names, **sizes).to(dtype)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for table, kind in ((module._parameters, nn.Parameter), (module._buffers, torch.clone)):
                like = {name: x for name, x in table.items() if x is not None}
                table |= {
                    k: kind(torch.empty(x.shape, dtype=x.dtype, device=GPU))
                    for k, x in like.items()
                }
        yield model


@contextmanager
def cuda_autocast(is_on):
    """``torch.autocast`` would turn itself off, as it finds no device."""
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", is_on)
    torch.set_autocast_cache_enabled(False)  # as in a graph
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


def steady_step(work, model, rows, tokenizer=None, **options):
    """The log of one decode step, after its graphs have been recorded."""
    engine = rollout.Engine(model, tokenizer=tokenizer, max_batch_size=rows)
    with engine.session() as session, work:
        session.add([[5]], n=rows, max_new_tokens=9, stop_tokens=[], seed=0, **options)
        for _ in range(4):
            work.log.clear()
            assert len(session.step()) == rows
    return work.log


def one_layer(work):
    """The launches from one layer's cache write to the next, in the last forward recorded."""
    launches = next(log for log, _ in reversed(work.recorded) if "_store" in log)
    first, second, _ = (i for i, name in enumerate(launches) if name == "_store")
    return launches[first:second]


@pytest.mark.parametrize("rows", [4, 256])
def test_a_decode_step_is_two_replays_and_one_sync_with_14_launches_a_layer(work, rows):
    with fake_qwen3() as model:
        log = steady_step(work, model, rows, top_p=0.9)
    waits_and_replays = [name for name in log if name.startswith(("replay", "sync"))]
    assert waits_and_replays == ["replay sampling", "replay forward", "sync"]
    assert log[-1] == "sync"
    assert len(log) <= 20
    assert not any({"sort", "topk", "sync"} & set(each) for each, _ in work.recorded)
    assert len(one_layer(work)) <= 14
    assert ("_merge" in one_layer(work)) == (rows == 4)
    print(f"{rows} rows: {len(one_layer(work))} launches a layer, {len(log)} outside the graphs")


def test_that_count_notices_another_sync(work):
    def look(module, inputs, output):
        output.cpu()

    with fake_qwen3() as model:
        model.model.norm.register_forward_hook(look)
        assert steady_step(work, model, 4).count("sync") == 2


@pytest.mark.parametrize("lora", [marks.slow(None), "peft", marks.slow("torchtune")])
def test_lora_takes_11_more_launches_and_autocast_none_and_no_weight_is_cast(work, lora):
    layers = []
    for dtype in (torch.bfloat16, torch.float32):
        with fake_qwen3(lora, dtype) as model, cuda_autocast(dtype == torch.float32):
            steady_step(work, model, 4)
        layers.append(one_layer(work))
        weights = {x.shape for x in model.parameters() if x.ndim == 2}
        launches, results = next(x for x in reversed(work.recorded) if "_store" in x[0])
        assert not weights & {shape for shape, _ in results}
        assert launches.count("_to_copy") <= 5  # of activations, in the whole forward
    assert layers[0] == layers[1]
    # This builder of torchtune's gives each layer its own rotary table to look up.
    assert len(layers[0]) == {None: 14, "peft": 25, "torchtune": 26}[lora]


def test_a_padded_vocabulary_takes_no_more_copies_of_the_logits(work, monkeypatch, tokenizer):
    v, copies = QWEN3["0.6B"]["vocab_size"], []
    monkeypatch.setattr(TransformersTokenizer, "decodable_ids", lambda _: set(range(v - 267)))
    for each in (None, tokenizer):
        with fake_qwen3() as model:
            assert "replay sampling" in steady_step(work, model, 8, each)
        copies.append(round(work.workspace / (8 * v * 4)))
    assert copies == [1, 1]
    assert any("index_copy_" in launches for launches, _ in work.recorded)  # it did ban them


@pytest.mark.parametrize(
    "options", [marks.slow({}), {"top_p": 0.9, "top_k": 50, "keep_sampling_mask": True}]
)
def test_graphs_for_2048_rows_hold_under_one_and_a_half_buffers_of_logits(work, options):
    """The last rows are admitted beside as much prefill as a replay can have."""
    with fake_qwen3() as model, work:
        prompts = tiny.prompts(*[8] * 1024, *[32] * 384)
        engine = rollout.Engine(model, max_batch_size=2048)
        limits = [8] * 896 + [2, 4] * 64 + [2] * 384
        with engine.session() as session:
            session.add(prompts, n=2, max_new_tokens=limits, stop_tokens=[], seed=0, **options)
            while session.unfinished:
                session.advance()
        buffer, workspace = graph_bytes(session.model.policy, 2048)
    assert any((1, 4096, 1024) in dict(results) for _, results in work.recorded)
    assert buffer == 2048 * QWEN3["0.6B"]["vocab_size"] * 4
    assert 0 < work.workspace <= workspace <= buffer / 2
    print(
        f"{1 + workspace / buffer:.2f} buffers, of which {1 + work.workspace / buffer:.2f} are used"
    )


@pytest.mark.slow
def test_nearly_every_step_of_a_grpo_batch_is_replayed(work, monkeypatch):
    rng, forward, steps = random.Random(0), ModelRunner.forward, []
    prompts = tiny.prompts(*(min(39 + int(rng.expovariate(1 / 50)), 314) for _ in range(256)))
    monkeypatch.setattr(ModelRunner, "forward", lambda *x: steps.append(1) or forward(*x))
    with fake_qwen3() as model, rollout.Engine(model, max_batch_size=512).session() as session:
        session.add(prompts, n=8, max_new_tokens=512, stop_tokens=[STOP], seed=0)
        while session.unfinished:
            session.advance()
    shares = [work.log.count(f"replay {kind}") / len(steps) for kind in ("forward", "sampling")]
    print(f"Of {len(steps)} steps, {shares[0]:.1%} replay their forward, {shares[1]:.1%} sampling")
    assert min(shares) >= 0.95


def treat_meta_as_gpu(monkeypatch):
    """A CPU build runs no backward pass on fake CUDA tensors."""
    monkeypatch.setattr("rollout.kernels.cuda.DEVICE_TYPE", "meta")
    monkeypatch.setattr("rollout.models._unsupported_set_up", lambda model: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "is_checkpointed"), [(16, True), (None, False)])
def test_the_memory_plans_pass_is_near_a_backward_passes_peak(
    work, rank, is_checkpointed, monkeypatch
):
    treat_meta_as_gpu(monkeypatch)
    model = with_adapters(build("meta", QWEN3["0.6B"]), LoraOptions(rank=rank))
    if is_checkpointed:
        model.train().activation_checkpointing_enable()
    with work:
        out = rollout.Rollouts.from_tokens([[1] * 256], [[2] * (2**14 - 256)])
        rollout.score(model, out).sum().backward()
    per_token = partial(activation_bytes, model, scalar=False, is_checkpointed=is_checkpointed)
    likely, most = 2**14 * per_token(margin=1), 2**14 * per_token()
    others = sum(x.nbytes for x in model.parameters() if x.requires_grad)
    others += head_bytes(make_shadow(model))
    assert 0.7 * work.peak < others + likely < 1.7 * work.peak  # the plan
    assert work.peak < others + most  # the budget


@pytest.mark.parametrize("backend", ["flash", "masked"])
def test_scoring_makes_one_flash_call_a_layer_and_no_mask(work, backend, monkeypatch):
    out = rollout.generate(tiny.llama(context=512), tiny.prompts(90, 37), max_new_tokens=70, n=3)
    treat_meta_as_gpu(monkeypatch)
    if backend == "masked":  # the control
        monkeypatch.setattr(checks, "flash_works", lambda *_: False)
    model = build("meta", LLAMA_3_2_1B | {"num_hidden_layers": 3})
    with work:
        rollout.score(model, out).sum().backward()
    calls = Counter(work.log)
    # Only the result's own mask is boolean and has two dimensions.
    masks = {
        shape
        for shape, dtype in work.results
        if dtype == torch.bool and len(shape) > 1 and min(shape[-2:]) > 1
    }
    assert bool(masks - {out.response_mask.shape}) == (backend == "masked")
    if backend == "flash":
        assert calls["_varlen_attn"] == calls["_varlen_attn_backward"] == 3
        assert not any("softmax" in name or "scaled_dot" in name for name in calls)
    assert all(weight.grad is not None for weight in model.parameters())
