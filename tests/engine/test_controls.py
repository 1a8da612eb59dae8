"""Penalties, top logprobs and grammars."""

import json
import re

import jsonschema
import pytest
import torch

import rollout
from tests import oracle, tiny

PROMPTS = tiny.prompts(9, 2, 5)
SCHEMA = {
    "type": "object",
    "properties": {
        "on": {"type": "boolean"},
        "at": {"type": "array", "items": {"enum": [1, "é", None]}, "maxItems": 2},
    },
    "required": ["on", "at"],
    "additionalProperties": False,
}


@pytest.fixture
def byte_model():
    return tiny.llama(vocab=tiny.BYTE_VOCAB + 9)


def test_the_repetition_penalty_gives_transformers_greedy_tokens(llama):
    options = {"max_new_tokens": 30, "repetition_penalty": 1.4}
    out = rollout.generate(llama, PROMPTS, temperature=0, **options)
    for prompt, completion in zip(PROMPTS, out.completions, strict=True):
        expected = llama.generate(torch.tensor([prompt]), do_sample=False, **options)
        assert prompt + completion == expected[0].tolist()
        assert completion != oracle.greedy(llama, prompt, 30)
    oracle.assert_matches(llama, PROMPTS, out)


@pytest.mark.parametrize("draft", [None, "lookup", "model"])
def test_presence_and_frequency_count_the_sampled_tokens_alone(llama, draft):
    options = {"presence_penalty": -0.7, "frequency_penalty": 0.3, "temperature": 0.8}
    options |= {"stop_tokens": range(9), "environment": lambda turn: [50, 50, 51]}
    draft = tiny.nearly(llama) if draft == "model" else draft
    out = rollout.generate(llama, PROMPTS, max_new_tokens=40, draft=draft, **options)
    oracle.assert_matches(llama, PROMPTS, out)
    assert (out.response_mask.sum(1) < out.lengths).any()
    for row, completion in enumerate(out.completions):
        counts = torch.zeros(tiny.VOCAB)
        for place, logits in enumerate(oracle.distributions(llama, PROMPTS[row], completion)):
            if out.response_mask[row, place]:
                scores = (logits + 0.7 * (counts > 0) - 0.3 * counts) / 0.8
                expected = scores.log_softmax(0)[completion[place]]
                assert abs(out.sampling_logprobs[row, place] - expected) < oracle.TOLERANCE
                counts[completion[place]] += 1


