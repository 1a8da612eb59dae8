"""Streaming, speculation and guidance, alone and together, against the oracle."""

import copy
import random

import pytest
import torch

import rollout
from tests import marks, oracle, tiny
from tests.engine.cases import (
    PROMPTS,
    assert_guided,
    count_tokens,
    random_case,
)


def assert_streams(engine, prompts, options, out):
    events = list(engine.stream(prompts, **options))
    for index, ids in enumerate(out.completions):
        own = [event for event in events if event.index == index]
        assert [event.token for event in own] == ids
        assert [event.logprob for event in own] == out.logprobs[index, : len(ids)].tolist()
        assert "".join(event.text for event in own) == out.texts[index]
        reasons = [event.finish_reason for event in own]
        assert reasons == [None] * (len(ids) - 1) + [out.finish_reasons[index]]


@pytest.mark.parametrize("seed", marks.seeds(40, 80))
def test_any_combination_agrees_with_the_oracle(seed, tokenizer, small_prefill, monkeypatch):
    rng = random.Random(seed)
    model, prompts, options, settings = random_case(rng, tokenizer)
    plain = rollout.generate(model, prompts, tokenizer=tokenizer, **options)
    small_prefill(rng.choice([1, 5, 512]))
    if settings["layout"] == "padded" and rng.random() < 0.5:  # its buckets, without the compiler
        monkeypatch.setattr(
            "rollout.engine.compiled._compiled", lambda: rollout.engine.compiled.decode
        )
        settings["compile"] = True
    engine = rollout.Engine(model, **settings)
    out = engine.generate(prompts, **options)

    oracle.assert_matches(model, prompts, out)
    assert_guided(model, prompts, out, options)
    assert (out.completions, out.texts) == (plain.completions, plain.texts)
    assert out.finish_reasons == plain.finish_reasons
    assert_streams(engine, prompts, options, out)
    assert out.stats.generated == out.lengths.sum()
    assert out.stats.accepted <= out.stats.drafted


def test_a_perfect_draft_saves_forwards(llama, layout):
    draft, forwards = copy.deepcopy(llama), count_tokens(llama)
    options = {"max_new_tokens": 21, "n": 2, "top_k": 20, "temperature": 0.8, "seed": 0}
    out = rollout.generate(
        llama, PROMPTS, draft=draft, layout=layout, return_logits=True, **options
    )
    assert forwards[1:] == [6 * 5] * 4
    assert (out.stats.drafted, out.stats.acceptance_rate) == (6 * 16, 1)
    plain = rollout.generate(llama, PROMPTS, return_logits=True, **options)
    torch.testing.assert_close(out.logits, plain.logits, atol=1e-4, rtol=0)


def test_each_row_accepts_its_own_number(llama, layout):
    forwards, copied = count_tokens(llama), list(range(10, 40))
    script = tiny.script(copied[3:], list(range(50, 90)))
    engine = rollout.Engine(llama, draft="lookup", layout=layout)
    prompts = [copied + copied[:3], [1, 2]]
    events = list(engine.stream(prompts, max_new_tokens=20, logits_processors=[script]))
    first_end = next(i for i, event in enumerate(events) if event.finish_reason)
    assert events[first_end].index == 0
    assert sum(event.index == 1 for event in events[:first_end]) < 8
    assert len(forwards) == 20


def test_lookup_drafts_from_the_prompts_other_samples(llama):
    same = tiny.script(*[list(range(10, 50))] * 3)
    options = {"max_new_tokens": 40, "logits_processors": [same], "max_batch_size": 1}
    alone, group = (rollout.generate(llama, [[1]], n=n, draft="lookup", **options) for n in (1, 3))
    assert alone.stats.drafted == 0
    assert group.stats.accepted > 50


@pytest.mark.parametrize("kind", ["lookup", "model"])
def test_only_the_tail_of_a_large_batch_is_drafted_for(llama, kind, layout):
    draft = "lookup" if kind == "lookup" else copy.deepcopy(llama)
    forwards = count_tokens(llama)
    options = {
        "max_new_tokens": [12] * 99 + [40],
        "logits_processors": [tiny.script(*[[5] * 40] * 100)],
    }
    out = rollout.generate(llama, [[5, 5]] * 100, draft=draft, layout=layout, **options)
    assert forwards[1:12] == [100] * 11
    assert len(forwards) < 12 + 28 / 3
    assert out.stats.acceptance_rate == 1


def test_one_rows_draft_does_not_widen_a_whole_padded_batch(llama):
    forwards = count_tokens(llama)
    script = tiny.script([5] * 40, *[list(range(10, 50))] * 15)
    options = {"max_new_tokens": 40, "logits_processors": [script], "draft": "lookup"}
    rollout.generate(llama, [[5, 5]] * 16, layout="padded", **options)
    assert forwards[1:] == [16] * 39


