"""Images through each client, against the model's own forward."""

import base64
import io

import anthropic
import openai
import pytest
import torch

import rollout
from tests import oracle, tiny_vision
from tests.engine.test_images import TALL, A, B, built
from tests.tiny_vision import user


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def asking(image, text="Hi"):
    url = image if isinstance(image, str) else f"data:image/png;base64,{encoded(image)}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def client(episode):
    return openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key, max_retries=0)


def only_letters(rows, logits):
    logits[:, :64] = logits[:, 90:] = -torch.inf
    return logits


@pytest.fixture
def server():
    model, processor = built("qwen3_vl")
    engine = rollout.Engine(model, tokenizer=processor)
    with engine.serve(max_new_tokens=4, logits_processors=[only_letters]) as server:
        yield server


@torch.no_grad()
def assert_own_logprobs(out, images):
    expected = tiny_vision.logprobs(*built("qwen3_vl"), out, images)
    for logprobs in (out.logprobs, rollout.score(built("qwen3_vl")[0], out)):
        torch.testing.assert_close(logprobs, expected, atol=oracle.TOLERANCE, rtol=0)


def test_each_protocol_shows_the_same_prompt(server):
    episodes, data = [server.episode(seed=0) for _ in range(3)], encoded(A)
    client(episodes[0]).chat.completions.create(model="policy", messages=[asking(A)])
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "auto"}
    content = [part, {"type": "input_text", "text": "Hi"}]
    client(episodes[1]).responses.create(
        model="policy", input=[{"role": "user", "content": content}]
    )
    source = {"type": "base64", "media_type": "image/png", "data": data}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "Hi"}]
    url, key = episodes[2].env["ANTHROPIC_BASE_URL"], episodes[2].api_key
    messages = [{"role": "user", "content": content}]
    anthropic.Anthropic(base_url=url, api_key=key).messages.create(
        model="policy", max_tokens=4, messages=messages
    )
    out = server.take(episodes)
    assert out.completions == out.completions[:1] * 3
    tiny_vision.assert_matches(*built("qwen3_vl"), [[user(A, "Hi")]] * 3, out)


def test_a_call_continues_a_row_only_with_the_same_images(server):
    create = client(episode := server.episode()).chat.completions.create
    answer = create(model="policy", messages=[asking(A)]).choices[0].message
    later = create(model="policy", messages=[asking(A), answer, asking(TALL, "And?")])
    create(model="policy", messages=[asking(B), answer, asking(TALL, "And?")])
    out = server.take([episode])
    assert out.response_mask.sum(1).tolist() == [8, 4]
    assert later.usage.prompt_tokens_details.cached_tokens > out.images[0][0].tokens
    assert_own_logprobs(out, [[A, TALL], [B, TALL]])


def test_a_tools_result_may_be_an_image(server):
    episode = server.episode()
    source = {"type": "base64", "media_type": "image/png", "data": encoded(B)}
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "image", "source": source}],
    }
    contents = {"user": "Look", "assistant": [call]}
    messages = [{"role": role, "content": x} for role, x in [*contents.items(), ("user", [result])]]
    anthropic.Anthropic(
        base_url=episode.env["ANTHROPIC_BASE_URL"], api_key=episode.api_key
    ).messages.create(model="policy", max_tokens=4, messages=messages)
    assert_own_logprobs(server.take([episode]), [[B]])


def test_only_a_whole_file_in_a_data_url_is_taken(server, tmp_path):
    A.save(path := tmp_path / "a.png")
    create = client(episode := server.episode()).chat.completions.create
    for url in (str(path), path.as_uri(), f"{episode.base_url}/a.png"):
        with pytest.raises(openai.BadRequestError, match=r"content\[0\] must have a data: URL"):
            create(model="policy", messages=[asking(url)])
    for data in ("AAAA", "A", encoded(A)[:-200]):
        with pytest.raises(openai.BadRequestError, match=r"content\[0\] is broken"):
            create(model="policy", messages=[asking(f"data:image/png;base64,{data}")])
    assert create(model="policy", messages=[asking(A)]).choices[0].message.content
