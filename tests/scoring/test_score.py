import pytest
import torch

import rollout
from rollout.algorithms.ppo import PPO, PPOOptions, value_head
from rollout.kernels.cpu import linear
from tests import oracle, tiny
from tests.models.wrapping import checkpointed, layers
from tests.scoring.gradients import (
    assert_same_with_gradients,
    gradients,
    grouped,
    padded_logprobs,
)
from tests.tiny import SETTINGS

PROMPTS = tiny.prompts(9, 2, 5)


def generate(model):
    return rollout.generate(model, PROMPTS, max_new_tokens=[3, 8, 5], temperature=0.7, seed=0)


@pytest.mark.parametrize("hold", [lambda model: model, checkpointed], ids=["plain", "checkpointed"])
def test_values_and_gradients_are_the_oracles(library, hold, monkeypatch):
    monkeypatch.setattr("rollout.scoring.head.LOGITS_PER_CHUNK", 3 * tiny.VOCAB)
    model, plain = hold(tiny.llama(library)), tiny.llama(library)
    out = generate(model)
    logprobs, entropy = rollout.score(model, out, return_entropy=True)
    torch.testing.assert_close(logprobs, out.logprobs, atol=2e-4, rtol=0)
    torch.testing.assert_close(entropy, out.entropy, atol=2e-4, rtol=0)
    assert not logprobs[~out.response_mask].any()

    expected = 0
    for prompt, ids in zip(PROMPTS, out.completions, strict=True):
        scores = oracle.distributions(plain, prompt, ids, 0.7)
        expected += scores[range(len(ids)), ids].sum() - 0.3 * (scores.exp() * scores).sum()
    torch.testing.assert_close(
        gradients(model, (logprobs + 0.3 * entropy).sum()),
        gradients(plain, expected),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(("hold", "runs"), [(lambda model: model, 1), (checkpointed, 2)])
def test_activation_checkpointing_recomputes_in_the_backward_pass(model, hold, runs):
    out, calls = generate(model), []
    layers(model)[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    rollout.score(hold(model), out).sum().backward()
    assert len(calls) == runs


def test_autocast_applies_in_both_passes(model):
    out = generate(model)
    with torch.autocast("cpu", torch.bfloat16):
        logprobs = rollout.score(model, out)
    logprobs.sum().backward()
    assert logprobs.dtype == torch.float32
    assert 1e-3 < (logprobs - out.logprobs).abs().max() < 0.3
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_a_minibatch_scores_as_its_rows_do_in_the_whole(model):
    out = generate(model)
    torch.testing.assert_close(
        rollout.score(model, out[[2, 0]]), out.logprobs[[2, 0]], atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"vocab": 20}, "row 0 holds the id"), ({"context": 10}, "row 0 is long")],
)
def test_rollouts_that_do_not_fit_the_model_are_refused(llama, settings, message):
    with pytest.raises(ValueError, match=message):
        rollout.score(tiny.llama(**settings), generate(llama))


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_full_context_gives_the_logprob_of_one_more_token(model_type):
    model = tiny.hf(model_type, max_position_embeddings=12, output_router_logits=True)
    (prompt,) = tiny.prompts(12)
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[2]
    found = rollout.score(model, rollout.Rollouts.from_tokens([prompt], [[2]]))
    torch.testing.assert_close(found[0, 0], expected, atol=2e-5, rtol=0)


def assert_scores_as_padded(model):
    out = grouped(model, temperature=0.7)
    assert_same_with_gradients(model, rollout.score(model, out), padded_logprobs(model, out))


@pytest.mark.parametrize(("block", "mask"), [(96, 256), (7, 256), (1, 3)])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "mistral", "mixtral"])
def test_shared_prefixes_give_the_padded_forwards_gradients(model_type, block, mask, monkeypatch):
    monkeypatch.setattr("rollout.scoring.packing.QUERIES_PER_CALL", block)
    monkeypatch.setattr("rollout.scoring.packing.QUERIES_PER_MASK", mask)
    assert_scores_as_padded(tiny.hf(model_type, attention="eager", **SETTINGS.get(model_type, {})))


WIDE = {
    "transformers": tiny.wide_llama,
    "torchtune": lambda: tiny.wide_llama("torchtune"),
    "biases": lambda: tiny.hf("qwen2", hidden_size=192, intermediate_size=200),
    "gpt2": lambda: tiny.hf("gpt2", hidden_size=192),
    "lora": lambda: tiny.tune("qwen2", lora=True, embed_dim=192, intermediate_dim=200),
    "dora": lambda: tiny.tune("llama3_2", lora=True, use_dora=True, embed_dim=192),
}


@pytest.mark.parametrize("kind", WIDE)
def test_tuned_products_run_in_the_backward_pass_with_the_same_gradients(kind, monkeypatch):
    model, calls, product = WIDE[kind](), [], linear.onednn_linear
    out = grouped(model)
    monkeypatch.setattr(linear, "choose_library", lambda _: "onednn")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(linear, "onednn_linear", lambda *args: calls.append(1) or product(*args))
    logprobs = rollout.score(model, out)
    forward = len(calls)
    assert_same_with_gradients(model, logprobs, padded_logprobs(model, out))
    assert len(calls) > 2 * forward > 0


