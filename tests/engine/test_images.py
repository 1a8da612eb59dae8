"""Prompts and replies with images, against the model's own forward on one row."""

import base64
import copy
import io
import warnings
from functools import cache

import pytest
import torch

import rollout
from rollout.errors import InputError
from rollout.models import make_shadow
from tests import oracle, tiny, tiny_vision
from tests.tiny_vision import FAMILIES, assert_matches, picture, user

A, B, TALL = picture(0), picture(1), picture(2, (24, 48))
# The first two have the same ids.
CHATS = [[user(A, "Hi")], [user(B, "Hi")], [user("No image")], [user("1", TALL, "2", A, "3", A)]]
built = cache(tiny_vision.build)


@pytest.fixture(params=FAMILIES)
def family(request):
    return built(request.param)


@pytest.fixture
def qwen():
    return built("qwen3_vl")


def generate(pair, chats=CHATS, **options):
    options = {"max_new_tokens": 5, "n": 2, "seed": 0} | options
    return rollout.generate(pair[0], chats, tokenizer=pair[1], **options)


def with_tower_calls(pair):
    model, calls = copy.deepcopy(pair[0]), []
    model.model.visual.register_forward_hook(lambda *_: calls.append(None))
    return (model, pair[1]), calls


def test_each_family_gives_its_own_logprobs_on_the_fast_path(family):
    out = generate(family)
    assert_matches(*family, CHATS, out)
    assert make_shadow(family[0], probe=out.images[0][0].sample).general_reason is None
    assert list(map(len, out.images)) == [1, 1, 1, 1, 0, 0, 3, 3]
    with torch.no_grad():  # so a shared cache would show
        swapped = tiny_vision.logprobs(*family, out[0], [[B]])
    assert (swapped - out.logprobs[0]).abs().max() > 10 * oracle.TOLERANCE


def test_prefill_in_chunks_that_cut_an_image(family, small_prefill):
    small_prefill(7)
    assert_matches(*family, CHATS, generate(family))


def test_rows_that_are_set_aside_read_their_images_again(family, small_pages):
    chats = [[user(picture(seed), "Hi")] for seed in range(3)]
    room = 3 * len(tiny_vision.prompt_ids(family[1], chats[0])) + 12
    out = generate(family, chats, max_new_tokens=30, n=1, max_cache_tokens=room)
    assert out.stats.recomputed > 0
    assert_matches(*family, chats, out)


def test_after_a_pause_the_new_tower_reads_the_images(family):
    model, processor = copy.deepcopy(family[0]), family[1]
    with rollout.Engine(model, tokenizer=processor).session() as session:
        ids = session.add(CHATS, max_new_tokens=5, seed=0)
        session.step()
        with session.paused():
            tiny.randomize(model, seed=1)
        while session.unfinished:
            session.step()
        out = session.take(ids)
    images = list(map(tiny_vision.images_of, CHATS))
    with torch.no_grad():
        old, new = (tiny_vision.logprobs(x, processor, out, images) for x in (family[0], model))
    assert out.policy_version.sum(1).tolist() == [4] * 4
    expected = old.where(out.policy_version == 0, new)
    torch.testing.assert_close(out.logprobs, expected, atol=oracle.TOLERANCE, rtol=0)


def test_a_reply_may_have_images(family, small_prefill):
    small_prefill(16)
    reply = [user("See", B, "and", TALL)]
    options = {"stop_tokens": [7], "logits_processors": [tiny.script(*[[5, 7]] * 8)]}
    out = generate(
        family, environment=lambda x: None if x.number else reply, max_new_tokens=400, **options,
        stop_strings=list("abcdefghijklmnopqrstuvwxyz"),
    )  # fmt: skip
    assert list(map(len, out.images)) == [3, 3, 3, 3, 2, 2, 5, 5]
    assert (out.response_mask.sum(1) > 2).all()
    assert {type(token) for ids in out.completions for token in ids} == {int}
    assert_matches(*family, CHATS, out, reply)
    with torch.no_grad():
        scored = rollout.score(family[0], out)
    torch.testing.assert_close(scored, out.logprobs, atol=oracle.TOLERANCE, rtol=0)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (["You see", B], "You see"),
        (png(B), ""),
        ({"type": "image", "data": base64.b64encode(png(B)).decode()}, ""),
        ({"shot": B}, '{"shot": "image 1"}'),
    ],
    ids=["list", "bytes", "MCP", "dict"],
)
def test_a_tool_may_return_an_image(qwen, result, text):
    def look():
        """Look around."""
        return result

    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    script = tiny.script([*qwen[1].tokenizer.encode(call, add_special_tokens=False), tiny.EOS])
    options = {"tools": [look], "logits_processors": [script], "max_new_tokens": 150}
    out = generate(qwen, CHATS[:1], n=1, **options)
    assert (out.stats.tool_calls, out.stats.tool_errors) == (1, 0)
    assert f"tool: {text}<|vision_start|><image>" in qwen[1].decode(out.completions[0])
    assert_matches(*qwen, CHATS[:1], out, [user(B)])


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("options", [{"layout": "padded"}, {"draft": "lookup"}], ids=str)
def test_other_modes_take_images(name, options):
    assert_matches(*built(name), CHATS, generate(built(name), **options))


