import pytest
import torch

import rollout
from tests import tiny


@pytest.fixture
def write(tokenizer, layout):
    """Generate, with each row made to write one of ``texts``."""
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)

    def run(*texts, **options):
        force = tiny.script(*(tokenizer.encode(text, add_special_tokens=False) for text in texts))
        options = {"max_new_tokens": 30, "logits_processors": [force], "seed": 0} | options
        return rollout.generate(
            model, ["x"] * len(texts), tokenizer=tokenizer, layout=layout, **options
        )

    return run


def test_slots_after_a_stop_hold_the_pad_id_and_are_not_counted(model, layout):
    out = rollout.generate(
        model,
        [[1, 2, 3], [4]],
        max_new_tokens=50,
        stop_tokens=[9],
        pad_id=77,
        layout=layout,
        logits_processors=[tiny.script([9], [5, 6, 9])],
    )
    assert out.tokens.tolist() == [[1, 2, 3, 9, 77, 77], [77, 77, 4, 5, 6, 9]]
    assert out.response_mask.tolist() == [[True, False, False], [True, True, True]]
    assert (out.stats.prefilled, out.stats.generated) == (4, 4)


def test_stop_token_in_last_slot_is_a_stop(write):
    out = write("ab</s>", "abc", max_new_tokens=3)
    assert out.finish_reasons == ["stop", "length"]
    assert out.texts == ["ab", "abc"]
    assert out.completions[0][-1] == tiny.EOS


def test_an_empty_list_turns_the_tokenizers_stop_off(write):
    out = write("a</s>bc", max_new_tokens=4, stop_tokens=[])
    assert (out.texts, out.finish_reasons) == (["abc"], ["length"])


def test_no_stop_token_is_sampled_before_min_new_tokens():
    model = tiny.fixed_logits([0.0, 0.0, 30.0])
    for temperature in (0, 1):
        out = rollout.generate(
            model,
            [[0]],
            max_new_tokens=9,
            min_new_tokens=3,
            stop_tokens=[2],
            temperature=temperature,
        )
        assert out.lengths.tolist() == [4]
        assert out.logprobs[0, 0] == pytest.approx(-30)


def test_a_stop_string_is_matched_across_tokens_and_cut_from_the_text(write):
    out = write("one END two", "né 終わり x", "EEND", stop_strings=["END", "終わ"])
    assert out.texts == ["one ", "né ", "E"]
    assert out.lengths.tolist() == [7, 10, 4]
    assert out.finish_reasons == ["stop"] * 3


def test_of_stop_strings_that_end_together_the_longest_cuts(write):
    assert write("a STOP", stop_strings=["OP", "STOP"]).texts == ["a "]


def test_a_stop_string_in_the_prompt_does_not_count(write):
    assert write("yaxy", stop_strings=["xy"]).texts == ["ya"]


def test_no_stop_string_is_matched_before_min_new_tokens(write):
    assert write("a.b.c.d", stop_strings=["."], min_new_tokens=4).texts == ["a.b.c"]


def test_a_special_token_works_as_a_stop_string(write):
    out = write("ab<s>cd", stop_strings=["<s>"])
    assert (out.texts, out.lengths.tolist()) == (["ab"], [3])


def test_without_a_tokenizer_a_row_stops_at_the_models_end_id(llama):
    llama.generation_config.eos_token_id = [5, 6]
    options = {"max_new_tokens": 3, "logits_processors": [tiny.script([1, 6, 2])]}
    assert rollout.generate(llama, [[1]], **options).completions == [[1, 6]]
    assert rollout.generate(llama, [[1]], stop_tokens=[], **options).completions == [[1, 6, 2]]
    llama.generation_config.eos_token_id = list(range(tiny.VOCAB))
    tokens, _ = rollout.compat.generate(llama, torch.tensor([[1]]), max_generated_tokens=3)
    assert tokens.shape == (1, 4)


def byte_ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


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
