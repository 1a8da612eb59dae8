"""The checks of ``python -m benchmarks.gpu``, by stage. On a GPU, pytest runs them too.

All but those that call CUDA itself also run on a CPU, which shows that a check is sound before it
costs a GPU's time. There, the stage ``kernels`` runs in Triton's interpreter.
"""

import copy
import gc
import os
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from unittest.mock import patch

if sys.argv[1:] == ["kernels", "cpu"]:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rollout
from rollout.engine.noise import gumbel
from rollout.kernels import cuda
from rollout.kernels.cuda import checks, flash
from rollout.kernels.device import Download
from rollout.scoring.score import replayed_scores
from tests import oracle, tiny
from tests.engine.replies import OFTEN, reply_of
from tests.tiny import SETTINGS, nearly

PROMPTS = tiny.prompts(13, 2, 40)
OPTIONS = {"max_new_tokens": [30, 20, 4], "n": 3, "stop_tokens": [1, 2], "seed": 0}
LAYOUTS = ["packed", "padded"]
CHECKS = defaultdict(dict)  # by stage and by name. Each takes a device
ON_A_CPU = set()  # the first case of each check that can run there


def check(stage, *, needs_cuda=False, **choices):
    def add(function):
        for index, values in enumerate(product(*choices.values())):
            name = "-".join([function.__name__, *map(str, values)])
            CHECKS[stage][name] = partial(function, **dict(zip(choices, values, strict=True)))
            if not (needs_cuda or index):
                ON_A_CPU.add(name)

    return add


@contextmanager
def counting_recordings():
    found, end = [], torch.cuda.CUDAGraph.capture_end
    with patch.object(torch.cuda.CUDAGraph, "capture_end", lambda graph: found.append(end(graph))):
        yield found


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def hf(model_type, **sizes):
    """With eager attention, as some versions' SDPA drops Gemma 2's soft cap."""
    return tiny.hf(model_type, attention="eager", **SETTINGS.get(model_type, {}) | sizes)


def from_torchtune(lora):
    import_module("torchtune")  # without it the check fails, and is not skipped
    return tiny.tune("llama3_2", lora=lora)


def with_peft(model):
    import_module("peft")
    return tiny.with_peft_lora(model)


MODELS = {
    **{name: partial(hf, name) for name in ("qwen3", "llama", "gpt2", "gemma2", "qwen3_moe")},
    "peft": lambda: with_peft(hf("qwen2")),
    "torchtune": partial(from_torchtune, lora=False),
    "torchtune_lora": partial(from_torchtune, lora=True),
}


@check("kernels", dtype=[torch.float16, torch.bfloat16, torch.float32], d=[64, 128])
def every_kernel_passes_its_own_check(device, d, dtype):
    gpu = torch.empty(0, device=device).device
    h, kv = (32, 8) if device == "cuda" else (4, 1)
    assert checks.attention_works(gpu, dtype, h, kv, d, None)
    assert checks.rotation_works(gpu, dtype, h, kv, d, True)
    assert checks.norm_works(gpu, dtype, h * d, dtype)
    assert checks.norm_works(gpu, torch.float32, h * d, dtype)
    assert checks.swiglu_works(gpu, dtype)
    assert checks.sampling_works(gpu, dtype)
    if device == "cuda" and dtype != torch.float32:
        assert checks.fp32_product_works(gpu, dtype)
        assert not flash.is_offered(gpu) or checks.flash_works(gpu, dtype, h, kv, d)


@check("kernels", dtype=[torch.float32, torch.bfloat16], case=range(4))
def the_attention_kernel_equals_its_twin_split_and_unsplit(device, case, dtype):
    from tests.gpu import twins

    twins.assert_attention_equals_its_twin(*twins.ATTENTION_CASES[case][:-1], dtype, device)


@check("kernels")
def the_samplers_kernels_equal_their_twins(device):
    from tests.gpu import twins

    twins.assert_top_p_keeps_what_a_sort_keeps(device)
    twins.assert_random_numbers_have_the_same_bits(device)


