import pytest
import torch

import rollout
from tests import oracle, tiny
from tests.models.test_shadow import checkpointed, layers

PROMPTS = tiny.prompts(9, 2, 5)


def generate(model):
    return rollout.generate(model, PROMPTS, max_new_tokens=[3, 8, 5], temperature=0.7, seed=0)


def gradients(model, loss):
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("hold", [lambda model: model, checkpointed], ids=["plain", "checkpointed"])
def test_values_and_gradients_are_the_oracles(library, hold, monkeypatch):
    monkeypatch.setattr("rollout.train.scoring.LOGITS_PER_CHUNK", 3 * tiny.VOCAB)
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
    [({"vocab": 20}, "row 0 holds an id"), ({"context": 11}, "row 0 is long")],
)
def test_rollouts_that_do_not_fit_the_model_are_refused(llama, settings, message):
    with pytest.raises(ValueError, match=message):
        rollout.score(tiny.llama(**settings), generate(llama))
