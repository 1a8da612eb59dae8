import random
from statistics import fmean

import pytest
import torch

import rollout
from rollout.scoring.likelihood import likelihoods
from tests import oracle, tiny
from tests.models.wrapping import checkpointed, layers
from tests.scoring.gradients import (
    assert_same_with_gradients,
    gradients,
    grouped,
    padded_logprobs,
)

pytest.importorskip("numba")
MODELS = {
    "llama": lambda: tiny.hf("llama", attention_bias=True, mlp_bias=True, intermediate_size=801),
    "mistral": lambda: tiny.hf("mistral", sliding_window=7, tie_word_embeddings=True),
    "qwen3": lambda: tiny.hf("qwen3", **tiny.SETTINGS["qwen3"]),
    "qwen2 with lora": lambda: tiny.with_peft_lora(tiny.hf("qwen2", **tiny.SETTINGS["qwen2"])),
    "lora on the head": lambda: tiny.with_peft_lora(
        tiny.llama(), target_modules=["k_proj", "lm_head"]
    ),
    "torchtune mistral": lambda: tiny.tune("mistral"),
    "torchtune qwen2": lambda: tiny.tune("qwen2"),
    "torchtune llama with lora": lambda: tiny.tune("llama3_2", lora=True),
}
DTYPES = [torch.float32, torch.bfloat16]


def score(model, out):
    return rollout.score(model, out, batch_invariant=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MODELS)
def test_a_logprob_has_the_same_bits_in_any_batch_and_in_score(
    name, dtype, small_prefill, monkeypatch
):
    model, rng = tiny.in_dtype(MODELS[name](), dtype), random.Random(name)
    start = tiny.prompts(37, seed=1)[0]
    prompts = [start + end for end in tiny.prompts(1, 9, 30)] + tiny.prompts(1, 20, 64, seed=2)

    def generate(chosen, **budgets):
        seeds, asked = list(chosen), [prompts[i] for i in chosen]
        options = {"max_new_tokens": 9, "n": 2, "temperature": 0.7, "seed": seeds}
        return rollout.generate(model, asked, batch_invariant=True, **options, **budgets)

    whole = generate(range(len(prompts)))
    assert torch.equal(score(model, whole), whole.logprobs)
    for _ in range(3):
        chosen = rng.sample(range(len(prompts)), rng.randint(1, 5))
        monkeypatch.setattr(
            "rollout.scoring.head.LOGITS_PER_CHUNK", rng.randint(3, 20) * tiny.VOCAB
        )
        small_prefill(rng.choice([5, 33, 512]))
        part = generate(
            chosen,
            max_batch_size=rng.randint(1, 7),
            max_cache_tokens=rng.choice([96, 150, None]),
            draft=rng.choice([None, "lookup", model]),
        )
        rows = [2 * index + sample for index in chosen for sample in range(2)]
        assert part.completions == whole[rows].completions
        assert torch.equal(part.logprobs, whole.logprobs[rows])
        with torch.set_grad_enabled(rng.random() < 0.5):
            logprobs, entropy = rollout.score(
                model, part[1:], batch_invariant=True, return_entropy=True
            )
        assert torch.equal(logprobs, part.logprobs[1:])
        assert torch.equal(entropy, part.entropy[1:])


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_and_gradients_are_the_models_own(name, monkeypatch):
    monkeypatch.setattr("rollout.scoring.head.LOGITS_PER_CHUNK", 20 * tiny.VOCAB)
    model, prompts = MODELS[name](), tiny.prompts(13, 2, 40)
    out = rollout.generate(model, prompts, max_new_tokens=12, n=2, batch_invariant=True)
    oracle.assert_matches(model, prompts, out)
    out = grouped(model, temperature=0.7)
    assert_same_with_gradients(model, score(model, out), padded_logprobs(model, out))


