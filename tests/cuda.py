"""The checks that need a GPU. ``python -m tests.cuda`` runs them with no library but torch and
transformers, and ``test_cuda`` runs them under pytest."""

import copy
import sys
import tempfile
import traceback
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rollout
from rollout.engine.noise import gumbel
from rollout.kernels.cuda import checks, flash
from rollout.kernels.device import Download
from tests import oracle, tiny
from tests.tiny import SETTINGS, nearly
from tests.trainer.updating import assert_resumes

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


@contextmanager
def counting_recordings():
    found, end = [], torch.cuda.CUDAGraph.capture_end
    with patch.object(torch.cuda.CUDAGraph, "capture_end", lambda graph: found.append(end(graph))):
        yield found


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
def the_modes_together_match_the_oracle_in_the_padded_layout(model_type, compile):
    model = tiny.hf(model_type, attention="eager", **SETTINGS.get(model_type, {})).cuda()
    options = OPTIONS | {"guidance_scale": 1.5}
    expected = rollout.generate(model, PROMPTS, **options).completions
    for draft in ("lookup", nearly(model)):
        engine = {"layout": "padded", "compile": compile, "draft": draft}
        out = rollout.generate(model, PROMPTS, **engine, **options)
        assert out.completions == expected
        oracle.assert_matches(model, PROMPTS, out)


@check(layout=LAYOUTS)
def graphs_are_recorded_once_a_bucket_see_new_weights_and_are_freed(layout):
    model = tiny.llama().cuda()
    engine = rollout.Engine(model, layout=layout, compile=layout == "padded")
    options = OPTIONS | {"stop_tokens": []}
    with counting_recordings() as recordings:
        engine.generate(PROMPTS, **options)
    assert len(recordings) == {"padded": 3, "packed": 2}[layout]  # for 9, 6 and 3 live rows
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
        out = rollout.generate(model, PROMPTS, layout="padded", compile=True, **OPTIONS)
    oracle.assert_matches(model, PROMPTS, out)


@check(dtype=[torch.float32, torch.bfloat16, torch.float16], case=range(4))
def the_attention_kernel_equals_its_twin(case, dtype):
    from tests.gpu import twins

    twins.assert_attention_equals_its_twin(*twins.ATTENTION_CASES[case][:-1], dtype, "cuda")


@check()
def the_samplers_kernels_equal_their_twins():
    from tests.gpu import twins

    twins.assert_top_p_keeps_what_a_sort_keeps("cuda")
    twins.assert_random_numbers_have_the_same_bits("cuda")


@check(dtype=[torch.float32, torch.bfloat16, torch.float16], d=[64, 128])
def every_kernel_passes_its_own_check(d, dtype):
    gpu = torch.device("cuda", torch.cuda.current_device())
    assert checks.attention_works(gpu, dtype, 32, 8, d, None)
    assert checks.rotation_works(gpu, dtype, 32, 8, d, True)
    assert checks.norm_works(gpu, dtype, 32 * d)
    assert checks.swiglu_works(gpu, dtype)
    assert checks.sampling_works(gpu, dtype)
    if dtype != torch.float32 and flash.is_offered(gpu):
        assert checks.flash_works(gpu, dtype, 32, 8, d)


@check(model_type=["llama", "qwen3", "gpt2", "gemma2", "mixtral"])
def the_default_path_matches_the_oracle_in_every_mode(model_type):
    model = tiny.hf(model_type, attention="eager", **SETTINGS.get(model_type, {}))
    options = OPTIONS | {"max_new_tokens": 80, "top_p": 0.95}
    expected = rollout.generate(model, PROMPTS, **options).completions
    model.cuda()
    for more in ({}, {"max_batch_size": 5}, {"max_cache_tokens": 200}, {"draft": nearly(model)}):
        with counting_recordings() as recordings:
            out = rollout.generate(model, PROMPTS, **more, **options)
        assert bool(recordings) == (model_type != "mixtral")
        assert out.completions == expected
        oracle.assert_matches(model, PROMPTS, out)


@check(model_type=["llama", "qwen3"], precision=["bf16", "autocast"])
def half_precision_gradients_are_as_close_to_fp32_as_the_models_own(model_type, precision):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
    exact = tiny.hf(model_type, **sizes, **SETTINGS.get(model_type, {})).bfloat16().float().cuda()
    out = rollout.generate(exact, PROMPTS, **OPTIONS)
    rows = [(PROMPTS[i // OPTIONS["n"]], ids) for i, ids in enumerate(out.completions)]

    def gradient(loss, is_half):
        model = copy.deepcopy(exact)
        if is_half and precision == "bf16":
            tiny.in_dtype(model, torch.bfloat16)
        with torch.autocast("cuda", torch.bfloat16, is_half and precision == "autocast"):
            value = loss(model)
        value.backward()
        return torch.cat([weight.grad.float().flatten() for weight in model.parameters()])

    def own_loss(model):
        return sum(oracle.logprobs(model, *row).sum() for row in rows)

    truth, own = gradient(own_loss, False), gradient(own_loss, True)
    ours = gradient(lambda model: rollout.score(model, out).sum(), True)
    assert (ours - truth).norm() < 1.5 * (own - truth).norm()


@check()
def a_step_waits_for_the_device_once():
    engine, waits, wait = rollout.Engine(tiny.llama().cuda()), [], Download.wait
    options = {"max_new_tokens": 80, "min_new_tokens": 80, "stop_tokens": [1], "top_p": 0.9}
    stream = engine.stream(PROMPTS[:1], **options)
    for _ in range(3):  # the graph is recorded
        next(stream)
    with patch.object(Download, "wait", lambda self: waits.append(1) or wait(self)):
        torch.cuda.set_sync_debug_mode("error")  # for any other wait
        try:
            steps = len(list(stream))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == steps


@check()
def shapes_that_were_not_warmed_up_compile_no_kernel():
    import triton

    engine, built = rollout.Engine(tiny.wide_llama().cuda().bfloat16()), []
    for n in (1, 300):  # with keys split, and without
        engine.generate(PROMPTS[:1], max_new_tokens=3, n=n)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **about: built.append(about["repr"])
        for count in (1, 2, 16, 33):
            engine.generate(tiny.prompts(*range(1, count + 1)), max_new_tokens=count + 1)
    assert built == []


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


def run_one(function):
    """A kernel that falls back on the plain path gives right results, and must fail here."""
    torch.manual_seed(0)
    with patch.object(checks, "warn_once") as warn:
        function()
    assert not warn.called, warn.call_args_list


def run(functions):
    """Returns how many failed."""
    failed = 0
    for name, each in functions.items():
        try:
            run_one(each)
            print(f"passed {name}", flush=True)
        except Exception:
            failed += 1
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
    print(f"{len(functions) - failed} CUDA checks passed, and {failed} failed")
    return failed


if __name__ == "__main__":
    sys.exit(bool(run(CHECKS)))