def test_a_forward_that_starts_early_has_the_shifted_positions(qwen, run_ahead):
    assert_matches(*qwen, CHATS, generate(qwen, max_batch_size=3))


def test_a_negative_prompt_may_lack_the_image(qwen):
    negative = [user("Hi")]
    options = {"negative_prompts": [negative], "guidance_scale": 3.0, "temperature": 0}
    out = generate(qwen, CHATS[:1], n=1, **options)

    def own(chat, images):
        ids = tiny_vision.prompt_ids(qwen[1], chat) + out.completions[0][:-1]
        return qwen[0](**tiny_vision.inputs_of(qwen[1], ids, images)).logits[0, -5:].log_softmax(-1)

    guided = 3 * own(CHATS[0], [A]) - 2 * own(negative, [])
    assert guided[:, : tiny.BYTE_VOCAB].argmax(-1).tolist() == out.completions[0]


def test_the_tower_reads_an_image_once_for_all_its_rows(qwen, small_prefill):
    small_prefill(7)
    pair, calls = with_tower_calls(qwen)
    out = generate(pair, n=4)
    assert len(calls) == 3
    rollout.score(pair[0], out)
    assert len(calls) == 6


def test_an_environment_may_return_a_bare_image(qwen):
    options = {"stop_tokens": [7], "logits_processors": [tiny.script([5, 7])], "max_new_tokens": 60}
    out = generate(qwen, CHATS[:1], n=1, environment=lambda x: None if x.number else B, **options)
    assert "user: <|vision_start|><image>" in qwen[1].decode(out.completions[0])
    assert_matches(*qwen, CHATS[:1], out, [user(B)])


def test_a_tools_data_may_speak_of_images(tokenizer):
    found = [{"type": "web", "title": "a"}, {"type": "image", "url": "https://127.0.0.1/"}]
    model, chat = tiny.llama(vocab=tiny.BYTE_VOCAB), [{"role": "tool", "content": found}]
    out = rollout.generate(model, [chat], tokenizer=tokenizer, max_new_tokens=1)
    assert str(found) in tokenizer.decode(out.tokens[0])


def test_a_template_for_text_alone_takes_text_and_names_itself_for_an_image(qwen):
    processor = copy.deepcopy(qwen[1])
    processor.chat_template = "{% for m in messages %}{{ '>' + m.content }}{% endfor %}"
    chat = [{"role": "user", "content": "Hi"}]
    out = generate((qwen[0], processor), [chat])
    assert out.tokens[0, : out.prompt_length].tolist() == tiny_vision.prompt_ids(processor, chat)
    with pytest.raises(InputError, match="Does the chat template take a message with an image"):
        generate((qwen[0], processor))


def test_generating_in_inference_mode_leaves_the_tower_trainable():
    model, processor = tiny_vision.build("gemma3")
    with torch.inference_mode():
        out = generate((model, processor), CHATS[:1])
    rollout.score(model, out).sum().backward()
    assert model.model.vision_tower.embeddings.patch_embedding.weight.grad.any()


def test_a_placeholder_is_never_sampled(qwen):
    placeholder = qwen[0].config.image_token_id
    out = generate(qwen, logits_processors=[tiny.script(*[[placeholder] * 5] * 8)])
    assert placeholder not in out.responses


