"""Odd arguments cost little."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import transformers

import rollout
from rollout.engine.detokenizer import Detokenizer
from rollout.models.tokenizers import wrap_tokenizer
from tests import oracle, tiny


def byte_ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("kind", ["first byte", "later byte", "special token"])
def test_a_long_run_of_tokens_with_no_whole_character_is_decoded_in_linear_time(tokenizer, kind):
    first, later, _ = byte_ids(tokenizer, "€")
    token = {"first byte": first, "later byte": later, "special token": tiny.BOS}[kind]
    wrapped, decoded = wrap_tokenizer(tokenizer), []
    real = wrapped.decode
    wrapped.decode = lambda ids: decoded.append(len(ids)) or real(ids)
    ids, detokenizer = [token] * 1000 + byte_ids(tokenizer, "€a"), Detokenizer(wrapped)
    detokenizer.update(ids, len(ids))
    assert detokenizer.text == real(ids)
    assert max(decoded) < 40


def test_broken_and_whole_characters_in_any_mix_give_the_tokenizers_own_text(tokenizer):
    rng, wrapped = random.Random(0), wrap_tokenizer(tokenizer)
    characters = [byte_ids(tokenizer, text) for text in ("é", "€", "😀", "\ufffd")]
    for _ in range(60):
        ids = []
        for _ in range(40):
            whole = rng.choice(characters)
            ids += whole if rng.random() < 0.1 else whole[: rng.randrange(1, len(whole))]
        detokenizer, expected = Detokenizer(wrapped), wrapped.decode(ids)
        for end in range(len(ids) + 1):
            detokenizer.update(ids, end)
            assert expected.startswith(detokenizer.text)
        assert detokenizer.text + detokenizer.partial == expected


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_a_huge_draft_tokens_changes_nothing(llama, draft):
    options = {"max_new_tokens": 4, "seed": 0}
    drafter = tiny.llama() if draft == "model" else draft
    out = rollout.generate(llama, [[1, 2, 1]], draft=drafter, draft_tokens=10**6, **options)
    assert out.completions == rollout.generate(llama, [[1, 2, 1]], **options).completions


def test_logits_are_refused_while_half_of_the_free_memory_is_left(monkeypatch):
    """The device is large, and mostly in use by others."""
    rows, token_bytes, sampled = 16, tiny.VOCAB * 4, []
    at_first = rows * 40 * token_bytes

    def never_stop(rows, logits):
        sampled.extend(rows)
        return logits.index_fill(1, torch.tensor([0]), -torch.inf)

    def memory():
        return SimpleNamespace(total=10**12, available=at_first - len(sampled) * token_bytes)

    monkeypatch.setattr("psutil.virtual_memory", memory)
    options = {"max_new_tokens": 100, "n": rows, "return_logits": True}
    with pytest.raises(ValueError, match=r"return_logits for 16 rows .* free"):
        rollout.generate(tiny.llama(), [[1]], logits_processors=[never_stop], **options)
    assert not sampled
    with pytest.raises(ValueError, match=r"return_logits for 16 rows .* free"):
        rollout.generate(
            tiny.llama(), [[1]], logits_processors=[never_stop], stop_tokens=[0], **options
        )
    assert memory().available >= 0.4 * at_first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": [range(10**12)]}, "prompt 0 has over 128 tokens"),
        ({"prompts": [range(10**30)]}, "prompt 0 has over 128 tokens"),
        ({"pad_id": 2**70}, "pad_id must be at least .* at most 9223372036854775807"),
        ({"stop_tokens": range(10**12)}, "stop_tokens has more than 10,000,000 entries"),
        ({"seed": itertools.repeat(0)}, "seed has more than 10,000,000 entries"),
    ],
)
def test_an_absurd_size_is_refused_by_name(llama, options, message):
    with pytest.raises(ValueError, match=message):
        rollout.generate(llama, **{"prompts": [[1]], "max_new_tokens": 2} | options)


def test_all_mistyped_arguments_are_named_at_once(llama):
    with pytest.raises(TypeError, match=r"(?s)'topk'.*'temprature'"):
        rollout.generate(llama, [[1]], max_new_tokens=1, topk=1, temprature=1)


@pytest.mark.parametrize("as_one_entry", [False, True])
def test_transformers_logits_processors_give_what_its_generate_gives(llama, layout, as_one_entry):
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(3.0),
            transformers.NoRepeatNGramLogitsProcessor(1),
        ]
    )
    prompts = tiny.prompts(9, 2, 5)
    given = [processors] if as_one_entry else processors
    options = {"max_new_tokens": 12, "temperature": 0, "layout": layout, "pad_id": 3}
    out = rollout.generate(llama, prompts, logits_processors=given, **options)
    for prompt, completion in zip(prompts, out.completions, strict=True):
        theirs = llama.generate(
            torch.tensor([prompt]), max_new_tokens=12, logits_processor=processors
        )
        assert completion == theirs[0, len(prompt) :].tolist()
    assert out.completions != rollout.generate(llama, prompts, **options).completions
    oracle.assert_matches(llama, prompts, out)


@pytest.mark.parametrize(
    ("written", "stops", "text"),
    [
        ("ab</x>c", ["</x>"], "ab</x>"),
        ("abcd", ["abcd", "bc"], "abc"),
        ("a</s>b", ["</s>"], "a</s>"),
    ],
)
def test_include_stop_string_keeps_it_in_the_text_and_in_a_stream(tokenizer, written, stops, text):
    engine = rollout.Engine(tiny.llama(vocab=tiny.BYTE_VOCAB), tokenizer=tokenizer)
    options = {"max_new_tokens": 9, "stop_strings": stops, "include_stop_string": True}
    options["logits_processors"] = [tiny.script(byte_ids(tokenizer, written))]
    assert engine.generate([[1]], **options).texts == [text]
    assert "".join(event.text for event in engine.stream([[1]], **options)) == text
