"""A huge prompt or reply costs little."""

import pytest
import torch

import rollout
from tests import oracle, tiny


@pytest.mark.parametrize(
    "make",
    [
        lambda: "word " * 10**7,
        lambda: [{"role": "user", "content": "word " * 10**7}],
        lambda: [1] * 10**7,
        lambda: torch.ones(1, dtype=torch.long).expand(10**10),
    ],
    ids=["text", "chat", "ids", "tensor"],
)
def test_a_prompt_of_many_megabytes_is_refused_unread(make, monkeypatch):
    tokenizer, read = tiny.byte_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda x, **k: read.append(len(x)) or encode(x, **k))
    with pytest.raises(ValueError, match=r"prompt 1 has over 128 tokens.* context of 128. Shorten"):
        rollout.generate(
            tiny.llama(vocab=tiny.BYTE_VOCAB), ["a", make()], tokenizer=tokenizer, max_new_tokens=1
        )
    assert sum(read) < 10**5


def test_a_long_text_that_fits_is_encoded_whole(tokenizer, monkeypatch):
    monkeypatch.setattr("rollout.engine.prompts._PIECE_CHARACTERS", 16)
    model, text = tiny.llama(vocab=tiny.BYTE_VOCAB), "héllo " * 17
    out = rollout.generate(model, [text], tokenizer=tokenizer, max_new_tokens=2)
    oracle.assert_matches(model, [tokenizer.encode(text)[:-1]], out)


def test_a_chat_counts_as_its_template_renders_it():
    model, tokenizer = tiny.llama(vocab=tiny.BYTE_VOCAB), tiny.byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content[:1] }}{% endfor %}"
    chat = [{"role": "user", "content": "x" * 90_000}, {"role": "user", "content": "hi"}]
    assert rollout.generate(model, [chat], tokenizer=tokenizer, max_new_tokens=1).prompt_length == 2


def test_a_reply_of_many_megabytes_ends_its_row_unread(tokenizer, monkeypatch):
    monkeypatch.setattr(
        "rollout.engine.turns.encode", lambda *_, **__: pytest.fail("it was encoded")
    )
    out = rollout.generate(
        tiny.llama(vocab=tiny.BYTE_VOCAB),
        ["a"],
        tokenizer=tokenizer,
        max_new_tokens=9,
        stop_tokens=range(tiny.BYTE_VOCAB),
        environment=lambda turn: "word " * 10**7,
    )
    assert (out.finish_reasons, out.lengths.tolist()) == (["length"], [1])