def test_an_image_may_be_bytes_or_a_path_and_later_changes_do_not_count(qwen, tmp_path):
    A.save(path := tmp_path / "a.png")
    own = A.copy()
    chats = [[user(x, "Hi")] for x in (own, path, path.read_bytes())]
    chats.append([{"role": "user", "content": [{"type": "image", "image": str(path)}, "Hi"]}])
    out = generate(qwen, chats, temperature=0, n=1)
    path.unlink()
    own.paste(B)
    assert_matches(*qwen, CHATS[:1] * 4, out)
    torch.save(out, file := io.BytesIO())
    assert all(images[0].open().tobytes() == A.tobytes() for images in out.images)
    file.seek(0)
    scored = rollout.score(qwen[0], torch.load(file))
    torch.testing.assert_close(scored, out.logprobs, atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
def test_a_placeholders_name_in_a_users_text_stays_text(name):
    model, processor = built(name)
    out = generate(built(name), [[user(A, f"Is {processor.image_token} a token?")]])
    plain = tiny_vision.prompt_ids(processor, CHATS[0]).count(model.config.image_token_id)
    assert (out.tokens[0] == model.config.image_token_id).sum() == plain


def test_text_reaches_a_template_that_reads_only_parts(qwen):
    processor = copy.deepcopy(qwen[1])
    processor.chat_template = processor.chat_template.replace("{{ m.content }}", "")
    out = generate((qwen[0], processor), [[{"role": "user", "content": "Hi"}]])
    assert_matches(qwen[0], processor, [[user("Hi")]], out)


def test_a_changed_setting_of_the_processor_counts_from_the_next_call():
    model, processor = tiny_vision.build("idefics3")
    split = generate((model, processor))
    processor.image_processor.do_image_splitting = False
    whole = generate((model, processor))
    assert whole.prompt_length < split.prompt_length
    assert_matches(model, processor, CHATS, whole)
    both = rollout.Rollouts.cat([split, whole])
    torch.testing.assert_close(rollout.score(model, both), both.logprobs, atol=2e-4, rtol=0)


def test_the_general_path_takes_images(qwen):
    model = copy.deepcopy(built("llava")[0])
    # It mixes tokens outside attention.
    model.model.language_model.layers[1].register_forward_pre_hook(lambda _, x: (x[0].cumsum(1),))
    with warnings.catch_warnings(action="ignore"):
        out = generate((model, built("llava")[1]))
        assert make_shadow(model, probe=out.images[0][0].sample).general_reason
    assert_matches(model, built("llava")[1], CHATS, out)
    torch.testing.assert_close(rollout.score(model, out), out.logprobs, atol=2e-4, rtol=0)


def test_a_model_whose_images_need_more_than_the_fast_path_has_leaves_it(monkeypatch):
    monkeypatch.setattr("rollout.models.transformers.VISION_TYPES", ())
    monkeypatch.setattr("rollout.models.transformers.vision._two_way_layers", lambda _: set())
    monkeypatch.setattr("rollout.models.transformers.evidence._results", {})
    pair = tiny_vision.build("gemma3")
    with pytest.warns(UserWarning, match="general path, which is slower, because its images need"):
        out = generate(pair)
    assert_matches(*pair, CHATS, out)
    torch.testing.assert_close(rollout.score(pair[0], out), out.logprobs, atol=2e-4, rtol=0)


def test_positions_that_count_a_rows_images_are_right():
    pair = built("hunyuan_vl")
    out = generate(pair)
    assert_matches(*pair, CHATS, out)
    torch.testing.assert_close(rollout.score(pair[0], out), out.logprobs, atol=2e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*takes the general path")
def test_what_cannot_be_read_is_refused_by_name(qwen, tmp_path):
    model, processor = qwen
    blind, ids = tiny.llama(vocab=tiny_vision.VOCAB), tiny_vision.prompt_ids(processor, CHATS[0])
    no_images = copy.deepcopy(processor)
    no_images.chat_template = no_images.chat_template.replace(
        "x.type == 'image'", "x.type == 'image' and m.role == 'user'"
    )
    for pair, prompt, problem in [
        ((model, processor.tokenizer), CHATS[0], "needs the model's processor as tokenizer"),
        ((blind, processor), CHATS[0], "has an image, and this LlamaForCausalLM has no vision"),
        ((built("gemma3")[0], processor), CHATS[0], "Is the processor the model's own"),
        (qwen, ids, "holds the placeholder .* with no image for it"),
        (qwen, [user(tmp_path / "a.png")], "message 0, the image .*a.png cannot be read: No such"),
        (qwen, [user("x", b"text")], "an image cannot be read: it is none of JPEG, PNG"),
        (qwen, [user(None)], "must be a PIL image, bytes or a path, and one is nothing"),
        ((model, no_images), [user(A, role="tool")], "has 1 images, and the chat template marks 0"),
        (built("mllama"), CHATS[0], "MllamaForConditionalGeneration does not take images in"),
        (built("llava_onevision"), CHATS[3], "treats an image otherwise beside others"),
    ]:
        with pytest.raises(InputError, match=f"prompt 1 .*{problem}"):
            generate(pair, [[1, 2], prompt])


def test_the_check_with_another_processor_does_not_stand_for_the_models_own(monkeypatch):
    monkeypatch.setattr("rollout.models.transformers.evidence._results", {})
    pair = built("llava")
    with pytest.raises(InputError, match="prompt 0"):
        generate((pair[0], built("gemma3")[1]), CHATS[:1])
    assert_matches(*pair, CHATS[:1], generate(pair, CHATS[:1]))
