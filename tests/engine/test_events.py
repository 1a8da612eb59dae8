import gc
import weakref

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import rollout
from rollout.cache.padded import PaddedCache
from rollout.cache.paged import PagedCache
from tests import oracle, tiny
from tests.engine.cases import PROMPTS, count_tokens


def pieces(tokenizer, ids, **options):
    """The text of each event, when a row writes ``ids``."""
    engine = rollout.Engine(tiny.llama(vocab=len(tokenizer)), tokenizer=tokenizer)
    options |= {"max_new_tokens": len(ids), "logits_processors": [tiny.script(ids)]}
    found = [event.text for event in engine.stream([[1]], **options)]
    assert ["".join(found)] == engine.generate([[1]], **options).texts
    return found


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("aé€", {}, ["a", "", "é", "", "", "€"]),
        ("a<b<<c>d", {"stop_strings": ["<c>"]}, ["a", "", "<b", "", "<", "", ""]),
        ("a<c", {"stop_strings": ["<c>"]}, ["a", "", "<c"]),
        ("xéy", {"stop_strings": ["éy"]}, ["x", "", "", ""]),
        ("..a..", {"stop_strings": [".."], "min_new_tokens": 2}, ["", "", "..a", "", ""]),
        ("a<s>b</s>", {}, ["a", "", "b", ""]),
    ],
)
def test_text_is_held_back_only_while_it_is_unsure(tokenizer, text, options, expected):
    assert (
        pieces(tokenizer, tokenizer.encode(text, add_special_tokens=False), **options) == expected
    )


def test_a_character_cut_short_does_not_take_back_the_ones_before_it():
    inner = Tokenizer(models.BPE({f"<0x{i:02X}>": i for i in range(256)}, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    found = pieces(PreTrainedTokenizerFast(tokenizer_object=inner), list("é€".encode())[:-1])
    assert found[:3] == ["", "é", ""]


def test_each_token_comes_as_it_is_sampled_as_python_values(llama):
    forwards, stream = count_tokens(llama), rollout.Engine(llama).stream([[1]], max_new_tokens=9)
    assert not forwards
    for count, event in enumerate(stream, 1):
        assert len(forwards) == count
        assert [type(x) for x in (event.index, event.token, event.logprob)] == [int, int, float]
        assert event.text is None


@pytest.mark.parametrize("enabled", [True, False])
def test_between_events_the_grad_mode_is_the_callers(llama, enabled):
    with torch.set_grad_enabled(enabled):
        stream = rollout.Engine(llama, draft=llama).stream(PROMPTS, max_new_tokens=9)
        assert {torch.is_grad_enabled() for _ in stream} == {enabled}


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_stream_goes_on_in_the_mode_that_it_starts_in(llama, layout, mode):
    engine = rollout.Engine(llama, layout=layout)
    stream = engine.stream([[1, 2]], max_new_tokens=9, seed=0)
    with mode():
        expected = engine.generate([[1, 2]], max_new_tokens=9, seed=0).logprobs[0].tolist()
        first = next(stream)
    assert [event.logprob for event in (first, *stream)] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be"),
        ({"return_logits": True}, "return_logits"),
        ({"keep_sampling_mask": True}, "keep_sampling_mask"),
        ({"top": 1}, "'top'"),
    ],
)
def test_arguments_are_checked_when_it_is_called(llama, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rollout.Engine(llama).stream(PROMPTS, max_new_tokens=3, **options)


def test_an_open_stream_blocks_nothing(llama, layout):
    engine = rollout.Engine(llama, layout=layout, draft="lookup")
    first, second = (engine.stream(PROMPTS, max_new_tokens=6, seed=0) for _ in range(2))
    for a, b in zip(first, second, strict=True):
        assert a == b
    oracle.assert_matches(llama, PROMPTS, engine.generate(PROMPTS, max_new_tokens=4))


def test_dropping_a_stream_frees_its_caches_at_once(llama, layout, monkeypatch):
    held = []
    for cache in (PagedCache, PaddedCache):

        def watch(self, *args, attend=cache.attend):
            result = attend(self, *args)
            held.append(weakref.ref(self.layers[0][0]))
            return result

        monkeypatch.setattr(cache, "attend", watch)
    stream = rollout.Engine(llama, layout=layout, draft=llama).stream(PROMPTS, max_new_tokens=30)
    gc.disable()
    try:
        for _ in range(9):
            next(stream)
        assert len({id(ref()) for ref in held}) == 2
        del stream
        assert not any(ref() is not None for ref in held)
    finally:
        gc.enable()
