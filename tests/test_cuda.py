"""These need a GPU, and no library but torch and transformers."""

import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rollout
from rollout.noise import gumbel
from tests import oracle, tiny
from tests.models.test_transformers import SETTINGS
from tests.test_modes import nearly
from tests.train.test_checkpoint import assert_resumes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
PROMPTS = tiny.prompts(13, 2, 40)
OPTIONS = {"max_new_tokens": [30, 20, 4], "n": 3, "stop_tokens": [1, 2], "seed": 0}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "mixtral"])
def test_logprobs_match_the_oracle_and_tokens_match_the_cpus(model_type, layout):
    model = tiny.hf(model_type, **SETTINGS.get(model_type, {}))
    on_cpu = rollout.generate(model, PROMPTS, **OPTIONS)
    out = rollout.generate(model.cuda(), PROMPTS, layout=layout, max_batch_size=5, **OPTIONS)
    assert out.tokens.is_cuda
    assert out.completions == on_cpu.completions
    oracle.assert_matches(model, PROMPTS, out)
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_fp32_as_the_models_own_forward(layout, dtype):
    oracle.assert_half_precision_holds(tiny.wide_llama().cuda(), dtype, layout)


def test_gradients_with_shared_prompts_are_the_cpus():
    found = []
    for device in ("cpu", "cuda"):
        model, critic = tiny.llama().to(device), tiny.scalar("token").to(device)
        out = rollout.generate(model, PROMPTS, **OPTIONS)
        (rollout.score(model, out) * rollout.values(critic, out)).mean().backward()
        found.append([p.grad.cpu() for p in (*model.parameters(), *critic.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("optimizer", ["fused", "nadam"])
def test_an_optimizer_resumes(optimizer, tmp_path):
    assert_resumes(tmp_path, optimizer, torch.bfloat16, "cuda", fp32_copies=True)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mixtral"])
def test_the_modes_together_match_the_oracle(model_type, compile):
    model = tiny.hf(model_type, attention="eager", **SETTINGS.get(model_type, {})).cuda()
    options = OPTIONS | {"guidance_scale": 1.5}
    expected = rollout.generate(model, PROMPTS, **options).completions
    for draft in ("lookup", nearly(model)):
        out = rollout.generate(model, PROMPTS, compile=compile, draft=draft, **options)
        assert out.completions == expected
        oracle.assert_matches(model, PROMPTS, out)


def test_graphs_are_recorded_once_a_bucket_see_new_weights_and_are_freed(monkeypatch):
    model, recordings, record = tiny.llama().cuda(), [], torch.cuda.CUDAGraph.capture_end
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda x: recordings.append(record(x)))
    engine, options = rollout.Engine(model, compile=True), OPTIONS | {"stop_tokens": []}
    engine.generate(PROMPTS, **options)
    assert len(recordings) == 3  # for 9, 6 and 3 live rows
    tiny.randomize(model, seed=3)
    before, state = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
    with torch.compiler.set_stance("fail_on_recompile"):
        out = engine.generate(PROMPTS, **options).to("cpu")
    assert torch.cuda.memory_allocated() == before
    assert torch.equal(torch.cuda.get_rng_state(), state)
    oracle.assert_matches(model.cpu(), PROMPTS, out)


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION])
def test_a_compiled_step_runs_under_the_callers_kernel(backend):
    model = tiny.llama().cuda()
    with sdpa_kernel(backend):
        out = rollout.generate(model, PROMPTS, compile=True, **OPTIONS)
    oracle.assert_matches(model, PROMPTS, out)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", range(4))
def test_the_triton_kernel_equals_its_twin(case, dtype):
    from tests.kernels.interpreted import KERNEL_CASES, assert_kernel_equals_its_twin

    assert_kernel_equals_its_twin(*KERNEL_CASES[case][:-1], dtype, "cuda")


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "mixtral"])
def test_the_packed_layouts_graphs_match_the_oracle(model_type):
    model = tiny.hf(model_type, attention="eager", **SETTINGS.get(model_type, {})).cuda()
    expected = rollout.generate(model, PROMPTS, **OPTIONS).completions
    for more in ({}, {"max_batch_size": 5}, {"draft": nearly(model)}):
        out = rollout.generate(model, PROMPTS, layout="packed", compile=True, **more, **OPTIONS)
        assert out.completions == expected
        oracle.assert_matches(model, PROMPTS, out)


def test_a_packed_step_waits_for_the_device_once():
    engine = rollout.Engine(tiny.llama().cuda(), layout="packed", compile=True)
    stream = engine.stream(
        PROMPTS[:1], max_new_tokens=20, min_new_tokens=20, stop_tokens=[1], top_p=0.9
    )
    for _ in range(3):  # the graph is recorded
        next(stream)
    with warnings.catch_warnings(record=True) as syncs:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            steps = len(list(stream))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(x.message) for x in syncs) == steps


def test_the_noise_is_the_cpus():
    keys, positions = torch.tensor([-(2**63), 5, 2**62]), torch.tensor([0, 9, 4000])
    on_gpu = gumbel(keys.cuda(), positions.cuda(), 300)
    torch.testing.assert_close(on_gpu.cpu(), gumbel(keys, positions, 300))


def test_a_call_leaves_no_memory_behind(layout):
    engine = rollout.Engine(tiny.wide_llama().cuda(), layout=layout)
    engine.generate([[1]], max_new_tokens=2, top_p=0.9)  # cuBLAS keeps a workspace
    before = torch.cuda.memory_allocated()
    engine.generate(PROMPTS, top_p=0.9, **OPTIONS)
    assert torch.cuda.memory_allocated() == before