@check("kernels", needs_cuda=True)
def the_noise_is_the_cpus(device):
    keys, positions = torch.tensor([-(2**63), 5, 2**62]), torch.tensor([0, 9, 4000])
    on_gpu = gumbel(keys.cuda(), positions.cuda(), 300)
    torch.testing.assert_close(on_gpu.cpu(), gumbel(keys, positions, 300))


@check("generation", name=MODELS)
def the_default_path_matches_the_oracle_and_the_cpus_tokens(device, name):
    model, options = MODELS[name](), OPTIONS | {"max_new_tokens": 80, "top_p": 0.95}
    expected = rollout.generate(model, PROMPTS, **options).completions
    model.to(device)
    for more in ({}, {"max_batch_size": 5}, {"max_cache_tokens": 200}, {"draft": nearly(model)}):
        with counting_recordings() as recordings:
            out = rollout.generate(model, PROMPTS, **more, **options)
        assert recordings or device == "cpu"
        assert (out.tokens.device.type, out.completions) == (device, expected)
        oracle.assert_matches(model, PROMPTS, out)
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)


@check("generation")
def a_large_batch_with_replies_and_a_padded_vocabulary_matches_the_oracle(device):
    """Its keys are not split, it is sampled in two chunks, and its prefill is replayed."""
    model, prompts = hf("qwen3", vocab_size=300).to(device), tiny.prompts(*range(1, 41))
    options = {"max_new_tokens": 12, "n": 9, "stop_tokens": OFTEN, "environment": reply_of}
    engine = rollout.Engine(model, tokenizer=tiny.byte_tokenizer(), max_batch_size=300)
    out = engine.generate(prompts, min_new_tokens=2, seed=0, **options)
    assert out.lengths.sum() > out.response_mask.sum()
    assert out.responses.max() < tiny.BYTE_VOCAB
    oracle.assert_matches(model, prompts, out)


@check("generation", sampling=[{"top_k": 9}, {"top_p": 0.999}])
def both_replays_give_the_logprobs_that_were_sampled_from(device, sampling):
    model, keep = hf("qwen3_moe").to(device), {"keep_routing": True, "keep_sampling_mask": True}
    out = rollout.generate(model, PROMPTS, max_batch_size=5, **keep, **sampling, **OPTIONS)
    scores = replayed_scores(model, out)
    torch.testing.assert_close(scores.logprobs, out.sampling_logprobs, atol=2e-4, rtol=0)
    assert not scores.rerouted.any()


@check("generation")
def one_session_goes_on_after_another_has_freed_its_graphs(device):
    model = tiny.wide_llama().to(device)
    engine = rollout.Engine(model, max_cache_tokens=4096)
    with engine.session() as session:
        session.add(PROMPTS, max_new_tokens=40, seed=0)
        while session.unfinished:
            for _ in range(8):
                session.step()
            oracle.assert_matches(model, PROMPTS, engine.generate(PROMPTS, max_new_tokens=6))
            torch.cuda.empty_cache()  # a graph that points into freed memory now fails
        oracle.assert_matches(model, PROMPTS, session.take())


