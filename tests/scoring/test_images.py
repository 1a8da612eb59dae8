"""``score`` and ``values`` on rows with images, against the model's own forward and gradients."""

import copy

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import rollout
from rollout.errors import InputError
from tests import oracle, tiny, tiny_vision
from tests.engine.test_images import CHATS, built, generate

IMAGES = [tiny_vision.images_of(chat) for chat in CHATS for _ in range(2)]


def assert_own_gradients(model, processor, out, images=IMAGES, expected=None):
    expected, weights = expected or copy.deepcopy(model), torch.randn(out.logprobs.shape)
    ours, own = rollout.score(model, out), tiny_vision.logprobs(expected, processor, out, images)
    torch.testing.assert_close(ours, own, atol=oracle.TOLERANCE, rtol=0)
    (ours * weights).sum().backward()
    (own * weights).sum().backward()
    for (name, x), y in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert (x.grad is None) == (y.grad is None), name
    # Some are 0 but for rounding, such as that of a key's bias. So the whole sets the scale.
    ours, own = (
        {k: x.grad for k, x in m.named_parameters() if x.grad is not None}
        for m in (model, expected)
    )
    scale = max(x.norm() for x in own.values())
    for name, gradient in own.items():
        assert (ours[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6 * scale, name
    return ours


@pytest.mark.parametrize("name", tiny_vision.FAMILIES)
def test_each_family_gives_its_own_gradients_to_the_tower_too(name):
    model, processor = copy.deepcopy(built(name)[0]), built(name)[1]
    gradients = assert_own_gradients(model, processor, generate(built(name)))
    assert any(x.any() for key, x in gradients.items() if "patch_embed" in key)


def test_checkpointed_layers_of_the_tower_and_adapters_give_the_same():
    base, processor = built("gemma3")
    model = tiny.with_peft_lora(copy.deepcopy(base))
    expected, out, runs = copy.deepcopy(model), generate((model, processor)), []
    model.get_base_model().activation_checkpointing_enable()
    layer = model.get_base_model().model.vision_tower.encoder.layers[0]
    layer.layer_norm1.register_forward_hook(lambda *_: runs.append(None))
    assert_own_gradients(model.train(), processor, out, expected=expected)
    assert len(runs) == 2 * 3


def test_images_follow_their_rows():
    pair = built("qwen2_5_vl")
    out, text = generate(pair), generate(pair, [[1, 2, 3]], max_new_tokens=7, n=1)
    mixed = rollout.Rollouts.cat([out[[7, 2]], text, out[torch.arange(8) < 2].to("cpu")])
    images = [IMAGES[7], IMAGES[2], [], *IMAGES[:2]]
    assert_own_gradients(copy.deepcopy(pair[0]), pair[1], mixed, images)


def test_kept_routing_and_masks_are_replayed_beside_images():
    pair = built("qwen3_vl_moe")
    out = generate(pair, top_k=5, keep_routing=True, keep_sampling_mask=True)
    replayed = rollout.score(pair[0], out, replay=True)
    torch.testing.assert_close(replayed, out.sampling_logprobs, atol=oracle.TOLERANCE, rtol=0)
    tiny_vision.assert_matches(*pair, CHATS, out)


@torch.no_grad()
def test_a_value_model_sees_the_images():
    model, processor = built("gemma3")
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    critic = tiny.randomize(AutoModelForSequenceClassification.from_config(config))
    out = generate((model, processor))
    values = rollout.values(critic, out)
    for row, images in enumerate(IMAGES):
        ids = out.tokens[row][out.attention_mask[row]].tolist()[:-1]
        own = critic.score(critic.model(**tiny_vision.inputs_of(processor, ids, images))[0])
        length = out.lengths[row]
        torch.testing.assert_close(values[row, :length], own[0, -length:, 0], atol=2e-4, rtol=0)


def test_rows_without_their_images_and_a_model_without_a_tower_are_refused():
    model, out = built("gemma3")[0], generate(built("gemma3"), CHATS[:1])
    bare = rollout.Rollouts.from_tokens(out.tokens[:, : out.prompt_length], out.completions)
    with pytest.raises(InputError, match=r"out: row 0 holds the placeholder .* with no image"):
        rollout.score(model, bare)
    with pytest.raises(InputError, match=r"out: row 0 has an image, .* has no vision tower"):
        rollout.score(tiny.llama(vocab=tiny_vision.VOCAB), out)