@pytest.mark.parametrize("vocab", [101, 2000])
def test_top_logprobs_are_the_oracles_whatever_changes_the_sampling(vocab):
    model = tiny.llama(vocab=vocab)
    options = {"temperature": 0.7, "top_k": 3, "repetition_penalty": 2.0, "guidance_scale": 1.5}
    options |= {"stop_tokens": range(vocab // 3), "environment": lambda turn: [5, 6]}
    with rollout.Engine(model).session() as session:
        ids = session.add(PROMPTS, max_new_tokens=12, top_logprobs=5, **options)
        session.add(PROMPTS, max_new_tokens=3, top_logprobs=2, temperature=0.7)
        session.add(PROMPTS, max_new_tokens=3, temperature=0.7)
        while session.unfinished:
            session.step()
        with pytest.raises(ValueError, match="top_logprobs"):
            session.take()
        out, fewer = session.take(ids), session.take([3, 4, 5])
    assert out.logits is None
    for result, k in ((out, 5), (fewer, 2), (rollout.Rollouts.cat([out[:1], out[1:]]), 5)):
        assert not result.top_logprobs[~result.response_mask].any()
        for row, completion in enumerate(result.completions):
            best = oracle.distributions(model, PROMPTS[row], completion, 0.7).topk(k)
            mask = result.response_mask[row]
            own = mask[: len(completion)]
            assert torch.equal(result.top_tokens[row][mask], best.indices[own])
            torch.testing.assert_close(
                result.top_logprobs[row][mask], best.values[own], atol=3e-4, rtol=0
            )


@pytest.mark.parametrize("mode", ["plain", "lookup", "model", "guidance"])
def test_every_sample_follows_the_schema_and_logprobs_stay_the_policys(byte_model, tokenizer, mode):
    modes = {
        "lookup": {"draft": "lookup"},
        "model": {"draft": tiny.nearly(byte_model, noise=0.1)},
        "guidance": {"guidance_scale": 2.0},
    }
    options = {
        "tokenizer": tokenizer,
        "max_new_tokens": 60,
        "n": 4,
        "seed": 0,
        "json_schema": SCHEMA,
    }
    out = rollout.generate(byte_model, PROMPTS, **options, **modes.get(mode, {}))
    assert set(out.finish_reasons) == {"stop"}
    assert len(set(out.texts)) > 2
    for text in out.texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    oracle.assert_matches(byte_model, PROMPTS, out)
    assert (out.sampling_logprobs[:, 0] == 0).all()  # only "{" can start it
    if mode in ("lookup", "model"):
        assert 0 < out.stats.accepted < out.stats.drafted
        assert out.completions == rollout.generate(byte_model, PROMPTS, **options).completions


@pytest.mark.parametrize(
    "keyword",
    ["multipleOf", "exclusiveMinimum", "exclusiveMaximum", "minProperties", "maxProperties"],
)
def test_a_schema_may_have_only_a_rare_keyword(byte_model, tokenizer, keyword):
    schema = {keyword: 2}
    options = {"tokenizer": tokenizer, "max_new_tokens": 6, "n": 16, "seed": 0}
    out = rollout.generate(byte_model, PROMPTS, json_schema=schema, **options)
    ends = zip(out.texts, out.finish_reasons, strict=True)
    complete = [text for text, reason in ends if reason == "stop"]
    assert complete
    for text in complete:
        jsonschema.validate(json.loads(text), schema)


def test_each_turn_matches_its_own_rows_regex(byte_model, tokenizer):
    turns = []

    def environment(turn):
        turns.append(turn.text)
        return " ok " if turn.number < 2 else None

    with rollout.Engine(byte_model, tokenizer=tokenizer).session() as session:
        session.add(PROMPTS, max_new_tokens=40, regex=r"[a-c]{2,4}\d", environment=environment)
        ids = session.add(PROMPTS, max_new_tokens=40, regex="yes|no")
        while session.unfinished:
            session.step()
        assert set(session.take(ids).texts) <= {"yes", "no"}
    assert [bool(re.fullmatch(r"[a-c]{2,4}\d", text)) for text in turns] == [True] * 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "regex cannot be built"),
        ({"json_schema": "{"}, "json_schema cannot be"),
        ({"json_schema": {"type": "word"}}, "json_schema cannot be built"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "json_schema cannot be"),
        ({"json_schema": {"name": "a", "schema": {"type": "null"}}}, "has no keyword"),
        ({"json_schema": '{"ok": "boolean"}'}, "has no keyword"),
        ({"json_schema": {"uniqueItems": True}}, "Unimplemented keys.*uniqueItems"),
        ({"regex": "a", "json_schema": {}}, "json_schema cannot be used with regex"),
        ({"regex": "a", "min_new_tokens": 2}, "regex cannot be used with min_new_tokens"),
        ({"regex": "a", "tokenizer": None}, "regex needs tokenizer"),
        ({"regex": "a", "stop_tokens": []}, "regex needs .*stop_tokens"),
        ({"top_logprobs": 1000}, "top_logprobs is above"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
    ],
)
def test_a_bad_control_is_refused_before_any_forward(byte_model, tokenizer, options, message):
    byte_model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=message):
        rollout.generate(
            byte_model, PROMPTS, max_new_tokens=5, **{"tokenizer": tokenizer} | options
        )


@pytest.mark.parametrize("pattern", ["<think>[a-z]{3}</think>", "é?<think>a</think><s>[0-9]"])
def test_a_regex_may_hold_an_added_token(pattern):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    options = {"tokenizer": tokenizer, "regex": pattern, "max_new_tokens": 40, "n": 4}
    out = rollout.generate(tiny.llama(vocab=len(tokenizer)), ["a"], **options)
    assert all(re.fullmatch(pattern, text) for text in out.texts)
    assert set(out.finish_reasons) == {"stop"}
    assert all(tokenizer.convert_tokens_to_ids("</think>") in ids for ids in out.completions)


@pytest.mark.parametrize("start", ["", "xxx"])
def test_a_grammar_past_llguidances_limits_is_refused_with_its_reason(tokenizer, start):
    pattern = start + "(a?){3000}a{3000}"
    with pytest.raises(ValueError, match=r"regex .*llguidance.*too many expressions"):
        rollout.generate(
            tiny.llama(vocab=tiny.BYTE_VOCAB),
            ["a"],
            tokenizer=tokenizer,
            regex=pattern,
            max_new_tokens=99,
        )
