import random

import pytest

from rollout.engine.detokenizer import Detokenizer
from rollout.models.tokenizers import wrap_tokenizer
from tests import tiny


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