def test_drafts_that_keep_failing_are_mostly_given_up(llama):
    rng, wrong = random.Random(0), tiny.randomize(tiny.llama(), seed=5)
    out = rollout.generate(llama, PROMPTS, max_new_tokens=100, temperature=0, draft=wrong)
    assert 0 < out.stats.drafted < out.stats.generated / 4
    noise = tiny.script(*([rng.randrange(12) for _ in range(100)] for _ in PROMPTS))
    out = rollout.generate(
        llama, PROMPTS, max_new_tokens=100, draft="lookup", logits_processors=[noise]
    )
    assert 0 < out.stats.drafted < out.stats.generated / 2


def test_processors_never_see_a_wrong_lookup(llama):
    def strict(rows, logits):
        assert all(row.completion == [1, 2, 9, 1, 2, 8][: len(row.completion)] for row in rows)
        return logits

    processors = [strict, tiny.script([1, 2, 9, 1, 2, 8])]
    options = {"max_new_tokens": 6, "logits_processors": processors, "draft": "lookup"}
    stats = rollout.generate(llama, [[1, 2, 3, 4]], **options).stats
    assert stats.accepted < stats.drafted


def test_a_draft_may_be_broken_short_or_from_the_other_library(llama):
    broken = copy.deepcopy(llama)
    broken.lm_head.weight.data.fill_(torch.nan)
    expected = rollout.generate(llama, PROMPTS, max_new_tokens=30, seed=0).completions
    for draft in (broken, tiny.llama(context=8), tiny.llama("torchtune", context=12)):
        out = rollout.generate(llama, PROMPTS, max_new_tokens=30, seed=0, draft=draft)
        assert out.completions == expected


def test_a_draft_is_live_and_left_as_found(llama):
    draft = tiny.randomize(tiny.llama(dropout=0.5), seed=5).train()
    engine = rollout.Engine(llama, draft=draft)
    assert engine.generate(PROMPTS, max_new_tokens=20, temperature=0).stats.acceptance_rate < 0.3
    draft.load_state_dict(llama.state_dict())
    assert engine.generate(PROMPTS, max_new_tokens=20, temperature=0).stats.acceptance_rate == 1
    assert draft.training


@pytest.mark.parametrize(("scale", "branches"), [(1, 1), (2.5, 2)])
def test_guidance_is_one_forward_over_both_branches_and_at_scale_1_over_one(
    llama, layout, scale, branches
):
    forwards, negatives = count_tokens(llama), tiny.prompts(3, 12, 1, seed=4)
    options = {"guidance_scale": scale, "negative_prompts": negatives, "temperature": 1}
    out = rollout.generate(llama, PROMPTS, max_new_tokens=5, n=2, layout=layout, **options)
    assert forwards == [16 * branches] + [6 * branches] * 4
    oracle.assert_matches(llama, PROMPTS, out)
    assert_guided(llama, PROMPTS, out, options)


def test_guidance_never_samples_what_the_policy_rules_out():
    model = tiny.fixed_logits([1.0, -torch.inf, 0.0])
    out = rollout.generate(model, [[0, 2]], max_new_tokens=40, guidance_scale=3)
    assert set(out.completions[0]) == {0, 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "ngram"}, 'draft must be a model or "lookup"'),
        ({"draft": 3}, 'draft must be a model or "lookup"'),
        ({"draft": torch.nn.Linear(1, 1)}, "draft: Linear is not supported"),
        ({"draft": tiny.llama(vocab=50)}, "draft has a vocabulary of 50"),
        ({"draft_tokens": 0}, "draft_tokens must be at least 1"),
        ({"compile": True, "layout": "packed"}, 'compile needs .* layout="padded"'),
        ({"compile": "yes"}, "compile must be True or False"),
        ({"guidance_scale": float("nan")}, "guidance_scale must be"),
        ({"guidance_scale": 2, "negative_prompts": [[1]]}, "negative_prompts has 1 entries for 3"),
        ({"negative_prompts": []}, "negative_prompts has 0 entries for 3"),
        ({"guidance_scale": 2, "negative_prompts": [[1], [], [1]]}, "negative_prompts: prompt 1"),
        ({"guidance_scale": 2, "negative_prompts": "bad"}, "negative_prompts: .* a list"),
        ({"guidance_scale": 2, "negative_prompts": [[1] * 128] * 3}, "negative_prompts: .* 128"),
        ({"guidance_scale": 2, "max_cache_tokens": 20}, "twice over for guidance"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(llama, options, message, monkeypatch):
    monkeypatch.setattr("rollout.engine.loop.DecodeLoop.step", None)
    with pytest.raises((ValueError, TypeError), match=message):
        rollout.generate(llama, PROMPTS, max_new_tokens=5, **options)


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_a_huge_draft_tokens_changes_nothing(llama, draft):
    options = {"max_new_tokens": 4, "seed": 0}
    drafter = tiny.llama() if draft == "model" else draft
    out = rollout.generate(llama, [[1, 2, 1]], draft=drafter, draft_tokens=10**6, **options)
    assert out.completions == rollout.generate(llama, [[1, 2, 1]], **options).completions
