import math

import pytest
import torch

import rollout
from rollout.engine.filters import FILTERS
from tests import oracle, tiny

LOGITS = [2.0, 1.0, 0.0, -1.0]


def sample(logits, count, **options):
    """``count`` rows of 100 tokens from fixed logits."""
    model = tiny.fixed_logits(logits)
    return rollout.generate(model, [[0]], n=count, max_new_tokens=100, seed=0, **options)


def assert_fits(tokens, probabilities):
    """A chi-square test, at five standard deviations."""
    expected = probabilities.double() * tokens.numel()
    counts = tokens.flatten().bincount(minlength=len(expected))
    freedom = len(expected) - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 5 * math.sqrt(2 * freedom)


def test_temperature_applies_to_sampling_and_scoring_alike():
    out = sample(LOGITS, 4, temperature=0.5)
    first = out.responses == 0
    assert first.any()
    for logprobs in (
        out.logprobs,
        out.sampling_logprobs,
        rollout.score(tiny.fixed_logits(LOGITS), out),
    ):
        assert logprobs[first].tolist() == pytest.approx([-0.1451] * first.sum(), abs=1e-4)


def test_filtered_and_unfiltered_logprobs_are_kept_apart():
    out = sample(LOGITS, 1, top_k=2)
    index = out.completions[0].index(0)
    assert out.logprobs[0, index] == pytest.approx(-0.4402, abs=1e-4)
    assert out.sampling_logprobs[0, index] == pytest.approx(-0.3133, abs=1e-4)


def test_samples_fit_the_whole_softmax_whatever_the_generation_config():
    logits = torch.linspace(1.5, -1.5, 700)[torch.randperm(700)]  # three blocks, the last partial
    model = tiny.fixed_logits(logits)
    model.generation_config.update(do_sample=True, top_k=50, top_p=0.5, temperature=0.1)
    out = rollout.generate(model, [[0]], n=512, max_new_tokens=100, seed=0)
    assert_fits(out.responses, logits.softmax(-1))


def test_neighbouring_positions_samples_and_prompts_are_independent():
    model = tiny.fixed_logits([0.0] * 4)
    out = rollout.generate(model, [[0]] * 16, n=8, max_new_tokens=64, seed=0)
    tokens = out.responses.view(16, 8, 64)
    for dim in range(3):
        first, second = tokens.unflatten(dim, (-1, 2)).unbind(dim + 1)
        assert_fits(4 * first + second, torch.full([16], 1 / 16))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 3}, 3),
        ({"top_k": 99}, 4),
        ({"top_p": 0.7}, 2),
        ({"top_p": 1e-9}, 1),
        ({"top_p": 1.0}, 4),
        ({"min_p": 0.1}, 3),
        ({"min_p": 1.0}, 1),
        ({"top_k": 2, "top_p": 0.7}, 1),  # top_p sees what top_k left: 0.73 and 0.27
        ({"top_p": 0.7, "temperature": 0.5}, 1),  # filters follow temperature
    ],
)
def test_filters_keep_the_right_tokens(options, kept):
    out = sample(LOGITS, 16, **options)
    expected = (torch.tensor(LOGITS[:kept]) / out.temperature).log_softmax(-1)
    assert out.responses.unique().tolist() == list(range(kept))
    torch.testing.assert_close(out.sampling_logprobs, expected[out.responses])


def test_top_p_reaches_past_its_first_candidates():
    logits = torch.linspace(0, -1, 3000)
    kept = int((logits.softmax(-1).cumsum(-1) < 0.9).sum()) + 1
    out = sample(logits, 4, top_p=0.9)
    assert 2048 < out.responses.max() < kept
    torch.testing.assert_close(out.sampling_logprobs, logits[:kept].log_softmax(-1)[out.responses])


