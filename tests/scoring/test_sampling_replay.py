"""``keep_sampling_mask``, and logprobs over the tokens that could be sampled."""

import copy
import pickle
import re
from functools import partial
from itertools import product

import pytest
import torch

import rollout
from rollout.algorithms.grpo import GRPO, GRPOOptions
from rollout.errors import InputError
from rollout.scoring import head
from tests import marks, oracle, plain_replay, tiny
from tests.engine.replies import OFTEN, reply_of

PROMPTS = tiny.prompts(9, 2, 5)
SAMPLING = {
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.97, "temperature": 1.5},
    "min_p": {"min_p": 0.02},
    "a minimum length": {"min_new_tokens": 4, "stop_tokens": range(150)},
    "a grammar": {"regex": "(yes|no) [ -~]{3}"},
    "a grammar and a filter": {"regex": "[ -~]{5}", "top_k": 70},
    "a processor's bans": {"logits_processors": [lambda _, x: x.masked_fill(x < 2, -torch.inf)]},
    "only banned ids": {},
    "greedy": {"temperature": 0},
    "turns": {"regex": "[ -~]{2}", "environment": reply_of, "stop_tokens": OFTEN},
}


@pytest.fixture
def padded_llama():
    return tiny.llama(vocab=600)


def generate(model, tokenizer, **options):
    options = {"max_new_tokens": 9, "n": 2, "seed": 0, "keep_sampling_mask": True} | options
    return rollout.generate(model, PROMPTS, tokenizer=tokenizer, **options)


@pytest.mark.parametrize("name", SAMPLING)
def test_before_an_update_it_gives_the_logprobs_that_were_sampled_from(
    name, padded_llama, tokenizer, monkeypatch
):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 7 * 600)
    out = generate(padded_llama, tokenizer, **SAMPLING[name])
    replayed = rollout.score(padded_llama, out, replay=True)
    torch.testing.assert_close(replayed, out.sampling_logprobs, atol=2e-4, rtol=0)
    torch.testing.assert_close(rollout.score(padded_llama, out), out.logprobs, atol=2e-4, rtol=0)
    assert (out.sampling_logprobs - out.logprobs).max() > 0.1
    unkept = generate(padded_llama, tokenizer, **SAMPLING[name], keep_sampling_mask=False)
    assert (unkept.completions, unkept.sampling_mask) == (out.completions, None)


