"""The checks that need a GPU. ``python -m tests.cuda`` runs them with no library but torch and
transformers, and ``test_cuda`` runs them under pytest."""

import sys
import tempfile
import traceback
import warnings
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rollout
from rollout.engine.noise import gumbel
from tests import oracle, tiny
from tests.tiny import SETTINGS, nearly
from tests.train.updating import assert_resumes

PROMPTS = tiny.prompts(13, 2, 40)
OPTIONS = {"max_new_tokens": [30, 20, 4], "n": 3, "stop_tokens": [1, 2], "seed": 0}
LAYOUTS = ["packed", "padded"]
CHECKS = {}


def check(**choices):
    def add(function):
        for values in product(*choices.values()):
            name = "-".join([function.__name__, *map(str, values)])
            CHECKS[name] = partial(function, **dict(zip(choices, values, strict=True)))

    return add


@check(model_type=["llama", "gpt2", "gemma2", "mixtral"], layout=LAYOUTS)
def logprobs_match_the_oracle_and_tokens_match_the_cpus(model_type, layout):
    model = tiny.hf(model_type, **SETTINGS.get(model_type, {}))
    on_cpu = rollout.generate(model, PROMPTS, **OPTIONS)
    out = rollout.generate(model.cuda(), PROMPTS, layout=layout, max_batch_size=5, **OPTIONS)
    assert out.tokens.is_cuda
    assert out.completions == on_cpu.completions
    oracle.assert_matches(model, PROMPTS, out)
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)


@check(dtype=[torch.bfloat16, torch.float16], layout=LAYOUTS)
def half_precision_is_as_close_to_fp32_as_the_models_own_forward(layout, dtype):
    oracle.assert_half_precision_holds(tiny.wide_llama().cuda(), dtype, layout)


@check()
def gradients_with_shared_prompts_are_the_cpus():
    found = []
    for device in ("cpu", "cuda"):
        model, critic = tiny.llama().to(device), tiny.scalar("token").to(device)
        out = rollout.generate(model, PROMPTS, **OPTIONS)
        (rollout.score(model, out) * rollout.values(critic, out)).mean().backward()
        found.append([p.grad.cpu() for p in (*model.parameters(), *critic.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@check(optimizer=["fused", "nadam"])
def an_optimizer_resumes(optimizer):
    with tempfile.TemporaryDirectory() as folder:
        assert_resumes(Path(folder), optimizer, torch.bfloat16, "cuda", fp32_copies=True)


@check(compile=[False, True], model_type=["llama", "gemma2", "mixtral"])
def the_modes_together_match_the_oracle(model_type, compile):
    model = tiny.hf(model_type, attention="eager", **SETTINGS.get(model_type, {})).cuda()
    options = OPTIONS | {"guidance_scale": 1.5}
    expected = rollout.generate(model, PROMPTS, **options).completions
    for draft in ("lookup", nearly(model)):
        out = rollout.generate(model, PROMPTS, compile=compile, draft=draft, **options)
        assert out.completions == expected
        oracle.assert_matches(model, PROMPTS, out)


@check()
def graphs_are_recorded_once_a_bucket_see_new_weights_and_are_freed():
    model, recordings, record = tiny.llama().cuda(), [], torch.cuda.CUDAGraph.capture_end
    engine, options = rollout.Engine(model, compile=True), OPTIONS | {"stop_tokens": []}
    with patch.object(torch.cuda.CUDAGraph, "capture_end", lambda x: recordings.append(record(x))):
        engine.generate(PROMPTS, **options)
    assert len(recordings) == 3  # for 9, 6 and 3 live rows
    tiny.randomize(model, seed=3)
    before, state = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
    with torch.compiler.set_stance("fail_on_recompile"):
        out = engine.generate(PROMPTS, **options).to("cpu")
    assert torch.cuda.memory_allocated() == before
    assert torch.equal(torch.cuda.get_rng_state(), state)
    oracle.assert_matches(model.cpu(), PROMPTS, out)


@check(backend=[SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION])
def a_compiled_step_runs_under_the_callers_kernel(backend):
    model = tiny.llama().cuda()
    with sdpa_kernel(backend):
        out = rollout.generate(model, PROMPTS, compile=True, **OPTIONS)
    oracle.assert_matches(model, PROMPTS, out)


@check(dtype=[torch.float32, torch.bfloat16, torch.float16], case=range(4))
def the_triton_kernel_equals_its_twin(case, dtype):
    from tests.kernels.triton_twin import KERNEL_CASES, assert_kernel_equals_its_twin

    assert_kernel_equals_its_twin(*KERNEL_CASES[case][:-1], dtype, "cuda")


@check(model_type=["llama", "gpt2", "gemma2", "mixtral"])
def the_packed_layouts_graphs_match_the_oracle(model_type):
    model = tiny.hf(model_type, attention="eager", **SETTINGS.get(model_type, {})).cuda()
    expected = rollout.generate(model, PROMPTS, **OPTIONS).completions
    for more in ({}, {"max_batch_size": 5}, {"draft": nearly(model)}):
        out = rollout.generate(model, PROMPTS, layout="packed", compile=True, **more, **OPTIONS)
        assert out.completions == expected
        oracle.assert_matches(model, PROMPTS, out)


@check()
def a_packed_step_waits_for_the_device_once():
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


@check()
def the_noise_is_the_cpus():
    keys, positions = torch.tensor([-(2**63), 5, 2**62]), torch.tensor([0, 9, 4000])
    on_gpu = gumbel(keys.cuda(), positions.cuda(), 300)
    torch.testing.assert_close(on_gpu.cpu(), gumbel(keys, positions, 300))


@check(layout=LAYOUTS)
def a_call_leaves_no_memory_behind(layout):
    engine = rollout.Engine(tiny.wide_llama().cuda(), layout=layout)
    engine.generate([[1]], max_new_tokens=2, top_p=0.9)  # cuBLAS keeps a workspace
    before = torch.cuda.memory_allocated()
    engine.generate(PROMPTS, top_p=0.9, **OPTIONS)
    assert torch.cuda.memory_allocated() == before


def run(checks):
    """Returns how many failed."""
    failed = 0
    for name, each in checks.items():
        torch.manual_seed(0)
        try:
            each()
            print(f"passed {name}", flush=True)
        except Exception:
            failed += 1
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
    print(f"{len(checks) - failed} CUDA checks passed, and {failed} failed")
    return failed


if __name__ == "__main__":
    sys.exit(bool(run(CHECKS)))