def test_temperature_zero_is_greedy_with_finite_logprobs(model, layout):
    prompts = tiny.prompts(5, 2)
    out = rollout.generate(model, prompts, max_new_tokens=6, temperature=0, layout=layout)
    assert out.completions == [oracle.greedy(model, prompt, 6) for prompt in prompts]
    assert out.temperature == 1
    assert not out.sampling_logprobs.any()
    oracle.assert_matches(model, prompts, out)


def test_a_tiny_temperature_and_infinite_logits_give_no_nan():
    out = sample([2.0, -math.inf, 0.0, -1.0], 2, temperature=1e-20)
    assert not out.responses.any()
    assert not out.logprobs.any()
    assert not out.entropy.any()


def test_ids_without_text_are_never_sampled(tokenizer):
    logits = torch.tensor([0.0] * tiny.BYTE_VOCAB + [5.0] * 6)
    assert (sample(logits, 1).responses >= tiny.BYTE_VOCAB).any()
    for temperature in (0, 1):
        out = sample(logits, 4, tokenizer=tokenizer, stop_tokens=[], temperature=temperature)
        assert out.responses.max() < tiny.BYTE_VOCAB
        torch.testing.assert_close(out.logprobs, logits.log_softmax(-1)[out.responses])


def test_processors_run_in_order_before_temperature_and_leave_logprobs_alone():
    shift = torch.tensor([0.0, 0.0, 3.0, 0.0])
    processors = [lambda rows, x: x + shift, lambda rows, x: 2 * x]
    out = sample(LOGITS, 2, temperature=4, logits_processors=processors)
    raw = torch.tensor(LOGITS)
    torch.testing.assert_close(out.logprobs, (raw / 4).log_softmax(-1)[out.responses])
    changed = ((raw + shift) / 2).log_softmax(-1)
    torch.testing.assert_close(out.sampling_logprobs, changed[out.responses])


def test_processors_see_each_rows_own_state(llama, layout):
    prompts, seen = tiny.prompts(3, 6), []

    def look(rows, logits):
        seen.extend((r.index, r.prompt_index, list(r.prompt), list(r.completion)) for r in rows)
        return logits

    options = {"max_new_tokens": 3, "n": 2, "max_batch_size": 3, "logits_processors": [look]}
    out = rollout.generate(llama, prompts, layout=layout, **options)
    assert sorted(seen) == [
        (i, i // 2, prompts[i // 2], out.completions[i][:k]) for i in range(4) for k in range(3)
    ]


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_name_the_prompt(model, layout, temperature):
    embedding = next(m for m in model.modules() if isinstance(m, torch.nn.Embedding))
    embedding.register_forward_hook(
        lambda _, ids, x: x.masked_fill(ids[0][..., None] == 100, math.nan)
    )
    with pytest.raises(ValueError, match="prompt 1 got NaN"):
        rollout.generate(
            model, [[1, 2], [3, 100, 4]], max_new_tokens=3, layout=layout, temperature=temperature
        )


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda rows, x: x - math.inf, "prompt 0 has no token left"),
        (lambda rows, x: x * math.nan, "logits_processors returned NaN"),
        (lambda rows, x: None, r"logits_processors\[0\] must return a tensor"),
        (lambda rows, x: x[:, 1:], r"logits_processors\[0\] must return a tensor"),
    ],
)
def test_a_faulty_processor_is_named(processor, message, temperature):
    with pytest.raises(ValueError, match=message):
        sample(LOGITS, 1, logits_processors=[processor], temperature=temperature)


FILTER_VALUES = {"top_k": 3, "top_p": 0.5, "min_p": 0.3}  # each must rule some tokens out


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_treats_tokens_that_are_ruled_out_already_as_absent(name):
    scores = torch.randn(4, 20) * 3
    scores -= scores.amax(-1, keepdim=True)
    banned = torch.full((4, 2), -torch.inf)
    apply, value = FILTERS[name].apply, FILTER_VALUES[name]
    expected = apply(scores.clone(), value)
    assert expected.isinf().any()
    assert torch.equal(
        apply(torch.cat([banned, scores], 1), value), torch.cat([banned, expected], 1)
    )