@pytest.mark.parametrize("options", [{"top_k": 5}, {"top_k": 100}, {"top_p": 0.8}])
def test_after_an_update_values_and_gradients_are_those_over_the_kept_sets(llama, options):
    out, later = generate(llama, None, **options), tiny.nearly(llama, 0.05)
    plain = copy.deepcopy(later)
    ours, expected = rollout.score(later, out, replay=True), []
    for row, ids in enumerate(out.completions):
        with torch.no_grad():
            before = oracle.distributions(llama, PROMPTS[row // 2], ids)
        now = oracle.distributions(plain, PROMPTS[row // 2], ids)
        for token, old, new in zip(ids, before, now, strict=True):
            in_set = plain_replay.filtered(old, **options).isfinite()
            expected.append(plain_replay.replayed(new, token, old.isfinite(), in_set, True))
    torch.testing.assert_close(ours[out.response_mask], torch.stack(expected), atol=2e-4, rtol=0)
    ours.sum().backward()
    sum(expected).backward()
    oracle.assert_same_gradients(later, plain, tolerance=1e-4)


def test_a_token_that_the_grammar_forced_has_no_gradient_and_no_entropy(padded_llama, tokenizer):
    out = generate(padded_llama, tokenizer, regex="(a|b)xyz")
    logprobs, entropy = rollout.score(padded_llama, out, replay=True, return_entropy=True)
    assert (entropy[:, 0] > 0).all()
    assert not torch.cat([logprobs[:, 1:], entropy[:, 1:]]).any()
    (logprobs + entropy)[:, 1:].sum().backward()
    assert not any(weight.grad.any() for weight in padded_llama.parameters())


def test_a_teacher_with_another_padding_is_scored_over_the_same_tokens(padded_llama, tokenizer):
    out, teacher = generate(padded_llama, tokenizer), tiny.llama(vocab=700)
    with torch.no_grad():
        scored = rollout.score(teacher, out, replay=True)
        ids = out.completions[0]
        logits = oracle.distributions(teacher, PROMPTS[0], ids)[:, : tiny.BYTE_VOCAB]
    torch.testing.assert_close(scored[0, : len(ids)], logits.log_softmax(1)[range(len(ids)), ids])


@pytest.mark.parametrize(
    "engine", [{"draft": "lookup"}, {"layout": "padded"}, {"max_cache_tokens": 24}]
)
def test_it_holds_in_every_mode_and_through_indexing_joining_and_saving(
    engine, padded_llama, tokenizer, small_pages, tmp_path
):
    parts = [
        generate(padded_llama, tokenizer, **engine, **x)
        for x in ({"top_p": 0.9}, {}, SAMPLING["a grammar"])
    ]
    torch.save(rollout.Rollouts.cat(parts)[::2].to("cpu"), tmp_path / "out.pt")
    out = torch.load(tmp_path / "out.pt")
    replayed = rollout.score(padded_llama, out, replay=True)
    torch.testing.assert_close(replayed, out.sampling_logprobs, atol=2e-4, rtol=0)


def test_rows_with_and_without_a_mask_are_not_joined(llama):
    with rollout.Engine(llama).session() as session:
        for keeps, top_k in ((True, 3), (True, None), (False, 3)):
            session.add([[1]], max_new_tokens=1, top_k=top_k, keep_sampling_mask=keeps)
        session.step()
        with pytest.raises(InputError, match="differ in sampling_mask"):
            session.take()
        assert [mask.sizes.tolist() for mask in session.take([0, 1]).sampling_mask] == [[3], [0]]


@pytest.mark.parametrize("spread", [0.0, 1.0, 4.4, 8.0])
def test_a_mask_takes_under_300_bytes_a_token_at_a_large_vocabulary(spread):
    model = tiny.fixed_logits(spread * torch.randn(150_000))
    out = generate(model, None, top_p=0.95, max_new_tokens=[40, 3, 20], n=1)
    held = [
        x.nbytes for mask in out.sampling_mask for x in (mask.sizes, mask.is_listed, mask.listed)
    ]
    assert max(sum(held), len(pickle.dumps(out.sampling_mask))) < 300 * out.lengths.sum()
    replayed = rollout.score(model, out, replay=True)
    torch.testing.assert_close(replayed, out.sampling_logprobs, atol=2e-4, rtol=0)


LETTERS, END = {"a": 64, "b": 65, "c": 66, "d": 67}, tiny.EOS
FEW = [*LETTERS.values(), END]
EXACT = {
    "top_k": {"top_k": 3},
    "top_p 0.9": {"top_p": 0.9},
    "top_p 0.7": {"top_p": 0.7},
    "min_p": {"min_p": 0.6},
    "min_new_tokens": {"min_new_tokens": 2},
    "regex": {"regex": "ab?|[cd]{2}"},
}


def sampled_policy(model, completion, options):
    """The logprob of a whole completion, with gradients."""
    total = 0
    for place, scores in enumerate(oracle.distributions(model, [1], completion)):
        text = "".join(chr(token + 33) for token in completion[:place])
        banned = [END] * (place < options.get("min_new_tokens", 0))
        if "regex" in options:
            whole = [x for n in range(3) for x in map("".join, product(LETTERS, repeat=n))]
            matches = [x for x in whole if re.fullmatch(options["regex"], x)]
            banned = [
                i for c, i in LETTERS.items() if not any(x.startswith(text + c) for x in matches)
            ]
            banned += [END] * (text not in matches)
        scores = scores.index_fill(0, torch.tensor(banned, dtype=torch.long), -torch.inf)
        total = total + plain_replay.filtered(scores, **options).log_softmax(0)[completion[place]]
    return total


def gradient(model, value):
    return torch.cat([x.flatten() for x in torch.autograd.grad(value, [*model.parameters()])])


@pytest.mark.parametrize(
    ("old_logprobs", "listed"),
    [("sampler", 64), marks.slow("trainer", 64), marks.slow("trainer", 1)],
)
@pytest.mark.parametrize("name", EXACT)
def test_the_expected_update_is_the_exact_gradient_of_the_expected_reward(
    name, old_logprobs, listed, tokenizer, monkeypatch
):
    """The model has five tokens to choose from, so every completion can be listed."""
    monkeypatch.setattr("rollout.engine.sampling_mask.MOST_LISTED", listed)
    model, options = tiny.llama(vocab=tiny.BYTE_VOCAB), EXACT[name]
    model.lm_head.weight.data *= 0.3
    bias = torch.full([tiny.BYTE_VOCAB], -1e4).index_fill(0, torch.tensor(FEW), 0)
    model.lm_head.bias = torch.nn.Parameter(bias)
    sample = partial(
        rollout.generate, model, [[1]], tokenizer=tokenizer, max_new_tokens=3, **options
    )

    def expected_update(**keep):
        out = sample(n=3000, seed=0, max_batch_size=3000, **keep)
        out = out[list({tuple(ids): row for row, ids in enumerate(out.completions)}.values())]
        chances = torch.stack([sampled_policy(model, x, options).exp() for x in out.completions])
        assert chances.sum().item() == pytest.approx(1, abs=1e-5)  # so none is missing
        rewards = torch.tensor([float(hash(tuple(ids)) % 5) for ids in out.completions])
        # Each completion stands once, so its advantage takes its probability as a weight.
        advantages = (chances.detach() * rewards * len(out) * 3)[:, None] * out.response_mask
        algorithm = GRPO(
            model, GRPOOptions(old_logprobs=old_logprobs, loss_normalisation="constant"), 3
        )
        targets = {"advantages": advantages, "is_reweighed": torch.tensor([False])}
        update = gradient(model, -algorithm.loss(out, targets, out).value)
        exact = gradient(model, chances @ rewards)
        return (update - exact).norm() / exact.norm()

    assert expected_update(keep_sampling_mask=True) < 1e-3
    assert listed == 1 or expected_update() > 0.03  # the control, without a replay
