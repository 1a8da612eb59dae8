"""Tiny random models that see, each with transformers' own processor, and their oracle."""

import inspect
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForImageTextToText,
    ProcessorMixin,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from tests import oracle, tiny
from tests.models.tiny_configs import tiny_config

FAMILIES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "idefics3")
VOCAB, CONTEXT, MAX_WEIGHTS = 384, 8192, 100_000_000
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for x in m.content %}{% if x.type == 'image' %}MARK{% else %}{{ x.text }}{% endif %}"
    "{% endfor %}{% endif %}{% for x in m.tool_calls or [] %}<tool_call>\n{{ x.function | tojson }}"
    "\n</tool_call>{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def picture(seed, size=(40, 24)):
    noise = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR)


def user(*parts, role="user"):
    """A message of these texts and images."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return {"role": role, "content": content}


def build(model_type, width=32, **text_settings):
    """A model and its processor."""
    small = _small(model_type, width)
    processor = _processor(model_type, small.get("images", {}), small.get("processor", {}))
    settings = tiny_config(CONFIG_MAPPING[model_type], width).to_dict()
    text = settings.get("text_config") or settings
    sizes = {"vocab_size": VOCAB, "vocab_size_per_layer_input": VOCAB}
    text |= {k: x for k, x in (sizes | {"max_position_embeddings": CONTEXT}).items() if k in text}
    text |= {"pad_token_id": tiny.EOS, "eos_token_id": None} | small.get("text", {}) | text_settings
    kind = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[CONFIG_MAPPING[model_type]]
    _fit_sections(text, "mrope_section" in inspect.getsource(inspect.getmodule(kind)))
    if vision := settings.get("vision_config"):
        vision |= _vision_sizes(vision, width) | small.get("vision", {})
    settings |= _token_ids(settings, processor) | small.get("model", {})
    config = CONFIG_MAPPING[model_type].from_dict(settings)
    with torch.device("meta"):
        weights = AutoModelForImageTextToText.from_config(config).num_parameters()
    if weights > MAX_WEIGHTS:
        raise MemoryError(f"it still has {weights:,} weights")
    model = tiny.randomize(AutoModelForImageTextToText.from_config(config))
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):  # or a state would be forgotten within a token or two
            weight.data -= 4
        if weight.ndim > 3:  # a convolution on pixels
            weight.data *= (weight.shape[-1] / weight[0].numel()) ** 0.5
    model.generation_config.eos_token_id = None
    return model, processor


def inputs_of(processor, ids, images):
    """What the processor gives for a row with these ids, which it need not have written."""
    if not images:
        return {"input_ids": torch.tensor([ids])}
    chat = [user(*(x for image in images for x in (image, "?")))]
    inputs = dict(processor.apply_chat_template(chat, tokenize=True, return_dict=True, **_TENSORS))
    own, tokens = inputs.pop("input_ids"), torch.tensor([ids])
    inputs.pop("attention_mask", None)
    for name, x in inputs.items():
        if torch.is_tensor(x) and x.shape == own.shape:  # the kind of each token, by its id
            inputs[name] = torch.isin(tokens, own[x > 0]).to(x.dtype)
    return inputs | {"input_ids": tokens}


def prompt_ids(processor, chat):
    options = {"tokenize": True, "add_generation_prompt": True}
    return processor.apply_chat_template(chat, **options, **_TENSORS)[0].tolist()


def images_of(*chats):
    parts = (
        x for chat in chats for m in chat if isinstance(m["content"], list) for x in m["content"]
    )
    return [part["image"] for part in parts if part["type"] == "image"]


def logprobs(model, processor, out, images):
    """``[b, r]``, from the model's own forward on each row alone. ``images`` are each row's."""
    rows = []
    for index, own in enumerate(images):
        ids = out.tokens[index][out.attention_mask[index]].tolist()
        length = int(out.lengths[index])
        logits = model(**inputs_of(processor, ids, own), use_cache=False).logits[0].float()
        every = (logits[-length - 1 : -1] / out.temperature).log_softmax(-1)
        chosen = every[range(length), ids[-length:]]
        rows.append(torch.nn.functional.pad(chosen, (0, out.responses.shape[1] - length)))
    return torch.stack(rows).where(out.response_mask, 0)


@torch.no_grad()
def assert_matches(model, processor, chats, out, replies=()):
    """Each row has the processor's ids for its chat, and the model's own logprobs."""
    n = len(out) // len(chats)
    for index in range(len(out)):
        own = out.tokens[index, : out.prompt_length][out.attention_mask[index, : out.prompt_length]]
        assert own.tolist() == prompt_ids(processor, chats[index // n])
    images = [images_of(chats[index // n], replies) for index in range(len(out))]
    expected = logprobs(model, processor, out, images)
    torch.testing.assert_close(out.logprobs, expected, atol=oracle.TOLERANCE, rtol=0)


_TENSORS = {"return_tensors": "pt"}


def _small(model_type, width):
    """Settings under which an image has few tokens."""
    qwen = {
        "images": {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}},
        "vision": {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
    }
    idefics = {
        "images": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        "vision": {"image_size": 16, "patch_size": 4},
        "processor": {"image_seq_len": 4},
    }
    by_type = {
        **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], qwen),
        **dict.fromkeys(["idefics3", "smolvlm"], idefics),
        "gemma3": {
            "images": {"size": {"height": 24, "width": 24}},
            "vision": {"image_size": 24, "patch_size": 4},
            "processor": {"image_seq_length": 9},
            "model": {"mm_tokens_per_image": 9},
        },
        "gemma4": {
            "images": {"patch_size": 2, "max_soft_tokens": 70},
            "model": {"vision_config": _gemma4_tower(width), "audio_config": None},
        },
    }
    return by_type.get(model_type, {})


def _gemma4_tower(width):
    tower = tiny_config(transformers.Gemma4VisionConfig, width, patch_size=2).to_dict()
    return tower | {"position_embedding_size": 128, "num_hidden_layers": 2}


def _vision_sizes(vision, width):
    sizes = {"depth": 2, "embed_dim": width, "deepstack_visual_indexes": [0, 1]}
    sizes |= dict.fromkeys(["out_hidden_size", "text_hidden_size", "projection_dim"], width)
    return {name: x for name, x in sizes.items() if name in vision}


def _fit_sections(text, has_axes):
    """Each axis of a position rotates its own part of a head."""
    rope = text.get("rope_parameters") or {}
    head = text.get("head_dim") or text.get("hidden_size", 0) // text.get("num_attention_heads", 1)
    if "rope_theta" in rope and has_axes:
        if "partial_rotary_factor" in rope:
            rope["partial_rotary_factor"] = text["partial_rotary_factor"] = 1.0
        rope |= {"mrope_section": [head // 2 - 2 * (head // 6), head // 6, head // 6]}
        rope["rope_theta"] = 10.0  # so that the last part turns too


def _token_ids(settings, processor):
    ids = prompt_ids(processor, [user(picture(0, (256, 192)))])
    special = [x for x in ids if x > tiny.EOS]
    found = {}
    for number, name in enumerate(x for x in settings if x.endswith(("_token_id", "_token_index"))):
        token = name.rpartition("_")[0]
        text = getattr(processor, token, None) or getattr(processor.tokenizer, token, None)
        if token == "image_token":
            found[name] = max(special, key=special.count)
        elif isinstance(text, str):
            found[name] = processor.tokenizer.convert_tokens_to_ids(text)
        elif settings[name] is not None:
            found[name] = VOCAB - 1 - number
    return found


def _processor(model_type, image_settings, settings):
    """Its tokenizer gets each token that its source names. It takes no video and no sound."""
    kind = PROCESSOR_MAPPING[CONFIG_MAPPING[model_type]]
    source, tokenizer = inspect.getsource(inspect.getmodule(kind)), tiny.byte_tokenizer()
    names = set(re.findall(r"""tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b""", source))
    names -= set(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)
    texts = sorted(set(re.findall(r"""["'](<\|?[\w/:-]+\|?>|\[[A-Z_]+\])["']""", source)))
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"},
        extra_special_tokens={x: f"<{x.removesuffix('_token')}>" for x in sorted(names)},
    )
    tokenizer.add_tokens(texts, special_tokens=True)
    kinds = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type.removesuffix("_moe"), {})
    if "pil" not in kinds:
        raise LookupError("transformers has no image processor for it that works with Pillow")
    images = getattr(transformers, kinds["pil"])
    parts = dict.fromkeys(kind.get_attributes(), _NoMedia())
    parts |= {"tokenizer": tokenizer, "image_processor": images(**image_settings)}
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        processor = kind(**parts, **settings)
    mark = str(processor.image_token)
    if "Qwen" in kind.__name__:
        mark = f"<|vision_start|>{mark}<|vision_end|>"
    processor.chat_template = tokenizer.chat_template = TEMPLATE.replace("MARK", mark)
    return processor


class _NoMedia(SimpleNamespace):
    """transformers' processors of video need torchvision."""

    model_input_names = ()