def test_bf16_gradients_are_as_close_to_fp32_as_the_models_own(library):
    half, exact = tiny.wide_llama(library), tiny.wide_llama(library)
    for rounded, weight in zip(half.parameters(), exact.parameters(), strict=True):
        rounded.data = rounded.data.bfloat16()
        weight.data = rounded.data.float()
    out = grouped(exact)
    truth, own, ours = (
        torch.cat([x.flatten() for x in gradients(model, read(model, out).sum())])
        for model, read in (
            (exact, padded_logprobs),
            (half, padded_logprobs),
            (half, rollout.score),
        )
    )
    assert (ours - truth).norm() < 1.15 * (own - truth).norm()


def test_each_distinct_prefix_is_computed_once_and_the_head_runs_in_chunks(llama, monkeypatch):
    monkeypatch.setattr("rollout.scoring.head.LOGITS_PER_CHUNK", 10 * tiny.VOCAB)
    out, tokens, logits = grouped(llama), [], []
    layers(llama)[1].mlp.register_forward_hook(lambda *x: tokens.append(x[2].shape[:-1].numel()))
    llama.lm_head.register_forward_hook(lambda *x: logits.append(x[2].shape[:-1].numel()))
    rollout.score(llama, out)
    rows = [
        tuple(row[real].tolist()) for row, real in zip(out.tokens, out.attention_mask, strict=True)
    ]
    assert tokens == [len({row[:end] for row in rows for end in range(1, len(row))})]
    assert max(logits) == 10
    assert sum(logits) == out.lengths.sum() + 1  # the pass through the layers ends on one token


def test_gradients_are_the_same_bits_each_time():
    model = tiny.wide_llama()
    out = rollout.generate(model, tiny.prompts(30), n=200, max_new_tokens=2)
    first, second = (gradients(model, rollout.score(model, out).exp().sum()) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_only_sampled_tokens_are_scored(model):
    out = grouped(model)
    out.response_mask[:, 1:3] = False
    assert_same_with_gradients(model, rollout.score(model, out), padded_logprobs(model, out))


def test_a_banned_token_leaves_entropy_and_gradients_finite():
    model = tiny.fixed_logits([2.0, 1.0, -torch.inf, 0.0])
    out = rollout.generate(model, [[0, 1]], max_new_tokens=3)
    logprobs, entropy = rollout.score(model, out, return_entropy=True)
    torch.testing.assert_close(entropy, out.entropy)
    assert all(x.isfinite().all() for x in gradients(model, (logprobs + entropy).sum()))


@pytest.mark.parametrize("hold", [lambda model: model, checkpointed], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("kind", ["torchtune", "sequence", "token", "gpt2"])
def test_values_are_the_models_own_output_before_each_token(llama, kind, hold):
    critic, out = tiny.scalar(kind), grouped(llama)
    expected = torch.zeros(out.logprobs.shape)
    for line, row, real, ids in zip(
        range(len(out)), out.tokens, out.attention_mask, out.completions, strict=True
    ):
        row = row[real].tolist()
        for t in range(len(ids)):
            expected[line, t] = oracle.final_value(critic, row[: len(row) - len(ids) + t])
    assert_same_with_gradients(critic, rollout.values(hold(critic), out), expected)


def test_values_do_not_change_with_the_padding(llama):
    critic, out = tiny.scalar("sequence"), generate(llama)
    wide = rollout.Rollouts.cat(
        [out, rollout.generate(llama, [[1] * 30], max_new_tokens=20, temperature=0.7)]
    )
    values = rollout.values(critic, wide)[:3]
    torch.testing.assert_close(values[:, :8], rollout.values(critic, out))
    assert not values[~wide.response_mask[:3]].any()


def test_a_model_of_the_wrong_kind_is_refused(model, library):
    out = generate(model)
    with pytest.raises((TypeError, ValueError), match=r"one output|not a sequence or token"):
        rollout.values(model, out)
    with pytest.raises((TypeError, ValueError), match=r"value model|not a causal"):
        rollout.score(tiny.scalar("torchtune" if library == "torchtune" else "sequence"), out)


def test_a_value_head_reads_the_policys_last_hidden_state(llama):
    head, out = value_head(llama), grouped(llama)
    ppo = PPO(llama, head, PPOOptions())
    assert not ppo._values(out).any()
    tiny.randomize(head)
    inputs = {"attention_mask": out.attention_mask.long(), "position_ids": out.position_ids}
    hidden = llama.model(out.tokens, **inputs).last_hidden_state[:, out.prompt_length - 1 : -1]
    expected = head(hidden)[..., 0] * out.response_mask
    torch.testing.assert_close(ppo._values(out), expected, atol=2e-4, rtol=0)
    assert_same_with_gradients(
        torch.nn.ModuleList([llama, head]),
        ppo._logprobs_and_values(out).movedim(2, 0),
        torch.stack([padded_logprobs(llama, out), expected]),
    )
