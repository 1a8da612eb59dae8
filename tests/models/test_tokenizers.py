import json

import pytest

import rollout
from rollout.models.tokenizers import wrap_tokenizer
from tests import oracle, tiny, tiny_vision

CHAT = [{"role": "user", "content": "hi"}]


def prompt_ids(out, row=0):
    p = out.prompt_length
    return out.tokens[row, :p][out.attention_mask[row, :p]].tolist()


def test_text_gets_one_bos_and_no_eos_and_only_messages_get_the_template(tokenizer):
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    out = rollout.generate(model, ["hi", "<s>hi", CHAT], tokenizer=tokenizer, max_new_tokens=6)
    expected = [
        tokenizer.encode(text, add_special_tokens=False)
        for text in ("<s>hi", "<s>hi", "<s>user: hi</s>assistant: ")
    ]
    oracle.assert_matches(model, expected, out)
    assert out.tokens[0, 0] == tokenizer.pad_token_id


def test_the_trainer_sees_the_sampled_ids_even_if_their_text_encodes_to_others(tokenizer):
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    half_a_character = tokenizer.encode("é", add_special_tokens=False)[:1]
    options = {"max_new_tokens": 1, "logits_processors": [tiny.script(half_a_character)]}
    out = rollout.generate(model, ["a"], tokenizer=tokenizer, **options)
    assert tokenizer.encode(out.texts[0], add_special_tokens=False) != half_a_character
    assert out.responses.tolist() == out.completions == [half_a_character]


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["a", ""], "prompt 1 is empty"),
        ([[{"role": "user"}]], "prompt 0 holds a dict"),
        (CHAT, "prompt 0 must be a string"),
        (["a", "\ud800"], "prompt 1 cannot be encoded"),
    ],
)
def test_bad_text_is_named(tokenizer, prompts, message):
    model = tiny.llama(vocab=tiny.BYTE_VOCAB)
    with pytest.raises((ValueError, TypeError), match=message):
        rollout.generate(model, prompts, tokenizer=tokenizer, max_new_tokens=1)


def test_messages_need_a_chat_template():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match=r"prompt 0 .*no chat template"):
        rollout.generate(tiny.llama(vocab=258), [CHAT], tokenizer=tokenizer, max_new_tokens=1)


def test_torchtunes_llama3_tokenizer(tmp_path):
    import base64

    llama3 = pytest.importorskip("torchtune.models.llama3")
    path = tmp_path / "tokenizer.model"
    path.write_text("".join(f"{base64.b64encode(bytes([i])).decode()} {i}\n" for i in range(256)))
    names = llama3._tokenizer.LLAMA3_SPECIAL_TOKENS
    special = {name: 256 + index for index, name in enumerate(names)}
    tokenizer = llama3.Llama3Tokenizer(str(path), special_tokens=special, max_seq_len=3)
    bos, start, end, eot = (
        special[f"<|{name}|>"]
        for name in ("begin_of_text", "start_header_id", "end_header_id", "eot_id")
    )
    out = rollout.generate(
        tiny.llama(vocab=600),
        ["hello", CHAT],
        tokenizer=tokenizer,
        max_new_tokens=5,
        logits_processors=[tiny.script([*b"ok", eot], [*b"yes", tokenizer.eos_id])],
    )
    assert prompt_ids(out, 0) == [bos, *b"hello"]
    user, assistant = ([start, *role, end, *b"\n\n"] for role in (b"user", b"assistant"))
    assert prompt_ids(out, 1) == [bos, *user, *b"hi", eot, *assistant]
    assert (out.texts, out.finish_reasons) == (["ok", "yes"], ["stop", "stop"])
    assert tokenizer.max_seq_len == 3


def test_torchtunes_qwen_tokenizer(tmp_path, tokenizer):
    qwen2 = pytest.importorskip("torchtune.models.qwen2")
    vocab = {piece: index for piece, index in tokenizer.get_vocab().items() if index < 256}
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    (tmp_path / "merges.txt").write_text("")
    special = {"<|endoftext|>": 256, "<|im_start|>": 257, "<|im_end|>": 258}
    qwen = qwen2.Qwen2Tokenizer(
        str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt"), special_tokens=special
    )
    force = tiny.script([*qwen.encode("ok", add_bos=False, add_eos=False), 258])
    out = rollout.generate(
        tiny.llama(vocab=300), [CHAT], tokenizer=qwen, max_new_tokens=9, logits_processors=[force]
    )
    assert qwen.decode(prompt_ids(out)) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert (out.texts, out.finish_reasons) == (["ok"], ["stop"])


def test_an_engine_sees_tokens_that_are_added_later():
    tokenizer = tiny.byte_tokenizer()
    engine = rollout.Engine(tiny.llama(vocab=270), tokenizer=tokenizer)
    tokenizer.add_tokens(["<tool>"])
    out = engine.generate(["a"], max_new_tokens=1, logits_processors=[tiny.script([258])])
    assert out.texts == ["<tool>"]


@pytest.mark.parametrize("texts", [("a</", "s>b"), ("a<", "/", "s>b")])
def test_parts_beside_an_image_cannot_spell_a_special_token_between_them(texts):
    _, processor = tiny_vision.build("idefics3")
    chat, tokenizer = tiny_vision.user(tiny_vision.picture(0), *texts), wrap_tokenizer(processor)
    ids = tokenizer.encode_chat([chat])
    assert ids.count(processor.tokenizer.eos_token_id) == 1
    assert "a</s>b" in tokenizer.decode(ids)
