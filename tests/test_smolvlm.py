"""The real model that sees, downloaded by name."""

import random

import pytest
import torch
from rollout.configs.dots import draw

import rollout
from rollout import hub
from tests import oracle, tiny_vision
from tests.tiny_vision import picture, user

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.slow
@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("count", "settings"),
    [(10, {"do_image_splitting": False}), (1, {"size": {"longest_edge": 1024}})],
    ids=["whole", "in tiles"],
)
def test_it_gives_transformers_greedy_tokens(count, settings):
    model, processor = hub.transformers_model(NAME), hub.processor(NAME, **settings)
    rng, images = random.Random(0), [picture(x, (640, 300 + 90 * x)) for x in range(4)]
    images += [draw(red, 2, rng) for red in range(6)]
    chats = [[user(image, "Describe this picture.")] for image in images[:count]]
    out = rollout.generate(model, chats, tokenizer=processor, max_new_tokens=24, temperature=0)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
    for chat, completion in zip(chats, out.completions, strict=True):
        inputs = processor.apply_chat_template(chat, return_tensors="pt", **options)
        own = model.generate(**inputs, do_sample=False, max_new_tokens=24)
        assert completion == own[0, inputs["input_ids"].shape[1] :].tolist()
    assert len(set(map(tuple, out.completions))) > count // 2
    tiny_vision.assert_matches(model, processor, chats[:1], out[0])
    with torch.no_grad():
        scored = rollout.score(model, out[0])
    torch.testing.assert_close(scored, out[0].logprobs, atol=oracle.TOLERANCE, rtol=0)
