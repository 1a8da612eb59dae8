"""``Rollouts.from_tokens``: scoring rows that we did not sample."""

import numpy as np
import pytest
import torch

import rollout
from rollout import Rollouts
from tests import oracle, tiny

PROMPTS, COMPLETIONS = [[5, 0, 7], [9], [5, 0, 7]], [[1, 2], [3, 0, 4, 6], []]


@pytest.mark.parametrize("make", [tiny.llama, lambda: tiny.tune("llama3_2")])
def test_their_logprobs_and_gradients_are_the_models_own(make):
    model = make()
    logprobs = rollout.score(model, Rollouts.from_tokens(PROMPTS, COMPLETIONS))
    ours = torch.autograd.grad(logprobs.sum(), list(model.parameters()))
    own = [oracle.logprobs(model, a, b) for a, b in zip(PROMPTS[:2], COMPLETIONS[:2], strict=True)]
    padded = torch.nn.utils.rnn.pad_sequence([*own, torch.zeros(0)], batch_first=True)
    torch.testing.assert_close(logprobs, padded, atol=oracle.TOLERANCE, rtol=0)
    expected = torch.autograd.grad(padded.sum(), list(model.parameters()))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)


def test_a_token_that_does_not_count_is_still_read():
    model, masks = tiny.llama(), [[True, False], [0, 0, 1, 1], []]
    whole = rollout.score(model, Rollouts.from_tokens(PROMPTS, COMPLETIONS))
    out = Rollouts.from_tokens(PROMPTS, COMPLETIONS, masks)
    assert out.response_mask.tolist() == [[1, 0, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]]
    assert out.lengths.tolist() == [2, 4, 0]
    torch.testing.assert_close(rollout.score(model, out), whole * out.response_mask)


def test_it_has_the_layout_of_sampled_rows_and_floats_of_0():
    sampled = rollout.generate(tiny.llama(), PROMPTS, max_new_tokens=[2, 4, 3], stop_tokens=[])
    out = Rollouts.from_tokens(map(np.array, PROMPTS), list(map(torch.tensor, sampled.completions)))
    for name in ("tokens", "attention_mask", "position_ids", "response_mask", "prompt_index"):
        assert torch.equal(getattr(out, name), getattr(sampled, name)), name
    for name in ("logprobs", "sampling_logprobs", "entropy"):
        assert torch.equal(getattr(out, name), torch.zeros(3, 4))
    assert len(Rollouts.cat([out, out[1:]])) == 5
    assert len(Rollouts.from_tokens([], [])) == 0


def test_the_last_token_may_stand_just_past_the_context():
    """No forward reads it."""
    model, ids = tiny.llama(context=8), list(range(1, 10))
    logprobs = rollout.score(model, Rollouts.from_tokens([ids[:5]], [ids[5:]]))
    torch.testing.assert_close(logprobs[0], oracle.logprobs(model, ids[:5], ids[5:]))
    with pytest.raises(ValueError, match="row 0 is longer than the model's context of 8"):
        rollout.score(model, Rollouts.from_tokens([ids], [[1]]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1]], [[2], [3]]), "completions has 2 rows, and prompts has 1"),
        (([[1], []], [[2], [3]]), r"prompts \(row 1\) is empty"),
        ((["text"], [[2]]), r"prompts \(row 0\) must be a list of token ids"),
        (([1, 2], [3, 4]), r"prompts \(row 0\) must be a list of token ids"),
        (([[1]], [[2, -100]]), r"completions \(row 0\) must be a list of token ids"),
        (([[1]], [[2.0]]), r"completions \(row 0\) must be a list of token ids"),
        (([[1]], [[2, 3]], [[1]]), r"response_masks \(row 0\) has 1 entries for 2 tokens"),
        (([[1]], [[2]], [[2]]), r"response_masks \(row 0\) must be a list of booleans"),
    ],
)
def test_bad_rows_are_refused_by_their_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        Rollouts.from_tokens(*arguments)
