"""These need a GPU, and no library but torch and transformers."""

import pytest
import torch

import rollout
from rollout.noise import gumbel
from tests import oracle, tiny
from tests.models.test_transformers import SETTINGS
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