@pytest.mark.parametrize("name", ["llama", "torchtune llama with lora"])
def test_bf16_gradients_are_as_close_to_fp32_as_the_models_own(name):
    half = tiny.in_dtype(MODELS[name](), torch.bfloat16)
    exact = tiny.in_dtype(tiny.in_dtype(MODELS[name](), torch.bfloat16), torch.float32)
    ratios = []
    for seed in range(8):  # both errors are rounding noise, and one batch's ratio varies by 30%
        prompts = tiny.prompts(13, 2, 30, seed=seed)
        out = rollout.generate(exact, prompts, max_new_tokens=9, n=3, seed=seed)
        truth, ours, own = (
            torch.cat([x.flatten() for x in gradients(model, read(model, out).sum())])
            for model, read in ((exact, padded_logprobs), (half, score), (half, padded_logprobs))
        )
        ratios.append(float((ours - truth).norm() / (own - truth).norm()))
    assert fmean(ratios) < 1


def test_checkpointed_layers_run_again_and_give_the_same_bits(model, monkeypatch):
    from rollout.kernels.cpu import invariant

    out, calls, real = grouped(model, batch_invariant=True), [], invariant._differentiable_layer
    expected = gradients(model, score(model, out).sum())
    monkeypatch.setattr(
        invariant, "_differentiable_layer", lambda *a, **k: calls.append(1) or real(*a, **k)
    )
    model = checkpointed(model)
    logprobs = score(model, out)
    assert torch.equal(logprobs, out.logprobs)
    torch.testing.assert_close(gradients(model, logprobs.sum()), expected)
    assert len(calls) == 2 * 2  # passes and layers


def test_neither_threads_nor_autocast_change_a_bit(model):
    out, threads = grouped(model, batch_invariant=True), torch.get_num_threads()
    torch.set_num_threads(2 if threads == 1 else 1)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(grouped(model, batch_invariant=True).logprobs, out.logprobs)
            assert torch.equal(score(model, out), out.logprobs)
    finally:
        torch.set_num_threads(threads)


def test_a_likelihood_is_the_same_beside_any_other_requests(model):
    pairs = list(zip(tiny.prompts(30, 2, 11), tiny.prompts(1, 3, 9, seed=1), strict=True))
    for index, *result in likelihoods(model, pairs, batch_invariant=True):
        assert list(likelihoods(model, [pairs[index]], batch_invariant=True)) == [(0, *result)]


def with_a_hook():
    model = tiny.llama()
    layers(model)[1].mlp.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny.hf("gpt2"), "covers Llama.*GPT2LMHeadModel"),
        (lambda: tiny.hf("mixtral"), "covers Llama.*MixtralDecoderLayer"),
        (lambda: tiny.tune("gemma"), "covers Llama.*TransformerDecoder"),
        (lambda: tiny.llama().half(), "needs weights in fp32 or bf16.*float16"),
        (lambda: tiny.tune("llama3_2", lora=True, use_dora=True), ".*layer 0.*DoRALinear"),
        (with_a_hook, "cannot run the hook.*layer 1"),
    ],
)
def test_other_models_are_refused_by_name(make, message):
    model, out = make(), rollout.generate(tiny.llama(), [[1]], max_new_tokens=1)
    with pytest.raises(ValueError, match=f"batch_invariant {message}"):
        rollout.Engine(model, batch_invariant=True)
    with pytest.raises(ValueError, match=f"batch_invariant {message}"):
        score(model, out)


@pytest.mark.parametrize(("name", "value"), [("layout", "padded"), ("compile", True)])
def test_other_modes_are_refused(llama, name, value):
    with pytest.raises(ValueError, match=f"batch_invariant cannot be used with {name}"):
        rollout.Engine(llama, batch_invariant=True, **{name: value})


def test_a_gpu_is_refused(llama, monkeypatch):
    monkeypatch.setattr("rollout.kernels.cuda.is_gpu", lambda device: True)
    with pytest.raises(ValueError, match="batch_invariant runs only on a CPU"):
        rollout.Engine(llama, batch_invariant=True)


def test_guidance_over_a_large_vocabulary_has_the_same_bits_alone():
    """torch shares the sum of a single long row among its threads."""
    model, prompts = tiny.llama(vocab=50_000), tiny.prompts(9, 4, 13)
    options = {"max_new_tokens": 24, "guidance_scale": 1.5, "batch_invariant": True}
    alone = rollout.generate(model, prompts[:1], seed=[1], **options)
    together = rollout.generate(model, prompts, seed=[1, 2, 3], **options)
    assert torch.equal(alone.sampling_logprobs[0], together.sampling_logprobs[0])