@check("generation", name=["peft", "qwen3", "qwen3_moe"], precision=["bf16", "autocast"])
def half_precision_logprobs_are_as_close_to_fp32_as_the_models_own(device, name, precision):
    exact = tiny.in_dtype(tiny.in_dtype(MODELS[name](), torch.bfloat16), torch.float32).to(device)
    half = copy.deepcopy(exact)
    for key, weight in half.named_parameters():
        if precision == "bf16" and "lora_" not in key:  # peft keeps its adapters in fp32
            weight.data = weight.data.bfloat16()
    with torch.no_grad():
        with torch.autocast(device, torch.bfloat16, precision == "autocast"):
            out = rollout.generate(half, PROMPTS, max_new_tokens=64, n=8, seed=0)
            rows = [(PROMPTS[i // 8], ids) for i, ids in enumerate(out.completions)]
            own = torch.stack([oracle.logprobs(half, *row) for row in rows])
        truth = torch.stack([oracle.logprobs(exact, *row) for row in rows])
    # The median, as rounding now and then sends a token to another expert.
    assert (out.logprobs - truth).abs().median() < 1.15 * (own - truth).abs().median()


@check("generation", dtype=[torch.bfloat16, torch.float16], layout=LAYOUTS)
def half_precision_holds_in_each_layout(device, layout, dtype):
    oracle.assert_half_precision_holds(tiny.wide_llama().to(device), dtype, layout)


@check("generation", needs_cuda=True, name=["qwen3", "qwen3_moe"])
def a_replayed_step_waits_for_the_device_once(device, name):
    model, waits, wait = tiny.in_dtype(MODELS[name](), torch.bfloat16).cuda(), [], Download.wait
    options = {"max_new_tokens": 80, "min_new_tokens": 80, "stop_tokens": [1], "top_p": 0.9}
    stream = rollout.Engine(model).stream(PROMPTS[:1], **options)
    with counting_recordings() as recordings:
        for _ in range(6):
            next(stream)
    if name == "qwen3_moe" and torch.cuda.get_device_capability()[0] not in (9, 10):
        return  # there, torch's grouped product waits for the device
    assert len(recordings) == 2  # the forward and the sampling
    with patch.object(Download, "wait", lambda self: waits.append(1) or wait(self)):
        torch.cuda.set_sync_debug_mode("error")  # for any other wait
        try:
            steps = len(list(stream))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == steps


@check("generation", needs_cuda=True)
def shapes_that_were_not_warmed_up_compile_no_kernel(device):
    import triton

    engine, built = rollout.Engine(tiny.wide_llama().cuda().bfloat16()), []
    for prompts, n in (([[1]], 1), (tiny.prompts(*[100] * 6), 90)):  # with keys split, and without
        engine.generate(prompts, max_new_tokens=3, n=n)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda **about: built.append(about["repr"])
        for count in (1, 2, 16, 33):
            engine.generate(tiny.prompts(*range(1, count + 1)), max_new_tokens=count + 1)
    assert built == []


@check("generation", needs_cuda=True, layout=LAYOUTS)
def a_call_leaves_no_memory_behind(device, layout):
    engine = rollout.Engine(tiny.wide_llama().cuda(), layout=layout)
    engine.generate(PROMPTS, top_p=0.9, **OPTIONS)  # cuBLAS keeps a workspace
    before = allocated()
    engine.generate(PROMPTS, top_p=0.9, **OPTIONS)
    assert allocated() <= before


@check("gradients", precision=["bf16", "autocast"], model_type=["llama", "qwen3"])
def half_precision_gradients_are_as_close_to_fp32_as_the_models_own(device, model_type, precision):
    """Some rows are longer than one of flash attention's blocks of 128 queries."""
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
    exact = hf(model_type, max_position_embeddings=512, **sizes).bfloat16().float().to(device)
    prompts = tiny.prompts(13, 2, 300)
    out = rollout.generate(exact, prompts, max_new_tokens=[150, 20, 4], n=2, seed=0)
    rows = [(prompts[i // 2], ids) for i, ids in enumerate(out.completions)]

    def gradient(loss, is_half):
        model = copy.deepcopy(exact)
        if is_half and precision == "bf16":
            tiny.in_dtype(model, torch.bfloat16)
        with torch.autocast(device, torch.bfloat16, is_half and precision == "autocast"):
            value = loss(model)
        value.backward()
        return torch.cat([weight.grad.float().flatten() for weight in model.parameters()])

    def own_loss(model):
        return sum(oracle.logprobs(model, *row).sum() for row in rows)

    truth, own = gradient(own_loss, False), gradient(own_loss, True)
    ours = gradient(lambda model: rollout.score(model, out).sum(), True)
    assert (ours - truth).norm() < 1.5 * (own - truth).norm()


@check("gradients")
def gradients_with_shared_prompts_are_the_cpus(device):
    found = []
    for each in ("cpu", device):
        model, critic = tiny.llama().to(each), tiny.scalar("token").to(each)
        out = rollout.generate(model, PROMPTS, **OPTIONS)
        (rollout.score(model, out) * rollout.values(critic, out)).mean().backward()
        found.append([p.grad.cpu() for p in (*model.parameters(), *critic.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@check("gradients", name=["llama", "peft"])
def a_step_under_fsdp_has_the_plain_models_logprobs_and_gradients(device, name):
    from benchmarks.gpu.recipes import one_rank
    from rollout.distributed import fsdp
    from rollout.models.stages import layers_of

    plain, model = MODELS[name]().to(device), MODELS[name]().to(device)
    with tempfile.TemporaryDirectory() as folder, one_rank(device, Path(folder)) as ranks:
        fsdp.shard([*layers_of(model), model], model.device, ranks)
        out = rollout.generate(model, PROMPTS, **OPTIONS)
        oracle.assert_matches(plain, PROMPTS, out)
        rollout.score(model, out).sum().backward()
        rows = [(PROMPTS[i // OPTIONS["n"]], ids) for i, ids in enumerate(out.completions)]
        sum(oracle.logprobs(plain, *row).sum() for row in rows).backward()
        oracle.assert_same_gradients(model, plain, tolerance=1e-4)


@check("gradients", optimizer=["fused", "nadam"])
def an_optimizer_resumes(device, optimizer):
    from tests.trainer.updating import assert_resumes

    with tempfile.TemporaryDirectory() as folder:
        assert_resumes(Path(folder), optimizer, torch.bfloat16, device, fp32_copies=True)


@check("modes", compile=[False, True], model_type=["gemma2", "mixtral"])
def the_modes_together_match_the_oracle_in_the_padded_layout(device, model_type, compile):
    model, options = hf(model_type).to(device), OPTIONS | {"guidance_scale": 1.5}
    expected = rollout.generate(model, PROMPTS, **options).completions
    for draft in ("lookup", nearly(model)):
        engine = {"layout": "padded", "compile": compile, "draft": draft}
        out = rollout.generate(model, PROMPTS, **engine, **options)
        assert out.completions == expected
        oracle.assert_matches(model, PROMPTS, out)


@check("modes", needs_cuda=True, layout=LAYOUTS)
def graphs_see_new_weights_and_leave_the_generator_alone(device, layout):
    model = tiny.llama().cuda()
    engine = rollout.Engine(model, layout=layout, compile=layout == "padded")
    options = OPTIONS | {"stop_tokens": []}
    with counting_recordings() as recordings:
        engine.generate(PROMPTS, **options)
    assert 2 <= len(recordings) <= 4  # for 9, 6 and 3 live rows
    tiny.randomize(model, seed=3)
    before, state = allocated(), torch.cuda.get_rng_state()
    with torch.compiler.set_stance("fail_on_recompile"):
        out = engine.generate(PROMPTS, **options).to("cpu")
    assert allocated() <= before
    assert torch.equal(torch.cuda.get_rng_state(), state)
    oracle.assert_matches(model.cpu(), PROMPTS, out)


@check("modes", needs_cuda=True, backend=[SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION])
def a_compiled_step_runs_under_the_callers_kernel(device, backend):
    model = tiny.llama().cuda()
    with sdpa_kernel(backend):
        out = rollout.generate(model, PROMPTS, layout="padded", compile=True, **OPTIONS)
    oracle.assert_matches(model, PROMPTS, out)


def run_one(function, device):
    """A kernel that falls back on the plain path gives right results, and must fail here."""
    torch.manual_seed(0)
    with patch.object(checks, "warn_once") as warn:
        function(device)
    assert not warn.called, warn.call_args_list


def run(functions, device):
    """Returns how many failed."""
    failed = 0
    for name, each in functions.items():
        start = time.perf_counter()
        try:
            run_one(each, device)
            print(f"passed {name} in {time.perf_counter() - start:.1f} s", flush=True)
        except Exception:
            failed += 1
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
    print(f"{len(functions) - failed} checks passed on {device}, and {failed} failed")
    return failed


if __name__ == "__main__":
    stage, device = sys.argv[1:]
    if stage == "kernels":
        cuda.DEVICE_TYPE = device
    chosen = {name: x for name, x in CHECKS[stage].items() if device == "cuda" or name in ON_A_CPU}
    sys.exit(bool(run(chosen, device)))
