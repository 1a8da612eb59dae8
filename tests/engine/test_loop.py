"""The loop as a whole, against the oracle."""

import random

import pytest
import torch

import rollout
from tests import oracle, tiny


@pytest.mark.parametrize("seed", range(30))
def test_both_layouts_match_the_oracle_on_random_requests(seed, small_prefill):
    rng = random.Random(seed)
    window = rng.choice([None, 3, 9])
    model = tiny.hf("mistral", sliding_window=window, vocab_size=12)
    stems = tiny.prompts(20, 20, vocab=12, seed=seed)
    prompts = [
        rng.choice(stems)[: rng.randint(1, 20)] + [rng.randrange(12)] * rng.choice([0, 0, 1, 5])
        for _ in range(rng.randint(1, 7))
    ]
    limits = [rng.randint(1, 14) for _ in prompts]
    n, stops = rng.randint(1, 4), rng.sample(range(12), rng.randint(0, 2))
    options = {"max_new_tokens": limits, "n": n, "stop_tokens": stops, "seed": seed}
    options |= {"temperature": rng.choice([0, 0.5, 1, 1.5]), "pad_id": rng.randrange(12)}
    tightest = max(len(p) + limit - 1 for p, limit in zip(prompts, limits, strict=True))
    unlimited = rollout.generate(model, prompts, **options)

    for layout in ("packed", "padded"):
        small_prefill(rng.choice([1, 3, 7, 512]))
        out = rollout.generate(
            model,
            prompts,
            layout=layout,
            max_batch_size=rng.choice([1, 2, 3, 5, None]),
            max_cache_tokens=rng.choice([tightest, tightest + 9, 3 * tightest, None]),
            **options,
        )
        oracle.assert_matches(model, prompts, out)
        assert out.completions == unlimited.completions
        for i, (ids, reason) in enumerate(zip(out.completions, out.finish_reasons, strict=True)):
            assert not set(ids[:-1]) & set(stops)
            assert reason == ("stop" if ids[-1] in stops else "length")
            assert len(ids) == limits[i // n] or (reason == "stop" and len(ids) < limits[i // n])
        assert out.stats.generated == out.lengths.sum()
        assert out.stats.prefilled + out.stats.reused == n * sum(map(len, prompts))


@pytest.mark.parametrize("model_type", ["llama", "gpt2"], ids=["rotary", "learned"])
def test_a_prompt_is_the_same_alone_and_beside_a_much_longer_one(model_type, layout):
    model, prompts = tiny.hf(model_type), tiny.prompts(3, 90)
    alone, beside = (
        rollout.generate(model, batch, max_new_tokens=10, temperature=0, layout=layout)
        for batch in (prompts[:1], prompts)
    )
    assert alone.completions[0] == beside.completions[0] == oracle.greedy(model, prompts[0], 10)
    oracle.assert_matches(model, prompts[:1], alone)
    oracle.assert_matches(model, prompts, beside)


def test_a_pad_id_that_is_also_the_stop_id_is_a_real_token(model, layout):
    prompts = [[7, 5, 7, 9, 7], [4]]
    out = rollout.generate(
        model,
        prompts,
        max_new_tokens=5,
        stop_tokens=[7],
        pad_id=7,
        layout=layout,
        logits_processors=[tiny.script([1, 7], [1, 2, 3, 7])],
    )
    assert out.attention_mask.int().tolist() == [[1] * 7 + [0] * 2, [0] * 4 + [1] * 5]
    assert out.response_mask.int().tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    oracle.assert_matches(model, prompts, out)
    assert rollout.score(model, out)[0, 1] < 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_fp32_as_the_models_own_forward(library, layout, dtype):
    oracle.assert_half_precision_holds(tiny.wide_llama(library), dtype, layout)


@pytest.mark.parametrize("max_batch_size", [1, 2, 4, 100])
def test_any_batch_size_gives_the_same_result(llama, layout, max_batch_size):
    prompts = tiny.prompts(9, 1, 30, 4)
    options = {"max_new_tokens": 20, "n": 3, "stop_tokens": range(8), "seed": 3, "pad_id": 50}
    whole = rollout.generate(llama, prompts, **options)
    out = rollout.generate(llama, prompts, layout=layout, max_batch_size=max_batch_size, **options)
    assert len(set(out.lengths.tolist())) > 3
    assert torch.equal(out.tokens, whole.tokens)
    assert torch.equal(out.attention_mask, whole.attention_mask)
    oracle.assert_matches(llama, prompts, out)


def test_a_rerun_is_bit_identical(library, layout):
    model, prompts = tiny.wide_llama(library), tiny.prompts(9, 30)
    a, b = (
        rollout.generate(model, prompts, max_new_tokens=20, n=3, seed=1, layout=layout)
        for _ in "ab"
    )
    assert torch.equal(a.tokens, b.tokens)
    assert torch.equal(a.logprobs, b.logprobs)


def test_the_context_cuts_a_completion(library, layout):
    model, prompts = tiny.llama(library, context=16), tiny.prompts(15, 10, 2)
    out = rollout.generate(model, prompts, max_new_tokens=8, layout=layout)
    assert out.lengths.tolist() == [1, 6, 8]
    assert out.finish_reasons == ["length"] * 3
    oracle.assert_matches(model, prompts, out)


def test_returned_logits_are_the_models_raw_ones(model, layout):
    prompts = tiny.prompts(6, 2)
    out = rollout.generate(
        model,
        prompts,
        max_new_tokens=[3, 5],
        n=2,
        temperature=0.5,
        top_k=3,
        return_logits=True,
        layout=layout,
        logits_processors=[lambda rows, logits: logits.mul_(2)],
    )
    for i, ids in enumerate(out.completions):
        expected = oracle.logits(model, prompts[i // 2] + ids[:-1])[-len(ids) :]
        torch.testing.assert_close(out.logits[i, : len(ids)], expected, atol=1e-4, rtol=0)
        assert not out.logits[i, len(ids) :].any()


def test_no_prompts_give_an_empty_result(model, layout):
    out = rollout.generate(model, [], max_new_tokens=4, n=2, layout=layout)
    assert len(out) == out.stats.generated == 0
    assert out.tokens.shape == out.logprobs.shape == rollout.score(model, out).shape == (0, 0)
    assert out.completions == out.finish_reasons == []


def test_the_progress_bar_counts_rows(llama, capsys):
    rollout.generate(llama, tiny.prompts(3, 4), max_new_tokens=2, n=3)
    assert capsys.readouterr().err == ""
    rollout.generate(llama, tiny.prompts(3, 4), max_new_tokens=2, n=3, progress=True)
    assert "6/6" in capsys.readouterr().err


def test_results_made_in_inference_mode_can_be_trained_on(model):
    with torch.inference_mode():
        out = rollout.generate(model, tiny.prompts(3, 5), max_new_tokens=4)
    (rollout.score(model, out) * out.logprobs).sum().backward()
    assert all(p.grad is not None for p in model.parameters())


def test_the_callers_autocast_applies(library, layout):
    model, prompts = tiny.wide_llama(library), tiny.prompts(12, 5)
    with torch.autocast("cpu", torch.bfloat16):
        out = rollout.generate(model, prompts, max_new_tokens=20, layout=layout)
    assert 1e-3 < oracle.worst_error(model, prompts, out) < 0.2
